//! The consumers that bring a node its share of the events and of the retries.
//!
//! Standard webhooks have a group and a retry topic of their own. Version 0.1.0 knows nothing of them, so
//! in the others it would take their events and deliver them to nobody.

use std::sync::Arc;
use std::time::Duration;

use liftmq::{PullConsumer, StartFrom};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Store;
use super::sender::{CLOCK_MARGIN_MILLIS, Source, WebhookSender};
use crate::model::{Error, Result, clock};

const MAX_UNDER_WAY: usize = 16_384;
const MAX_BUFFERED_BYTES: usize = 128 * 1024 * 1024;
const LONGEST_GRACE: Duration = Duration::from_secs(2);
/// How long every broker gets to take a new group's start position.
const POSITION_WAIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Reads the definitions, and starts delivering the `events` topic's events.
pub(crate) async fn start(store: &Arc<Store>, events: &str) -> Result<()> {
    store.start().await?;
    let (sender, group) = (WebhookSender::new(store), store.transport.settings.name_of("webhook-events"));
    let retries = &store.topics.retries;
    tokio::try_join!(
        consume(&sender, Source::Events { is_standard: false }, &group, events, StartFrom::Last),
        consume(&sender, Source::Retries, retries, retries, StartFrom::First),
    )?;
    let (tasks, standard) = (&store.transport.tasks, start_standard(sender, events.to_owned()));
    tasks.spawn(tasks.closing.clone().run_until_cancelled_owned(standard));
    Ok(())
}

/// Waits for a first standard webhook, so that a bus without any needs no further topic or group.
async fn start_standard(sender: WebhookSender, events: String) {
    let (store, transport) = (&sender.store, &sender.store.transport);
    let since = clock::time(store.first_standard_webhook().await.saturating_sub(CLOCK_MARGIN_MILLIS));
    let keep_trying = async |source, group: &str, topic: &str, from| {
        let mut failures = 0;
        while let Err(error) = consume(&sender, source, group, topic, from).await {
            transport.reporter.error(error.context("cannot start delivering to standard webhooks"));
            sleep(clock::backoff(FIRST_RETRY, LONGEST_RETRY, failures)).await;
            failures += 1;
        }
    };
    let (group, retries) =
        (transport.settings.name_of("standard-webhook-events"), &store.topics.standard_retries);
    tokio::join!(
        keep_trying(Source::Events { is_standard: true }, &group, &events, StartFrom::Time(since)),
        keep_trying(Source::Retries, retries, retries, StartFrom::First),
    );
}

async fn consume(
    sender: &WebhookSender,
    source: Source,
    group: &str,
    topic: &str,
    from: StartFrom,
) -> Result<()> {
    let (transport, settings) = (&sender.store.transport, &sender.store.transport.settings);
    let join = async |from| {
        let consumer = PullConsumer::builder(group)
            .client(&transport.client)
            .on_event(transport.reporter.of_group(group))
            .subscribe(topic, "*")
            .start_from(from)
            .max_buffered_bytes(MAX_BUFFERED_BYTES)
            .grace(LONGEST_GRACE.min(settings.shutdown_timeout / 2))
            .shutdown_timeout(settings.client_shutdown_timeout(settings.shutdown_timeout))
            .build()
            .map_err(Error::client)?;
        transport.start_in_group(group, || consumer.start()).await.map(|()| consumer)
    };
    transport.ensure_topics(&[(topic, 1)]).await?;
    // Only a start at the first message needs no word from every broker. It is merely slower, as a webhook
    // gets no event from before its creation.
    let placed = if from == StartFrom::First { None } else { timeout(POSITION_WAIT, join(from)).await.ok() };
    let mut consumer = match placed {
        Some(Ok(consumer)) => consumer,
        _ => join(StartFrom::First).await?,
    };

    let (sender, probed, topic) = (sender.clone(), consumer.clone(), topic.to_owned());
    let probed = transport.probes.add(group, move || probed.health());
    transport.tasks.spawn_consumer(async move {
        let (transport, room) = (&sender.store.transport, Arc::new(Semaphore::new(MAX_UNDER_WAY)));
        let take = async {
            while let (Ok(place), Some(message)) =
                (room.clone().acquire_owned().await, consumer.receive().await)
            {
                let settled = sender.clone().settle(source, message);
                transport.tasks.spawn(async move {
                    settled.await;
                    drop(place);
                });
            }
        };
        let work = async { tokio::join!(take, transport.keep_topic(&topic, 1)) };
        transport.tasks.closing.run_until_cancelled(work).await;
        drop(probed);
        // What is not committed comes again.
        let _ = consumer.shutdown().await;
        Ok(())
    });
    Ok(())
}
