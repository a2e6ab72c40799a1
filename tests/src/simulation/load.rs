//! The producer, and a load that does not wait for its replies.

use std::sync::Arc;
use std::time::Duration;

use liftmq::{DefaultProducer, Message, Queue, QueueSelector, Received, Verdict, selector};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep};

use super::faults::{Casualty, Server};
use super::journal::Begun;
use super::network::Host;
use super::{ORDERED, PLAIN, TOPICS, World};
use crate::history::{Kind, Outcome, workload};

pub(super) const PRODUCER_HOST: Host = Host(0);
const KEYS: u32 = 8;

pub(super) async fn start_producer(world: &Arc<World>) -> DefaultProducer {
    let (events, checks) = (world.journal.clone(), world.journal.clone());
    let mut builder = DefaultProducer::builder("senders")
        .client(&world.client(PRODUCER_HOST))
        .on_event(move |event| events.lock().event("producer", &event))
        .transaction_checker(move |message: Received| {
            std::future::ready(Ok(match checks.lock().decisions.get(&workload::number_of(message.body())) {
                Some(true) => Verdict::Commit,
                Some(false) => Verdict::Rollback,
                None => Verdict::NotYet,
            }))
        });
    if world.plan.declares_topics {
        builder = builder.topic(PLAIN).topic(ORDERED);
    }
    if let Some(settings) = world.plan.settings {
        builder = builder
            .timeout(settings.timeout)
            .max_retries(settings.max_retries)
            .retry_unknown(settings.retry_unknown)
            .batching(settings.batching)
            .max_batch_messages(settings.max_batch_messages)
            .max_pending_messages(settings.max_pending_messages)
            .compression(settings.compression);
        if let Some(limit) = settings.attempt_timeout {
            builder = builder.attempt_timeout(limit);
        }
    }
    let producer = builder.build().expect("the settings are valid");
    producer.start().await.expect("the producer starts on a sound cluster");
    // To a client that has never seen it, a topic whose brokers are all down does not exist.
    for topic in TOPICS {
        producer.queues(topic).await.expect("the topic has a route");
    }
    producer
}

pub(super) struct Load {
    world: Arc<World>,
    pub producer: DefaultProducer,
    dice: StdRng,
    /// The topics' queues, as long as no broker has left the routes.
    queues: Vec<Queue>,
}

impl Load {
    pub fn new(world: Arc<World>, producer: DefaultProducer, seed: u64) -> Self {
        let ids = || 0..world.plan.queues_per_broker;
        let brokers = world.cluster.brokers().iter();
        let queues =
            brokers.flat_map(|broker| ids().map(|id| Queue::new(PLAIN, broker.name(), id))).collect();
        Self { world, producer, dice: StdRng::seed_from_u64(!seed), queues }
    }

    /// Sends `rate` messages a second for `time`.
    pub async fn offer(&mut self, rate: f64, time: Duration) {
        let (start, gap) = (Instant::now(), Duration::from_secs_f64(1.0 / rate));
        let mut due = start + gap.mul_f64(self.dice.random());
        while due < start + time {
            tokio::time::sleep_until(due).await;
            self.send();
            due += gap;
        }
        sleep(time.saturating_sub(start.elapsed())).await;
    }

    /// Sends `count` messages to the first queue of a broker at once.
    pub fn burst(&mut self, broker: usize, count: u64) {
        let queue = Queue::new(PLAIN, self.world.cluster.brokers()[broker].name(), 0);
        let sends: Vec<_> = (0..count).map(|_| self.begin(Kind::Plain, false)).collect();
        let place =
            |message: Message| if self.world.plan.is_grpc() { message } else { message.queue(queue.clone()) };
        let messages = Vec::from_iter(sends.iter().map(|send| place(message(PLAIN, send))));
        let (producer, journal) = (self.producer.clone(), self.world.journal.clone());
        tokio::spawn(async move {
            let results = producer.send_batch(messages).await;
            sends.into_iter().zip(results).for_each(|(send, result)| journal.lock().sent(send, result));
        });
    }

    fn begin(&self, kind: Kind, needs_only_live_servers: bool) -> Begun {
        let mut journal = self.world.journal.lock();
        journal.issued += 1;
        Begun { number: journal.issued - 1, kind, at: Instant::now(), needs_only_live_servers }
    }

