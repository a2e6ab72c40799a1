mod pulled;

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_util::task::AtomicWaker;
pub use pulled::Pulled;
use tokio::time::{Instant, Sleep};

use crate::consumer::deliver::Claim;
use crate::consumer::{Consumer, Service};
use crate::model::{Error, ErrorKind, Filter, Queue, SeekTo, StartFrom};
use crate::settings::{ConsumerOptions, Style};

/// A [`Stream`] of messages, each of which the application acknowledges, in any order.
///
/// It reads either its share of the group's subscriptions or the queues given to
/// [`assign`](Self::assign). Clones share one consumer, and each message goes to one of them. The
/// stream is cancel safe, and ends when the consumer is not running. Dropping the last clone starts a
/// [`shutdown`](Self::shutdown) that nobody waits for.
///
/// ```
/// use liftmq::{PullConsumer, StartFrom};
///
/// # #[tokio::main] async fn main() -> Result<(), liftmq::BoxError> {
/// # let cluster = liftmq_nameserver_mock::MockCluster::start().await?;
/// # let name_server = cluster.name_server();
/// # cluster.create_topic("orders", 1);
/// # let producer = liftmq::DefaultProducer::builder("checkout").name_server(&name_server).build()?;
/// # producer.start().await?;
/// # producer.send(liftmq::Message::new("orders", "paid").tag("eu")).await?;
/// let mut consumer = PullConsumer::builder("billing")
///     .name_server(&name_server)
///     .subscribe("orders", "*")
///     .start_from(StartFrom::First)
///     .build()?;
/// consumer.start().await?;
/// while let Some(message) = consumer.receive().await {
///     assert_eq!(message.body(), b"paid");
///     message.ack();
/// #   break;
/// }
/// consumer.shutdown().await?;
/// # assert_eq!(cluster.lag("billing", "orders"), 0);
/// # Ok(()) }
/// ```
pub struct PullConsumer {
    inner: Arc<Service>,
    /// Runs while the rate limit holds the next message back.
    pace: Option<Pin<Box<Sleep>>>,
    waker: Arc<AtomicWaker>,
}

queue_owner_service!(PullConsumer);

impl PullConsumer {
    /// Starts describing a member of `group`.
    pub fn builder(group: impl Into<String>) -> PullConsumerBuilder {
        PullConsumerBuilder::new(ConsumerOptions::new(Style::Pull, group.into()))
    }

    /// Joins the group if there are subscriptions, and returns once their start positions are
    /// fixed. Dropping the future leaves the consumer as it was built.
    pub async fn start(&self) -> Result<(), Error> {
        self.inner.start().await
    }

    /// The stream's next message. Cancel safe.
    pub async fn receive(&mut self) -> Option<Pulled> {
        std::future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// The readable queues of a topic, sorted.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let consumer = self.inner.lifecycle.running("list queues")?;
        let topic = self.inner.config.settings.namespace.topic(topic)?;
        Ok(consumer.group.instance.routes.fresh(&topic).await?.readable.clone())
    }

    /// Reads exactly these queues from now on, with `filter`, instead of subscribing. The consumer
    /// joins no group, but still uses and commits its group's offsets.
    pub async fn assign(
        &self,
        queues: impl IntoIterator<Item = Queue>,
        filter: impl Into<Filter>,
    ) -> Result<(), Error> {
        self.inner
            .lifecycle
            .running("assign")?
            .queues()
            .assign(queues.into_iter().collect(), &filter.into())
            .await
    }

    /// Moves one of this consumer's queues, and returns the new offset, which is then committed.
    /// Once this returns, nothing from before is handed over, and acknowledging it has no effect.
    pub async fn seek(&self, queue: &Queue, to: SeekTo) -> Result<u64, Error> {
        let (consumer, queue) = self.owned("seek", queue)?;
        let remote = consumer.group.remote(&queue);
        let offset = match to {
            SeekTo::First => remote.start_offset(StartFrom::First).await?,
            SeekTo::Last => remote.start_offset(StartFrom::Last).await?,
            SeekTo::Time(time) => remote.start_offset(StartFrom::Time(time)).await?,
            SeekTo::Offset(offset) => {
                let (first, end) = tokio::try_join!(remote.first_offset(), remote.end_offset())?;
                if !(first..=end).contains(&offset) {
                    return Err(Error::invalid(format!(
                        "cannot seek {queue} to offset {offset}: it runs from {first} to {end}"
                    )));
                }
                offset
            }
        };
        consumer.queues().seek(&queue, offset).map(|_| offset).ok_or_else(|| not_owned("seek", &queue))
    }

