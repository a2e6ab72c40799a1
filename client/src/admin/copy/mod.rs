//! Copying a topic, directly or through a backup, so that its messages keep their ids and their order.

mod checkpoint;
mod placement;
mod plan;
mod restore;
mod run;
mod send;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

pub use restore::{BackedUp, Restorer};

use self::checkpoint::{Checkpoint, Landmark};
use self::plan::{Job, NewTopic};
use crate::model::{Error, Filter, Queue};

/// What to copy, and where to.
#[derive(Clone, Debug)]
#[must_use]
pub struct TopicCopy {
    from: String,
    to: String,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    filter: Filter,
    follows: bool,
    checkpoint: Option<PathBuf>,
    restarts: bool,
}

impl TopicCopy {
    /// Copies all that the topic `from` holds to the topic `to`.
    pub fn new(from: impl Into<String>, to: impl Into<String>) -> Self {
        let (from, to, filter) = (from.into(), to.into(), Filter::tags("*"));
        Self { from, to, since: None, until: None, filter, follows: false, checkpoint: None, restarts: false }
    }

    /// Only the messages stored at or after this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Only the messages stored before this time. A copy does not wait for a time in the future.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }

    /// Only the messages that this takes.
    pub fn filter(self, filter: impl Into<Filter>) -> Self {
        Self { filter: filter.into(), ..self }
    }

    /// Whether it goes on with new messages and new queues until it is stopped. Not with [`until`](Self::until).
    pub fn follow(self, follows: bool) -> Self {
        Self { follows, ..self }
    }

    /// Keeps its place in this file, and goes on from there if an earlier copy has written it.
    pub fn checkpoint(self, path: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(path.into()), ..self }
    }

    /// Whether it starts over, whatever the checkpoint says.
    pub fn restart(self, restarts: bool) -> Self {
        Self { restarts, ..self }
    }
}

/// The part of a copy that comes from one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueCopy {
    /// The queue that is read.
    pub from: Queue,
    /// The queue that gets all its messages.
    pub to: Queue,
    /// The offsets of `from` that are yet to be read.
    pub offsets: Range<u64>,
}

/// How far a copy has come.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CopyProgress {
    /// The messages that this run has stored.
    pub copied: u64,
    /// The messages that are known to be left to read, wanted by the filter or not.
    pub left: u64,
    /// The messages that expired before their turn, or are damaged. Each is named in a warning.
    pub lost: u64,
    /// What has gone wrong since the last report, and has not stopped the copy.
    pub warnings: Vec<Error>,
}

/// A copy that [`Admin::copier`](crate::Admin::copier) has planned, and that [`run`](Self::run) carries out.
pub struct Copier {
    job: Job,
    queues: Vec<QueueCopy>,
    /// One for each of `queues`.
    landmarks: Vec<Option<Landmark>>,
    warnings: Vec<Error>,
    new_topic: Option<NewTopic>,
    keeps_queues: bool,
    checkpoint: Checkpoint,
}

impl Copier {
    /// What goes where, sorted.
    pub fn queues(&self) -> &[QueueCopy] {
        &self.queues
    }

    /// Whether the topic to copy to is missing. It is then created, with as many queues if its brokers allow.
    pub fn creates_topic(&self) -> bool {
        self.new_topic.is_some()
    }

    /// Whether the topics have equally many queues. If not, each queue's order still holds, but an order key's
    /// new messages will go to another queue than its copies.
    pub fn keeps_queues(&self) -> bool {
        self.keeps_queues
    }

    /// How many messages earlier runs have copied, if this one goes on from a checkpoint.
    pub fn copied_before(&self) -> Option<u64> {
        self.checkpoint.copied_before
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier").field("copy", &self.job.copy).finish_non_exhaustive()
    }
}
