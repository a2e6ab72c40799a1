//! The sender's side: checks a message, gives it an id and a deadline, and puts it into the outbox.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use liftmq_remoting::protocol::compression::Codec;
use tokio::time::Instant;

use super::compress::QUICK_SIZE;
use super::service::Producer;
use crate::model::{Compressed, Delivery, Entry, Error, ErrorKind, Kind, Message, SendError};
use crate::producer::outbox::{Admission, Choice, NotAccepted, Outbox, Topic, Unplaced, select_queue};
use crate::support::{MutexGuard, clock};

/// Of the broker's 32,767 bytes, this leaves room for what it and we add on the way, retries
/// included. A 4.9 broker that a batch takes past its limit stops showing new messages on every topic.
const MAX_PROPERTIES_SIZE: usize = 30 * 1024;
const BYTES_PER_OPERATION: usize = 2048;

/// How a message is being sent, which decides where its body is compressed.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    /// It must know at once whether there is room, and so how large the compressed body is.
    Tries,
    Waits,
    HasBatch,
}

/// A message that did not get in at once.
#[allow(clippy::large_enum_variant, reason = "it is always boxed")]
pub(crate) enum Refused {
    Failed(SendError),
    Waiting(Waiting),
}

pub(crate) struct Waiting {
    entry: Entry,
    choice: Option<Choice>,
    may_batch: bool,
    turnstile: Arc<tokio::sync::Mutex<()>>,
}

impl Refused {
    fn failed(message: Message, error: Error) -> Box<Self> {
        Box::new(Self::Failed(SendError::not_stored(message, error)))
    }

    pub fn into_error(self) -> SendError {
        match self {
            Self::Failed(error) => error,
            Self::Waiting(waiting) => SendError::not_stored(waiting.entry.message, no_room(ErrorKind::Full)),
        }
    }
}

pub(crate) fn no_room(kind: ErrorKind) -> Error {
    let text = "there was no room among the pending sends: the brokers are slower than the senders, or \
                `max_pending_messages` or `max_pending_bytes` is too low";
    Error::new(kind, text)
}

/// Whether this send should spend some of the task's tokio budget, and so may yield. Yielding costs
/// system calls, so only one in several small sends does.
#[inline]
pub(crate) fn uses_up_a_turn(message: &Message) -> bool {
    thread_local!(static WORK: Cell<usize> = const { Cell::new(0) });
    let work = WORK.get() + message.body.len().max(BYTES_PER_OPERATION / 4);
    WORK.set(if work < BYTES_PER_OPERATION { work } else { 0 });
    work >= BYTES_PER_OPERATION
}

impl Producer {
    pub fn offer(&self, message: Message, caller: Caller) -> Result<Delivery, Box<Refused>> {
        let now = Instant::now();
        let mut entry = Entry::new(message, now);
        if let Err(error) = self.prepare(&mut entry, caller, now) {
            return Err(Refused::failed(entry.message, error));
        }
        let may_batch = self.config.options.batching;
        self.admit(entry, None, Admission { now, choice: None, has_turn: false, may_batch })
    }

    /// Accepts messages in order. As many as fit get in under one lock, and so into the same batches.
    pub async fn accept_all(&self, messages: Vec<Message>) -> Vec<Result<Delivery, SendError>> {
        let now = Instant::now();
        let admission = Admission { now, choice: None, has_turn: false, may_batch: true };
        let prepare = |message| {
            let mut entry = Entry::new(message, now);
            match self.prepare(&mut entry, Caller::HasBatch, now) {
                Ok(()) => Ok(entry),
                Err(error) => Err(Refused::failed(entry.message, error)),
            }
        };
        let mut rest: std::collections::VecDeque<_> = messages.into_iter().map(prepare).collect();
        let mut results = Vec::with_capacity(rest.len());
        while !rest.is_empty() {
            if let Some(entry) = self.accept_while_room(&mut rest, &mut results, admission) {
                results.push(match self.admit(entry, None, admission) {
                    Ok(delivery) => Ok(delivery),
                    Err(refused) => self.wait_for_room(refused).await,
                });
            }
        }
        results
    }

    /// Stops at, and returns, the first entry that the outbox does not take at once.
    fn accept_while_room(
        &self,
        rest: &mut std::collections::VecDeque<Result<Entry, Box<Refused>>>,
        results: &mut Vec<Result<Delivery, SendError>>,
        admission: Admission<'_>,
    ) -> Option<Entry> {
        let mut outbox = self.outbox.lock();
        let mut stopped_at = None;
        while stopped_at.is_none()
            && let Some(prepared) = rest.pop_front()
        {
            match prepared {
                Ok(mut entry) => match outbox.accept(&mut entry, admission) {
                    Ok(batch) => results.push(Ok(Delivery { id: *entry.id(), slot: batch.push(entry) })),
                    Err(_) => stopped_at = Some(entry),
                },
                Err(refused) => results.push(Err(refused.into_error())),
            }
        }
        self.unlock(outbox);
        stopped_at
    }

    pub async fn wait_for_room(&self, mut refused: Box<Refused>) -> Result<Delivery, SendError> {
        let mut turn: Option<tokio::sync::OwnedMutexGuard<()>> = None;
        let mut room = std::pin::pin!(self.room.notified());
        loop {
            let Waiting { entry, choice, may_batch, turnstile } = match *refused {
                Refused::Failed(error) => return Err(error),
                Refused::Waiting(waiting) => waiting,
            };
            let wait = async {
                // The lane changes when the topic's route arrives.
                if turn
                    .as_ref()
                    .is_some_and(|turn| Arc::ptr_eq(tokio::sync::OwnedMutexGuard::mutex(turn), &turnstile))
                {
                    room.as_mut().await;
                } else {
                    turn = None;
                    turn = Some(turnstile.lock_owned().await);
                }
            };
            if tokio::time::timeout_at(entry.deadline, wait).await.is_err() {
                return Err(SendError::not_stored(entry.message, no_room(ErrorKind::Timeout)));
            }
            // Listening starts before the attempt, so that room made in between is not missed.
            room.set(self.room.notified());
            match self.admit(
                entry,
                choice,
                Admission { now: Instant::now(), choice: None, has_turn: true, may_batch },
            ) {
                Ok(delivery) => return Ok(delivery),
                Err(again) => refused = again,
            }
        }
    }

