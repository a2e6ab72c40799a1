//! Counts what became of each line, and names those that failed.

use liftmq::{ErrorKind, Outcome, Receipt, SendError};

/// After this many failures in a row that are not the lines' own fault, the cluster is taken to be down.
pub const PATIENCE: u32 = 20;

pub struct Tally {
    /// What the input's pieces are called.
    pub unit: &'static str,
    /// Whether a message has to be stored, or only written.
    pub needs_receipt: bool,
    pub sent: u64,
    pub failed: u64,
    pub failed_in_a_row: u32,
}

impl Tally {
    pub fn refuse(&mut self, number: u64, cause: &str) {
        self.failed += 1;
        note!("{} {number}: not stored: {cause}", self.unit);
    }

    pub fn count(&mut self, number: u64, result: Result<Receipt, SendError>) {
        let failure =
            result.err().filter(|error| self.needs_receipt || error.outcome() == Outcome::NotStored);
        let Some(error) = failure else {
            self.sent += 1;
            self.failed_in_a_row = 0;
            return;
        };
        let outcome = match error.outcome() {
            Outcome::NotStored => "not stored",
            Outcome::Unconfirmed => "stored, but not confirmed",
            _ => "may or may not be stored",
        };
        self.failed += 1;
        self.failed_in_a_row += u32::from(error.kind() != ErrorKind::InvalidMessage);
        note!("{} {number}: {outcome}: {}", self.unit, error.error());
    }
}
