use std::time::Duration;

use futures_util::future::join_all;
use liftmq_remoting::protocol::command::{DeleteRoute, DeleteTopic, PutTopic, perm};
use liftmq_remoting::protocol::names::AUTO_CREATE_TOPIC;

use super::{Admin, Reach, all_succeeded};
use crate::error::{Error, ErrorKind, Result};

const MAX_QUEUES_PER_BROKER: u32 = 1024;
const ROUTE_POLL: Duration = Duration::from_millis(20);

impl Admin {
    /// Creates a topic with `queues` queues, 1 to 1,024, on each broker, and waits until the name
    /// servers list them. An existing topic gets that many queues.
    pub async fn create_topic(&self, topic: &str, queues: u32) -> Result<()> {
        let session = self.0.lifecycle.running("create a topic")?;
        let topic = self.0.settings.namespace.topic(topic)?;
        if !(1..=MAX_QUEUES_PER_BROKER).contains(&queues) {
            return Err(Error::invalid(format!(
                "a topic has 1 to {MAX_QUEUES_PER_BROKER} queues on each broker, not {queues}"
            )));
        }
        let request = PutTopic {
            topic: topic.clone(),
            default_topic: AUTO_CREATE_TOPIC.into(),
            read_queues: queues as i32,
            write_queues: queues as i32,
            perm: perm::READ | perm::WRITE,
            filter_type: "SINGLE_TAG".into(),
            ..PutTopic::default()
        };
        let created = async {
            let brokers = session.brokers().await?;
            session.tell_brokers(&brokers, Reach::Masters, &request).await?;
            let deadline = session.instance.request_deadline();
            let expected = brokers.len() * queues as usize;
            while !session
                .instance
                .fresh_route(&topic)
                .await
                .is_ok_and(|route| route.writable.len() == expected)
            {
                if tokio::time::Instant::now() >= deadline {
                    return Err(Error::new(
                        ErrorKind::Timeout,
                        "the brokers have it, but the name servers do not list it yet",
                    ));
                }
                tokio::time::sleep(ROUTE_POLL).await;
            }
            Ok(())
        };
        created.await.map_err(|error| error.context(format_args!("cannot create topic {topic}")))
    }

    /// Deletes a topic, and so its messages, from every broker and name server. It need not exist.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        let session = self.0.lifecycle.running("delete a topic")?;
        let topic = self.0.settings.namespace.topic(topic)?;
        let deleted = async {
            let brokers = session.brokers().await?;
            session
                .tell_brokers(&brokers, Reach::MastersAndReplicas, &DeleteTopic { topic: topic.clone() })
                .await?;
            let request = DeleteRoute { topic: topic.clone(), ..DeleteRoute::default() };
            let name_servers = session.instance.name_servers().await?;
            all_succeeded(
                join_all(name_servers.iter().map(|address| session.instance.call(address, &request))).await,
            )
        };
        deleted.await.map_err(|error| error.context(format_args!("cannot delete topic {topic}")))
    }
}
