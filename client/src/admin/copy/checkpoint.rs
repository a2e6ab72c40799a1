//! The file in which a copy keeps its place: versioned JSON, replaced atomically.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::QueueCopy;
use crate::model::{Error, ErrorKind, Queue, Result};
use crate::support::locked_file::{LockedFile, parse_versioned};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    /// The topics and the filter.
    copy: String,
    copied: u64,
    queues: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub broker: String,
    pub queue: u32,
    /// Where the copy began.
    pub first: u64,
    pub next: u64,
    pub end: u64,
    pub to_broker: String,
    pub to_queue: u32,
    /// The other queue's end after the last copy. If it is now shorter, those copies are gone.
    pub to_end: u64,
    pub landmark: Option<Landmark>,
}

/// The last record that was read or passed over. A queue that has another one there is not the queue that was read.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Landmark {
    pub offset: u64,
    pub stored_at: i64,
}

/// A queue's copy, with what the checkpoint needs to know of it besides.
pub(super) type Planned = (QueueCopy, Option<Landmark>);

/// By the broker and id of the queue that is read.
pub(super) type Rows = BTreeMap<(String, u32), Row>;

pub(super) fn key(queue: &Queue) -> (String, u32) {
    (queue.broker().into(), queue.id())
}

/// Without a file, it only remembers.
pub(super) struct Checkpoint {
    file: Option<(PathBuf, Arc<LockedFile>)>,
    copy: String,
    pub copied_before: Option<u64>,
    pub rows: Rows,
}

fn io_error(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot use the checkpoint {}: {error}", path.display()))
}

fn parse(text: &[u8], copy: &str) -> Result<Contents, String> {
    let contents: Contents = parse_versioned(text, VERSION)?;
    if contents.copy != copy {
        return Err(format!("is for the copy {:?}, not {copy:?}", contents.copy));
    }
    Ok(contents)
}

impl Checkpoint {
    pub fn open(path: Option<&Path>, copy: String, restarts: bool) -> Result<Self> {
        let mut checkpoint = Self { file: None, copy, copied_before: None, rows: Rows::new() };
        let Some(path) = path else { return Ok(checkpoint) };
        let file = LockedFile::open(path, "copy").map_err(|error| io_error(path, &error))?;
        if let Some(text) = file.read().map_err(|error| io_error(path, &error))? {
            // Even a restart overwrites no file but a checkpoint of this copy.
            let Contents { copied, queues, .. } = parse(&text, &checkpoint.copy).map_err(|flaw| {
                let text = format!("the checkpoint {} {flaw}. Name another, or move it away", path.display());
                Error::new(ErrorKind::Corrupt, text)
            })?;
            if !restarts {
                checkpoint.copied_before = Some(copied);
                checkpoint.rows =
                    queues.into_iter().map(|row| ((row.broker.clone(), row.queue), row)).collect();
            }
        }
        checkpoint.file = Some((path.into(), Arc::new(file)));
        Ok(checkpoint)
    }

    pub fn note(
        &mut self,
        QueueCopy { from, to, offsets }: &QueueCopy,
        landmark: Option<Landmark>,
        to_end: u64,
    ) {
        let ((broker, queue), (to_broker, to_queue)) = (key(from), key(to));
        let (old, next, end) = (self.rows.get(&key(from)), offsets.start, offsets.end);
        let (first, to_end) = old.map_or((next, to_end), |old| (old.first, old.to_end.max(to_end)));
        let row = Row { broker, queue, first, next, end, to_broker, to_queue, to_end, landmark };
        self.rows.insert(key(from), row);
    }

    pub async fn save(&self, copied_now: u64) -> Result<()> {
        let Some((path, file)) = self.file.clone() else { return Ok(()) };
        let contents = Contents {
            version: VERSION,
            copy: self.copy.clone(),
            copied: self.copied_before.unwrap_or(0).saturating_add(copied_now),
            queues: self.rows.values().cloned().collect(),
        };
        let saving =
            tokio::task::spawn_blocking(move || file.replace(&serde_json::to_vec_pretty(&contents)?));
        saving.await.unwrap_or_else(|error| Err(error.into())).map_err(|error| io_error(&path, &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must go on reading this.
    const VERSION_1: &str = r#"{"version":1,"copy":"a to b, *","copied":5,"queues":[
        {"broker":"x","queue":2,"first":2,"next":7,"end":9,"to_broker":"y","to_queue":1,"to_end":5,
         "landmark":{"offset":6,"stored_at":1798200000000}}]}"#;

    #[test]
    fn reads_version_1_and_says_why_another_file_cannot_be_used() {
        let row = parse(VERSION_1.as_bytes(), "a to b, *").unwrap().queues.remove(0);
        assert_eq!((row.queue, row.next, row.end, row.to_queue, row.to_end), (2, 7, 9, 1, 5));
        assert!(row.first == 2 && row.landmark == Some(Landmark { offset: 6, stored_at: 1_798_200_000_000 }));
        let newer = VERSION_1.replacen(":1,", ":2,", 1);
        for (text, flaw) in
            [(&VERSION_1[..40], "damaged"), (&newer, "version 2"), (VERSION_1, "is for the copy")]
        {
            assert!(parse(text.as_bytes(), "a to c, *").err().unwrap().contains(flaw));
        }
    }
}
