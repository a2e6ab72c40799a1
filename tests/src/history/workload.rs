//! What nodes send and how they handle it. `peers/java` has the same rules in `Workload.java`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Stands for the number of a message whose body is not one that was sent.
pub const CORRUPT: u64 = u64::MAX;
const DIGITS: usize = 12;

/// A node's first line of input. The groups are named after the topics.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Workload {
    pub name_server: String,
    pub plain_topic: String,
    pub ordered_topic: String,
    /// The plain topic, except over gRPC, where a topic takes one type of message.
    pub transaction_topic: String,
    /// Messages a second.
    pub rate: u64,
    pub keys: u64,
    /// Even, so that no transaction has a key.
    pub transaction_every: u64,
    pub flaky_every: u64,
    pub send_timeout_ms: u64,
    pub lock_lease_ms: u64,
    /// Shortens liftmq's other timers, so that a trial takes seconds.
    pub is_hurried: bool,
    pub forbids_duplicates: bool,
    pub style: Style,
    /// A fault of liftmq's producer node: after this send, it blocks its runtime for this long.
    pub blocks_after: Option<(u64, Duration)>,
}

/// Which of liftmq's consumers read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Style {
    #[default]
    Push,
    /// The ordered topic is still read by a push consumer.
    Pull,
    Pop,
}

pub enum Task {
    Plain,
    Ordered {
        key: i32,
    },
    /// One that is abandoned is left to the checker.
    Transaction {
        commits: bool,
        is_abandoned: bool,
    },
}

impl Workload {
    pub fn is_grpc(&self) -> bool {
        self.name_server.starts_with("grpc:")
    }
    pub fn task(&self, number: u64) -> Task {
        if number.is_multiple_of(self.transaction_every) {
            let turn = number / self.transaction_every;
            Task::Transaction { commits: turn.is_multiple_of(2), is_abandoned: turn % 4 >= 2 }
        } else if number % 4 == 1 {
            Task::Ordered { key: (number / 4 % self.keys) as i32 }
        } else {
            Task::Plain
        }
    }

    /// Whether a handler accepts this delivery.
    pub fn accepts(&self, number: u64, reconsume_times: u32) -> bool {
        reconsume_times > 0 || number % self.flaky_every != 3
    }
}

/// 96 bytes, or now and then enough to be compressed.
pub fn body(number: u64) -> String {
    format!("{number:0DIGITS$}").repeat(if number % 211 == 7 { 400 } else { 8 })
}

pub fn number_of(received: &[u8]) -> u64 {
    let number = received.get(..DIGITS).and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    number.filter(|number| body(*number).as_bytes() == received).unwrap_or(CORRUPT)
}
