//! Sends a message to a cluster that insists on TLS and ACL, with settings from the environment.
//!
//! ```sh
//! export NAMESRV_ADDR=127.0.0.1:9876 ROCKETMQ_ACCESS_KEY=checkout ROCKETMQ_SECRET_KEY=...
//! export ROCKETMQ_TLS_CA_FILE=ca.pem ROCKETMQ_TLS_SERVER_NAME=mq.example.com
//! export ROCKETMQ_TLS_CERTIFICATE_FILE=client.pem ROCKETMQ_TLS_KEY_FILE=client.key  # if asked for
//! cargo run --features tls --example tls_acl
//! ```

use std::time::Duration;

use liftmq::{BoxError, ClientConfig, DefaultProducer, Message, Tls};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let producer = DefaultProducer::builder("checkout")
        // With the system's authorities, unless the environment names others.
        .tls(Tls::new())
        .config(&ClientConfig::from_env()?)?
        // Makes `start` connect, so that a bad certificate or secret shows before the first send.
        .topic("orders")
        .timeout(Duration::from_secs(30))
        .build()?;
    producer.start().await?;
    let receipt = producer.send(Message::new("orders", "paid")).await?;
    println!("stored as {} in {}", receipt.id(), receipt.queue());
    Ok(producer.shutdown().await?)
}