    /// The offset from which one of this consumer's queues will next be handed over.
    pub async fn position(&self, queue: &Queue) -> Result<u64, Error> {
        let (consumer, queue) = self.owned("read a position", queue)?;
        match consumer.queues().next_offset(&queue) {
            Some(offset) => Ok(offset),
            None => consumer.group.offsets.resume_offset(&queue).await,
        }
    }

    /// The offsets that any queue holds. It asks only that queue's broker.
    pub async fn range(&self, queue: &Queue) -> Result<Range<u64>, Error> {
        let group = &self.inner.lifecycle.running("read a range")?.group;
        let queue = group.routed(queue).await?;
        let offset = |from| group.remote(&queue).start_offset(from);
        tokio::try_join!(offset(StartFrom::First), offset(StartFrom::Last)).map(|(first, end)| first..end)
    }

    /// The group's committed offset for any queue, if it has one. A 4.9 broker may say 0 instead of none.
    pub async fn committed(&self, queue: &Queue) -> Result<Option<u64>, Error> {
        let consumer = self.inner.lifecycle.running("read an offset")?;
        consumer.group.offsets.committed(&consumer.group.routed(queue).await?).await
    }

    /// How many messages any queue holds past the group's committed offset, wanted by the filter or not.
    pub async fn lag(&self, queue: &Queue) -> Result<u64, Error> {
        let group = &self.inner.lifecycle.running("read a lag")?.group;
        group.committed_lag(&group.routed(queue).await?).await
    }

    fn owned(&self, verb: &str, queue: &Queue) -> Result<(&Consumer, Queue), Error> {
        let consumer = self.inner.lifecycle.running(verb)?;
        Ok((consumer, consumer.queues().find(queue).ok_or_else(|| not_owned(verb, queue))?))
    }
}

fn not_owned(verb: &str, queue: &Queue) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot {verb}: {queue} is not assigned to this consumer"))
}

impl Stream for PullConsumer {
    type Item = Pulled;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Pulled>> {
        let Self { inner, pace, waker } = self.get_mut();
        let Some(consumer) = inner.lifecycle.started() else { return Poll::Ready(None) };
        // A loop that always finds a message would otherwise starve the tasks that fetch and commit.
        let progress = ready!(tokio::task::coop::poll_proceed(cx));
        loop {
            let now = Instant::now();
            match consumer.deliverer.claim_for_stream(waker, cx, now) {
                (Claim::Taken(call), Some(message)) => {
                    progress.made_progress();
                    if let Some(pulled) = Pulled::new(message, consumer.clone(), call, now) {
                        return Poll::Ready(Some(pulled));
                    }
                }
                (Claim::Closed, _) => return Poll::Ready(None),
                (Claim::NotBefore(due), _) => {
                    ready!(pace.insert(Box::pin(tokio::time::sleep_until(due))).as_mut().poll(cx))
                }
                _ => return Poll::Pending,
            }
        }
    }
}

impl Clone for PullConsumer {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), pace: None, waker: Arc::default() }
    }
}

consumer_builder! {
    /// Builds a [`PullConsumer`].
    PullConsumerBuilder
}

impl PullConsumerBuilder {
    queue_owner_settings!();

    /// Leaves the group's offsets on the brokers alone, neither reading nor committing them. With
    /// [`assign`](PullConsumer::assign), that reads a topic and disturbs nobody.
    pub fn local_offsets(mut self) -> Self {
        self.options.commits_to_broker = false;
        self
    }

    /// Checks the settings. Nothing connects before `start`.
    pub fn build(self) -> Result<PullConsumer, Error> {
        Ok(PullConsumer {
            inner: Service::new(self.options.checked(self.settings, self.listener)?),
            pace: None,
            waker: Arc::default(),
        })
    }
}
