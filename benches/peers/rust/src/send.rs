//! Tasks that share one producer, and each await a message or a hand-made batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use rocketmq_client_rust::{ClientRuntime, DefaultMQProducer, SendStatus};
use rocketmq_model::common::message::message_single::Message;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::{Options, Shape, Stopwatch};

const TRACEPARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

pub struct Sender {
    options: &'static Options,
    producer: DefaultMQProducer,
    body: &'static [u8],
}

impl Sender {
    pub async fn start(options: &'static Options, client: Arc<ClientRuntime>) -> Result<&'static Self> {
        let mut producer = DefaultMQProducer::builder(client)
            .producer_group("liftmq-bench-rust")
            .name_server_addr(options.name_server.clone())
            .send_msg_timeout(10_000)
            .compress_msg_body_over_howmuch(i32::MAX as u32)
            .build();
        producer.start().await?;
        let body = options.body.as_ref().map_or(Ok(vec![b'x'; options.size]), std::fs::read)?.leak();
        Ok(Box::leak(Box::new(Self { options, producer, body })))
    }

    pub async fn round(&'static self, length: Duration) -> Result<Value> {
        let watch = Stopwatch::start();
        let callers: JoinSet<_> =
            (0..self.options.threads).map(|caller| self.send_until(caller, watch.began + length)).collect();
        watch.stop(callers.join_all().await.into_iter().sum::<Result<u64>>()?)
    }

    async fn send_until(&self, caller: u32, until: Instant) -> Result<u64> {
        let (first, batch, mut sent) = (u64::from(caller) << 24, u64::from(self.options.batch), 0);
        while Instant::now() < until {
            let result = if batch == 1 {
                self.producer.send(self.message(first + sent)?).await?
            } else {
                let messages = (sent..sent + batch).map(|index| self.message(first + index));
                Some(self.producer.send_batch(messages.collect::<Result<_>>()?).await?)
            };
            ensure!(result.is_some_and(|result| result.send_status == SendStatus::SendOk), "a send failed");
            sent += batch;
        }
        Ok(sent)
    }

    fn message(&self, number: u64) -> Result<Message> {
        let mut builder = Message::builder().topic(self.options.topic.as_str()).body(Bytes::from(self.body));
        if self.options.shape == Shape::App {
            builder = builder
                .tags("paid")
                .key(format!("order-{}", 1_000_000_000 + number))
                .raw_property("traceparent", TRACEPARENT)?
                .raw_property("tenant", "acme-retail")?
                .raw_property("content-type", "application/json")?;
        }
        Ok(builder.build_unchecked())
    }
}
