//! Reads a whole topic for one node.
//!
//! A reader joins no group and commits nothing, so it leaves nothing on the brokers, and its filter is
//! its own: members of a broadcasting group would overwrite each other's.

use std::sync::Arc;
use std::time::SystemTime;

use liftmq::{PullConsumer, Pulled, Queue, SeekTo, StartFrom};

use crate::error::{Error, Result};
use crate::node::Node;

/// Hands each message with `tag` to `take`, which must acknowledge it, until the node halts.
pub(crate) async fn start(
    node: &Arc<Node>,
    topic: &str,
    tag: &str,
    from: StartFrom,
    mut take: impl FnMut(&Arc<Node>, Pulled) + Send + 'static,
) -> Result<()> {
    node.topics.offer_group(topic).await;
    let builder = PullConsumer::builder(topic).client(&node.client).local_offsets().start_from(from);
    let mut consumer = builder.grace(std::time::Duration::ZERO).build().map_err(Error::client)?;
    let since = match from {
        StartFrom::First => SystemTime::UNIX_EPOCH,
        StartFrom::Time(time) => time,
        _ => SystemTime::now(),
    };
    let assigned = async {
        consumer.start().await?;
        let queues = consumer.queues(topic).await?;
        consumer.assign(queues.clone(), tag).await.map(|()| queues)
    };
    let first = assigned.await.map_err(Error::client)?;

    let follower =
        Follower { consumer: consumer.clone(), topic: topic.to_owned(), tag: tag.to_owned(), since };
    node.spawn(follower.run(node.clone(), first.clone()));
    let reading = node.clone();
    node.spawn_to_end(async move {
        let read = async {
            while let Some(message) = consumer.receive().await {
                // A broker that was away when this node started still has what was sent before.
                if message.stored_at() < since && !first.contains(message.queue()) {
                    message.ack();
                } else {
                    take(&reading, message);
                }
            }
        };
        reading.halted.run_until_cancelled(read).await;
        consumer.shutdown().await
    });
    Ok(())
}

/// Adds the queues that the topic gains.
struct Follower {
    consumer: PullConsumer,
    topic: String,
    tag: String,
    since: SystemTime,
}

impl Follower {
    async fn run(self, node: Arc<Node>, mut assigned: Vec<Queue>) {
        let (mut ever_read, mut changes) = (assigned.clone(), node.presence.changes());
        loop {
            // A node that joins may have put the topic on a new broker.
            let _ = tokio::time::timeout(node.settings.lease / 2, changes.changed()).await;
            let Ok(queues) = self.consumer.queues(&self.topic).await else { continue };
            if queues.iter().all(|queue| assigned.contains(queue))
                || self.consumer.assign(queues.clone(), &self.tag).await.is_err()
            {
                continue;
            }
            for queue in &queues {
                if !ever_read.contains(queue) && self.since > SystemTime::UNIX_EPOCH {
                    // Only a short cut: what is older is passed over in any case.
                    let _ = self.consumer.seek(queue, SeekTo::Time(self.since)).await;
                    ever_read.push(queue.clone());
                }
            }
            assigned = queues;
        }
    }
}
