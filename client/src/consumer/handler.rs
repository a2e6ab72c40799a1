//! Calls the application's handler, and turns a panic or a hang into a failure.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use liftmq_remoting::transport::BoxFuture;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::group::Group;
use super::options::Options;
use super::{Received, Reject};
use crate::observe::ConsumeObserver;
use crate::{Error, ErrorKind, panic};

/// What a call decided about its messages.
pub(super) enum Verdicts {
    /// The same for all.
    All(Result<(), Reject>),
    Each(Vec<Result<(), Reject>>),
    /// The call outlasted its grace.
    Dropped,
}

impl Verdicts {
    /// Takes the verdict on the message at `index`.
    #[inline]
    pub fn take(&mut self, index: usize) -> Result<(), Reject> {
        match self {
            Self::All(verdict) => verdict.as_ref().copied().map_err(Reject::duplicate),
            Self::Each(verdicts) => match verdicts.get_mut(index) {
                Some(verdict) => std::mem::replace(verdict, Ok(())),
                None => Err(Reject::failure("the batch handler returned no result for it".into())),
            },
            Self::Dropped => {
                Err(Reject::failure("the handler was cancelled, and did not end within its grace".into()))
            }
        }
    }
}

/// What a shutdown returns after it has had to drop `count` calls.
pub(super) fn dropped_calls_error(count: usize) -> Result<(), Error> {
    let text =
        format!("{count} handler calls did not end in time and were dropped; their messages will come again");
    if count == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Timeout, text)) }
}

/// Takes the messages out of the vector, whose allocation stays with the caller.
type Call = dyn Fn(&mut Vec<Received>) -> BoxFuture<'static, Verdicts> + Send + Sync;

#[derive(Clone)]
pub(super) struct Handler {
    call: Arc<Call>,
    pub batch_size: usize,
}

impl Handler {
    pub fn single<Fut>(handler: impl Fn(Received) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<(), Reject>> + Send + 'static,
    {
        let call = move |messages: &mut Vec<Received>| -> BoxFuture<'static, Verdicts> {
            Box::pin(handler(messages.pop().expect("a call has a message")).map(Verdicts::All))
        };
        Self { call: Arc::new(call), batch_size: 1 }
    }

    pub fn json<T: DeserializeOwned, Fut>(
        handler: impl Fn(T, Received) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<(), Reject>> + Send + 'static,
    {
        Self::single(move |message| {
            let call = message.json().map(|value| handler(value, message));
            async move { call.map_err(Reject::unreadable)?.await }
        })
    }

    pub fn batch<Fut>(
        batch_size: usize,
        handler: impl Fn(Vec<Received>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Vec<Result<(), Reject>>> + Send + 'static,
    {
        let call = move |messages: &mut Vec<Received>| -> BoxFuture<'static, Verdicts> {
            Box::pin(handler(std::mem::take(messages)).map(Verdicts::Each))
        };
        Self { call: Arc::new(call), batch_size }
    }
}

/// Makes one call at a time, reusing what it can between them.
pub(super) struct Caller<'a> {
    handler: &'a Handler,
    pub options: &'a Options,
    pub observer: &'a Arc<ConsumeObserver>,
    given: Vec<Received>,
    timed_out: Arc<CancellationToken>,
}

impl<'a> Caller<'a> {
    pub fn new(handler: &'a Handler, group: &'a Group) -> Self {
        Self {
            handler,
            options: group.options(),
            observer: &group.observer,
            given: Vec::new(),
            timed_out: Arc::default(),
        }
    }

    /// Handles `messages`, which are of one run and at least one.
    pub async fn call(&mut self, messages: &[Received]) -> Verdicts {
        if self.observer.wants_messages() {
            return Box::pin(self.call_watched(messages)).await;
        }
        self.call_handler(messages).await
    }

    pub async fn call_handler(&mut self, messages: &[Received]) -> Verdicts {
        let started = self.observer.start_timing();
        let panicked = |panic| Verdicts::All(Err(Reject::failure(format!("the handler panicked: {panic}"))));
        self.given.clear();
        self.given.reserve(messages.len());
        for message in messages {
            let (page, timed_out) = (message.page.clone(), Some(self.timed_out.clone()));
            self.given.push(Received { page, timed_out, ..*message });
        }
        let mut call = match panic::contain(|| (self.handler.call)(&mut self.given)) {
            Ok(call) => AssertUnwindSafe(call).catch_unwind(),
            Err(panic) => return panicked(panic),
        };
        // A call that ends without waiting needs no timer.
        let mut ended = poll_immediate(&mut call).await;
        if ended.is_none() {
            let run = &messages[0].page.run;
            tokio::select! {
                biased;
                verdicts = &mut call => ended = Some(verdicts),
                () = run.ended.cancelled() => {}
                () = tokio::time::sleep(self.options.handler_timeout) => std::mem::take(&mut self.timed_out).cancel(),
            }
        }
        if ended.is_none() {
            ended = tokio::time::timeout(self.options.grace, &mut call).await.ok();
        }
        let _ = panic::contain(|| drop(call));
        self.observer.handler_ended(started);
        ended
            .map_or(Verdicts::Dropped, |ended| ended.unwrap_or_else(|panic| panicked(panic::describe(panic))))
    }
}
