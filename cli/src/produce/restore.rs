//! `liftmq produce --json --restore`.

use liftmq::ErrorKind;

use super::Produce;
use super::lines::{Framing, Line};
use super::object::Object;
use crate::connection::Connection;
use crate::failure::{Result, failed};
use crate::interrupt;
use crate::text::counted;

impl Produce {
    /// Each read's lines are stored before the next are sent, which keeps their order.
    pub(super) async fn restore(&self, connection: &Connection, framing: Framing) -> Result {
        let (input, is_finite) = self.open()?;
        let restorer = connection.target().await?.admin().await?.restorer(&self.topic, self.timeout).await?;
        let (interrupted, mut input) =
            (interrupt::listen()?, self.read_in_background(input, framing, "line"));
        let (mut stored, mut refused, mut last, mut has_warned) = (0_u64, 0_u64, 0, false);
        let stopped = loop {
            let lines = match interrupted.run_until_cancelled(input.lines.recv()).await {
                None if is_finite || input.has_more().await => {
                    break Some(format!("interrupted after line {last}"));
                }
                None | Some(None) => break None,
                Some(Some(Err(cause))) => break Some(cause),
                Some(Some(Ok(lines))) => lines,
            };
            let (mut numbers, mut messages, mut failures) = (Vec::new(), Vec::new(), Vec::new());
            for Line { number, content } in lines {
                last = number;
                let read = content.and_then(|line| {
                    let object = Object::read(&line)?;
                    object.backed_up(self.within_limit(object.message(&self.topic)?)?)
                });
                let Ok((message, count)) = read.map_err(|cause| failures.push((number, "not stored", cause)))
                else {
                    continue;
                };
                let (topic, have) = (&self.topic, restorer.queues().len());
                if let Some(count) =
                    count.filter(|count| *count != have && !std::mem::replace(&mut has_warned, true))
                {
                    note!(
                        "warning: the backup is of {}, and {topic} has {have}. Each queue's order is kept, but an \
                         order key's new messages will not follow these",
                        counted(count, "queue")
                    );
                }
                numbers.push(number);
                messages.push(message);
            }
            let mut is_broken = false;
            for (number, result) in numbers.into_iter().zip(restorer.restore(&messages).await) {
                let Err(error) = result else {
                    stored += 1;
                    continue;
                };
                is_broken |= error.kind() != ErrorKind::InvalidMessage;
                let outcome = match error.kind() {
                    ErrorKind::InvalidMessage | ErrorKind::EarlierSendFailed => "not stored",
                    ErrorKind::Authentication | ErrorKind::PermissionDenied => "not stored",
                    _ => "may or may not be stored",
                };
                failures.push((number, outcome, error.to_string()));
            }
            failures.sort();
            failures.iter().for_each(|(number, outcome, cause)| note!("line {number}: {outcome}: {cause}"));
            refused += failures.len() as u64;
            if is_broken {
                break Some(format!(
                    "stopped after line {last}, as later lines would overtake those that failed"
                ));
            }
        };
        let summary = format!("restored {} to {}", counted(stored, "message"), self.topic);
        match stopped {
            Some(cause) => failed(format!("{cause}; {summary}")),
            None if refused > 0 => failed(format!("{} failed; {summary}", counted(refused, "line"))),
            None => {
                note!("{summary}");
                Ok(())
            }
        }
    }
}
