//! The readable queues of the topic that `consume` reads, which may change meanwhile.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use liftmq::{Admin, Client, DefaultProducer, Queue};
use tokio::sync::mpsc;

use crate::failure::Result;

const INTERVAL: Duration = Duration::from_secs(2);

/// Fails if the topic does not exist. Only a producer can ask that on both wires.
pub async fn require(client: &Client, topic: &str) -> Result {
    let scout =
        DefaultProducer::builder("liftmq-cli").client(client).on_event(drop).auto_create_queues(0).build()?;
    scout.start().await?;
    scout.queues(topic).await?;
    Ok(scout.shutdown().await?)
}

pub struct Route {
    /// Sorted.
    pub queues: Vec<Queue>,
    /// Later lists of them.
    pub updates: mpsc::Receiver<Vec<Queue>>,
    /// All that have been started on, including any that have gone since.
    pub known: BTreeSet<Queue>,
    pub first_seen_at: SystemTime,
}

impl Route {
    /// Looks again in the background, so that a silent name server holds up no message.
    pub async fn watch(admin: &Admin, topic: &str) -> Result<Self> {
        let (first_seen_at, queues) = (SystemTime::now(), admin.route(topic).await?.readable);
        let ((sender, updates), admin, topic) = (mpsc::channel(1), admin.clone(), topic.to_owned());
        tokio::spawn(async move {
            while !sender.is_closed() {
                tokio::time::sleep(INTERVAL).await;
                if let Ok(route) = admin.route(&topic).await {
                    let _ = sender.try_send(route.readable);
                }
            }
        });
        Ok(Self { known: queues.iter().cloned().collect(), queues, updates, first_seen_at })
    }
}
