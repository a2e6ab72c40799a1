//! Prints what a source gives, until enough has come or nothing more does.

use liftmq::Queue;
use tokio::time::Instant;

use super::source::Source;
use super::{CHECK_INTERVAL, Consume};
use crate::failure::{Result, failed};
use crate::json::Context;
use crate::text;

pub struct Output<'a> {
    command: &'a Consume,
    wanted: u64,
    last_message: Instant,
    out: Vec<u8>,
}

impl<'a> Output<'a> {
    pub fn new(command: &'a Consume) -> Self {
        Self {
            command,
            wanted: command.count.unwrap_or(u64::MAX),
            last_message: Instant::now(),
            out: Vec::new(),
        }
    }

    /// Prints a batch, if one comes shortly. Returns whether to go on.
    pub async fn print_next(&mut self, source: &mut Source, queues: &[Queue]) -> Result<bool> {
        let Consume { format, until, idle_exit, .. } = self.command;
        let batch = match tokio::time::timeout(CHECK_INTERVAL, source.next()).await {
            Ok(Some(batch)) => batch,
            Ok(None) => return failed("the consumer stopped"),
            Err(_) => {
                return Ok(
                    self.wanted > 0 && idle_exit.is_none_or(|limit| self.last_message.elapsed() < limit)
                );
            }
        };
        let (printer, mut written) = (format.printer(), 0);
        while let Some(message) = batch.get(written).filter(|_| self.wanted > 0) {
            written += 1;
            if until.is_none_or(|until| message.stored_at() < until) {
                printer(&mut self.out, message, Context { queues, ..Context::default() });
                self.wanted -= 1;
            }
        }
        text::write(&self.out)?;
        self.out.clear();
        batch.finish(written);
        self.last_message = Instant::now();
        Ok(self.wanted > 0)
    }
}