    /// In place, because copying a value that was just written stalls the processor.
    #[inline(always)]
    fn prepare(&self, entry: &mut Entry, caller: Caller, now: Instant) -> Result<(), Error> {
        let message = &mut entry.message;
        // This is taken out before the observer copies the message, so that a failed send does not give
        // it back.
        let waited = message.options.as_mut().map(|options| std::mem::take(&mut options.waited));
        if self.observer.wants_messages() {
            self.observer.begin(message, now)?;
        }
        let options = &self.config.options;
        let body_len = message.body.len();
        if body_len == 0 || body_len > options.max_body_size || message.properties.len() > MAX_PROPERTIES_SIZE
        {
            return Err(self.describe_flaw(message));
        }
        if message.options.is_some() && message.flaw().is_some() {
            return Err(self.describe_flaw(message));
        }
        if options.is_grpc()
            && let Some(what) = message.remoting_only()
        {
            return Err(Error::needs_remoting(what));
        }
        if message.kind() == Kind::Lite && !self.has_sent_to_lite_topic.swap(true, Ordering::Relaxed) {
            self.instance.heartbeats.membership_changed();
        }
        let timeout = self.config.options.timeout_of(message);
        let timeout = waited.map_or(timeout, |waited| timeout.saturating_sub(waited));
        message.id.ensure(now);
        if let Some(codec) = options.codec_for(message) {
            entry.compressed = self.compress(codec, message, caller);
        }
        entry.deadline = clock::after(now, timeout);
        entry.measure();
        Ok(())
    }

    #[inline(never)]
    fn compress(&self, codec: Codec, message: &Message, caller: Caller) -> Option<Arc<Compressed>> {
        let is_lone_and_quick =
            || message.body.len() <= QUICK_SIZE && self.outbox.lock().pending().messages == 0;
        match caller {
            Caller::Tries => self.compressor.now(codec, &message.body),
            Caller::Waits if is_lone_and_quick() => self.compressor.now(codec, &message.body),
            Caller::Waits | Caller::HasBatch => self.compressor.soon(codec, &message.body),
        }
    }

    #[cold]
    fn describe_flaw(&self, message: &Message) -> Error {
        let (body, properties) = (message.body.len(), message.properties.len());
        let limit = self.config.options.max_body_size;
        let text = match message.flaw() {
            Some(flaw) => flaw.to_owned(),
            None if body == 0 => "the body is empty, and must have at least 1 byte".to_owned(),
            None if body > limit => {
                format!("the body has {body} bytes, and the limit (`max_body_size`) is {limit}")
            }
            None => format!(
                "tag, keys and properties take {properties} bytes, and the limit is {MAX_PROPERTIES_SIZE}"
            ),
        };
        Error::new(ErrorKind::InvalidMessage, text)
    }

    #[inline(always)]
    fn admit(
        &self,
        mut entry: Entry,
        choice: Option<Choice>,
        admission: Admission<'_>,
    ) -> Result<Delivery, Box<Refused>> {
        let mut outbox = self.outbox.lock();
        match outbox.accept(&mut entry, Admission { choice: choice.as_ref(), ..admission }) {
            Ok(batch) => {
                let (id, slot) = (*entry.id(), batch.push(entry));
                self.unlock(outbox);
                Ok(Delivery { id, slot })
            }
            Err(refusal) => {
                self.unlock(outbox);
                self.follow_up(entry, refusal, choice, admission)
            }
        }
    }

    #[inline(never)]
    fn follow_up(
        &self,
        entry: Entry,
        refusal: NotAccepted,
        choice: Option<Choice>,
        admission: Admission<'_>,
    ) -> Result<Delivery, Box<Refused>> {
        let error = match refusal {
            NotAccepted::NoRoom(turnstile) => {
                return Err(Box::new(Refused::Waiting(Waiting {
                    entry,
                    choice,
                    may_batch: admission.may_batch,
                    turnstile,
                })));
            }
            NotAccepted::Unplaced(Unplaced::NeedsSelector(selector, route)) => {
                match select_queue(&*selector, &route.writable, &entry.message) {
                    Ok(choice) => return self.admit(entry, Some(choice), admission),
                    Err(error) => error,
                }
            }
            NotAccepted::Unplaced(Unplaced::Failed(error)) => {
                if let Ok(topic) = self.config.settings.namespace.topic(entry.message.topic()) {
                    self.instance.routes.refresh_soon(&topic);
                }
                error
            }
            NotAccepted::NewTopic => {
                match Topic::new(&entry.message.topic, &self.config.settings.namespace, &self.config.group) {
                    Ok(topic) => {
                        self.outbox.lock().add_topic(topic);
                        return self.admit(entry, choice, admission);
                    }
                    Err(error) => error,
                }
            }
            NotAccepted::Closed => Error::new(ErrorKind::WrongState, "the producer is shutting down"),
        };
        Err(Refused::failed(entry.message, error))
    }

    #[inline]
    fn unlock(&self, mut outbox: MutexGuard<'_, Outbox>) {
        if outbox.take_news() {
            drop(outbox);
            self.news.notify_one();
        }
    }
}
