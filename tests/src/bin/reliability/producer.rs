//! The node that sends at a steady rate, until a line of input stops it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq::{DefaultProducer, Event, Message, Outcome, Received, SendError, Verdict};
use liftmq_tests::history::now;
use liftmq_tests::history::workload::{self, Task, Workload};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::node::{self, connected, note, started};
use crate::{output, stalls};

const TICK: Duration = Duration::from_millis(20);

/// Stands for the application's database: whether each decided transaction committed.
type Decisions = Arc<Mutex<HashMap<u64, bool>>>;

pub async fn run() -> bool {
    let (workload, mut input) = node::input().await;
    let decisions = Decisions::default();
    let producer = started!(builder(&workload, decisions.clone()));
    std::thread::spawn(stalls::report);
    output::line("ready".into());

    let (start, mut number) = (Instant::now(), 0);
    while input.is_empty() && !input.is_closed() {
        let due = start.elapsed().as_millis() as u64 * workload.rate / 1000;
        while number < due {
            send(&producer, &workload, &decisions, number).await;
            if let Some((_, time)) = workload.blocks_after.filter(|(after, _)| *after == number) {
                std::thread::sleep(time);
            }
            number += 1;
        }
        sleep(TICK).await;
    }
    output::line(format!("issued {number}"));
    // Brokers may still ask about transactions.
    while input.recv().await.is_some() {}
    producer.shutdown().await.unwrap_or_else(note);
    true
}

fn builder(workload: &Workload, decisions: Decisions) -> liftmq::ProducerBuilder {
    let ordered_topic = workload.ordered_topic.clone();
    connected!(DefaultProducer::builder(&workload.plain_topic), workload)
        .topic(&workload.plain_topic)
        .topic(&workload.ordered_topic)
        .topic(&workload.transaction_topic)
        .timeout(Duration::from_millis(workload.send_timeout_ms))
        .retry_unknown(!workload.forbids_duplicates)
        .transaction_checker(move |message: Received| {
            std::future::ready(Ok(match decisions.lock().get(&workload::number_of(message.body())) {
                Some(true) => Verdict::Commit,
                Some(false) => Verdict::Rollback,
                None => Verdict::NotYet,
            }))
        })
        .on_event(move |event| {
            if matches!(&event, Event::RouteChanged { topic, .. } if *topic == ordered_topic) {
                output::line(format!("rerouted {}", now()));
            }
            note(event);
        })
}

async fn send(producer: &DefaultProducer, workload: &Workload, decisions: &Decisions, number: u64) {
    let (message, began) = (|topic: &str| Message::new(topic, workload::body(number)), now());
    let (message, kind) = match workload.task(number) {
        Task::Plain => (message(&workload.plain_topic), "plain".to_owned()),
        Task::Ordered { key } => (message(&workload.ordered_topic).order_key(key), key.to_string()),
        Task::Transaction { commits, is_abandoned } => {
            let (producer, decisions, message) =
                (producer.clone(), decisions.clone(), message(&workload.transaction_topic));
            tokio::spawn(async move {
                let began = now();
                let begun = producer.begin(message).await;
                let commits = commits && begun.is_ok();
                decisions.lock().insert(number, commits);
                report(number, if commits { "commit" } else { "rollback" }, began, begun.as_ref().err());
                if let Some(transaction) = begun.ok().filter(|_| !is_abandoned) {
                    let ended =
                        if commits { transaction.commit().await } else { transaction.rollback().await };
                    ended.unwrap_or_else(note);
                }
            });
            return;
        }
    };
    match producer.send_async(message).await {
        Ok(delivery) => {
            drop(tokio::spawn(async move { report(number, &kind, began, delivery.await.err().as_ref()) }))
        }
        Err(error) => report(number, &kind, began, Some(&error)),
    }
}

fn report(number: u64, kind: &str, began: u64, error: Option<&SendError>) {
    let outcome = match error.map(SendError::outcome) {
        None => "stored",
        Some(Outcome::Unconfirmed) => "unconfirmed",
        Some(Outcome::NotStored) => "not_stored",
        Some(_) => "unknown",
    };
    output::line(format!("sent {number} {kind} {outcome} {began} {}", now()));
}
