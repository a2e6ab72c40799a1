//! Group members that only heartbeat and lock.

use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{MessageQueue, java, names};
use liftmq_remoting::transport::Pool;

use crate::Cluster;
use crate::cluster::now_millis;

/// A member that every broker lists and that consumes nothing. It leaves when dropped.
///
/// Brokers forget it 120 s after its last [`heartbeat`](Self::heartbeat).
pub struct StandIn {
    cluster: Cluster,
    pool: Pool,
    client_id: String,
    consumer: ConsumerData,
}

impl Cluster {
    /// Joins `group` under `client_id`, as a push consumer of `topic` with the tag expression `tags`.
    pub async fn stand_in(&self, client_id: &str, group: &str, topic: &str, tags: &str) -> StandIn {
        let consumer = ConsumerData {
            group_name: group.into(),
            consume_type: consume_type::PUSH.into(),
            message_model: message_model::CLUSTERING.into(),
            consume_from_where: "CONSUME_FROM_FIRST_OFFSET".into(),
            unit_mode: false,
            subscription_data_set: vec![
                subscription(topic, tags),
                subscription(&names::retry_topic(group), "*"),
            ],
        };
        let member = StandIn {
            cluster: self.clone(),
            pool: self.access().pool(),
            client_id: client_id.into(),
            consumer,
        };
        member.heartbeat().await;
        member
    }
}

fn subscription(topic: &str, tags: &str) -> SubscriptionData {
    let tags_set: Vec<_> =
        tags.split("||").map(str::trim).filter(|tag| *tag != "*").map(String::from).collect();
    SubscriptionData {
        topic: topic.into(),
        sub_string: tags.into(),
        code_set: tags_set.iter().map(|tag| java::string_hash(tag)).collect(),
        tags_set,
        sub_version: now_millis(),
        expression_type: expression_type::TAG.into(),
        class_filter_mode: false,
    }
}

impl StandIn {
    pub async fn heartbeat(&self) {
        let data = HeartbeatData {
            client_id: self.client_id.clone(),
            producer_data_set: Vec::new(),
            consumer_data_set: vec![self.consumer.clone()],
        };
        for broker in self.cluster.brokers().await {
            self.call(&broker, &Heartbeat { broker_name: broker.clone(), data: data.clone() }).await;
        }
    }

    /// Whether the broker granted the lock.
    pub async fn lock(&self, queue: &MessageQueue) -> bool {
        let lock = LockQueues { broker_name: queue.broker_name.clone(), locks: self.locks(queue) };
        self.call(&queue.broker_name, &lock).await.0.granted.contains(queue)
    }

    pub async fn unlock(&self, queue: &MessageQueue) {
        let unlock = UnlockQueues { broker_name: queue.broker_name.clone(), locks: self.locks(queue) };
        self.call(&queue.broker_name, &unlock).await;
    }

    fn locks(&self, queue: &MessageQueue) -> QueueLocks {
        QueueLocks {
            consumer_group: self.consumer.group_name.clone(),
            client_id: self.client_id.clone(),
            mq_set: vec![queue.clone()],
        }
    }

    async fn call<C: Command>(&self, broker: &str, command: &C) -> C::Reply {
        let connection = self.pool.connection(&self.cluster.broker_address(broker).await);
        self.cluster.access().call(&connection, command).await.expect("the broker serves the stand-in")
    }
}
