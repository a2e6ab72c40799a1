//! The two ways of reading a topic, behind one interface: alone, or as a member of a group.

use std::time::Duration;

use futures_util::FutureExt;
use liftmq::{PullConsumer, Pulled, PushConsumer, PushConsumerBuilder, Received, Reject};
use tokio::sync::{mpsc, oneshot};

use crate::failure::Result;

const BATCH: usize = 256;
/// A reader of stdout, such as a pager, may rest for as long as it likes.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

pub enum Source {
    Alone(PullConsumer),
    /// A push consumer, as only that reads the group's retries and can take locks.
    Member(PushConsumer, mpsc::Receiver<Batch>),
}

/// Messages that count as consumed only as far as [`finish`](Self::finish) says.
pub enum Batch {
    Pulled(Vec<Pulled>),
    Pushed(Vec<Received>, oneshot::Sender<usize>),
}

impl Batch {
    pub fn get(&self, index: usize) -> Option<&Received> {
        match self {
            Self::Pulled(messages) => messages.get(index).map(|message| &**message),
            Self::Pushed(messages, _) => messages.get(index),
        }
    }

    pub fn finish(self, written: usize) {
        match self {
            Self::Pulled(messages) => messages.into_iter().take(written).for_each(Pulled::ack),
            Self::Pushed(_, done) => drop(done.send(written)),
        }
    }
}

impl Source {
    pub async fn join(builder: PushConsumerBuilder) -> Result<Self, liftmq::Error> {
        let (sender, batches) = mpsc::channel(1);
        let handler = move |messages: Vec<Received>| {
            let sender = sender.clone();
            async move {
                let (done, written) = oneshot::channel();
                let _ = sender.send(Batch::Pushed(messages.clone(), done)).await;
                let written = written.await.unwrap_or(0);
                // Rejected any sooner, the rest would go to the retry topic and be committed.
                if let Some(unwritten) = messages.get(written) {
                    unwritten.cancelled().await;
                }
                (0..messages.len())
                    .map(|index| if index < written { Ok(()) } else { Err(Reject::retry()) })
                    .collect()
            }
        };
        let consumer =
            builder.concurrency(1).handler_timeout(NO_TIMEOUT).batch_handler(BATCH, handler).build()?;
        consumer.start().await?;
        Ok(Self::Member(consumer, batches))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Option<Batch> {
        match self {
            Self::Member(_, batches) => batches.recv().await,
            Self::Alone(consumer) => {
                let mut messages = vec![consumer.receive().await?];
                messages.extend(std::iter::from_fn(|| consumer.receive().now_or_never()?).take(BATCH));
                Some(Batch::Pulled(messages))
            }
        }
    }

    /// Commits what was written, and leaves.
    pub async fn close(self) -> Result {
        match self {
            Self::Alone(consumer) => Ok(consumer.shutdown().await?),
            Self::Member(consumer, mut batches) => {
                batches.close();
                while batches.try_recv().is_ok() {}
                drop(batches);
                Ok(consumer.shutdown().await?)
            }
        }
    }
}