    fn is_live(&self, queue: &Queue) -> bool {
        !self.world.is_casualty(queue.broker())
    }

    fn send(&mut self) {
        let is_uniform = self.world.plan.is_uniform;
        if !is_uniform && self.dice.random_range(0..self.world.plan.ordered_every) == 0 {
            return self.send_ordered();
        }
        let (producer, journal) = (self.producer.clone(), self.world.journal.clone());
        let (way, choice) = (self.dice.random_range(0..40), self.dice.random_range(0..self.queues.len()));
        let (way, queue) = (if is_uniform { u32::MAX } else { way }, self.queues[choice].clone());
        let is_grpc = self.world.plan.is_grpc();
        let way = match self.world.plan.plain_type {
            _ if !is_grpc => way,
            "TRANSACTION" => 0,
            "DELAY" => 2,
            // These need remoting, or a topic of another type.
            _ if matches!(way, 0..=2 | 4..=7) => u32::MAX,
            _ => way,
        };
        let (commits, is_abandoned) = (self.dice.random_bool(0.5), self.dice.random_bool(0.2));
        let mut send = self.begin(Kind::Plain, way != 5 || self.is_live(&queue));
        let (message, timeout) = (message(PLAIN, &send), self.world.plan.settings().timeout);
        tokio::spawn(async move {
            let result = match way {
                0 | 1 => {
                    let begun = producer.begin(message).await;
                    let commits = commits && begun.is_ok();
                    send.kind = if commits { Kind::Committed } else { Kind::RolledBack };
                    journal.lock().decisions.insert(send.number, commits);
                    let transaction = match begun {
                        Ok(transaction) => transaction,
                        Err(error) => return journal.lock().failed(send, &error),
                    };
                    journal.lock().stored(send);
                    // If it is not ended here, the checker decides.
                    let _ended = match (is_abandoned, commits) {
                        (true, _) => Ok(()),
                        (false, true) => transaction.commit().await,
                        (false, false) => transaction.rollback().await,
                    };
                    return;
                }
                2 => {
                    let later = if commits && !is_grpc {
                        message.delay_level(1)
                    } else {
                        message.deliver_after(Duration::from_secs(2))
                    };
                    return match producer.send(later).await {
                        Ok(_) => journal.lock().stored(send),
                        Err(error) => journal.lock().failed(send, &error),
                    };
                }
                3 => {
                    return match producer.send_oneway(message).await {
                        Ok(()) => journal.lock().ended(send, Outcome::Unknown),
                        Err(error) => journal.lock().failed(send, &error),
                    };
                }
                4 => {
                    let is_answered = producer.request(message, timeout).await.is_ok();
                    return journal
                        .lock()
                        .ended(send, if is_answered { Outcome::Stored } else { Outcome::Unknown });
                }
                5 => producer.send(message.queue(queue)).await,
                6 | 7 => producer.send(message.selector(selector::Random)).await,
                8 | 9 => producer.send_batch([message]).await.remove(0),
                10..14 => {
                    let told = journal.clone();
                    match producer
                        .send_with_callback(message, move |result| told.lock().sent(send, result))
                        .await
                    {
                        Ok(()) => return,
                        Err(error) => Err(error),
                    }
                }
                _ => producer.send(message).await,
            };
            journal.lock().sent(send, result);
        });
    }

    /// With `try_send`, so that messages are accepted in the order of their numbers.
    fn send_ordered(&mut self) {
        let key = self.dice.random_range(0..KEYS);
        let place = selector::Hash.select(&self.queues, &Message::new(ORDERED, "").order_key(key as i32));
        // A broker that is killed leaves the writable queues, and its keys move. A frozen one keeps them.
        let keys_move = matches!(self.world.plan.casualty, Casualty::Killed(Server::Broker(_)));
        let is_live = keys_move || self.is_live(&self.queues[place.expect("it has a key")]);
        let (send, journal) = (self.begin(Kind::Ordered { key }, is_live), self.world.journal.clone());
        let accepted = self.producer.try_send(message(ORDERED, &send).order_key(key as i32));
        tokio::spawn(async move {
            let result = async { accepted?.await }.await;
            journal.lock().sent(send, result);
        });
    }
}

fn message(topic: &str, send: &Begun) -> Message {
    Message::new(topic, workload::body(send.number))
}
