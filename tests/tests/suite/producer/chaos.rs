//! Every kind of fault at once, at random: each result is still true, and each key still in order.

use std::collections::HashMap;
use std::sync::Arc;

use liftmq::Message;
use liftmq_remoting::protocol::code;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

behaviour!(results_stay_true_under_random_faults);

const KEYS: i32 = 24;

async fn results_stay_true_under_random_faults(cluster: Cluster) {
    let run = |seed| run(cluster.clone(), seed);
    tokio::join!(run(1), run(2), run(3), run(4));
}

fn install_faults(net: &Interposer, seed: u64) {
    let dice = Arc::new(Mutex::new(StdRng::seed_from_u64(seed)));
    let sometimes = |chance| {
        let dice = dice.clone();
        net.on(SENDS).when(move |_| dice.lock().random_bool(chance))
    };
    for refusal in [code::SYSTEM_BUSY, code::SERVICE_NOT_AVAILABLE, code::MESSAGE_ILLEGAL, code::GO_AWAY] {
        sometimes(0.04).answer(refusal);
    }
    sometimes(0.01).cut();
    sometimes(0.01).cut_reply();
    sometimes(0.01).swallow();
    sometimes(0.01).lose_reply();
    sometimes(0.05).delay_request(SHORT / 4);
    sometimes(0.05).delay_reply(SHORT / 4);
}

fn random_message(topic: &str, dice: &mut StdRng) -> Message {
    let message = Message::new(topic, vec![b'x'; if dice.random_bool(0.1) { 5000 } else { 10 }]);
    let message = match dice.random_bool(0.03) {
        true => message.timeout(SHORT.mul_f64(dice.random())),
        false => message,
    };
    if dice.random_bool(0.6) { message.order_key(dice.random_range(0..KEYS)) } else { message }
}

async fn run(cluster: Cluster, seed: u64) {
    let (topic, net) = (cluster.topic(2).await, cluster.interpose().await);
    install_faults(&net, seed);
    let may_duplicate = seed.is_multiple_of(2);
    let builder =
        net.producer().topic(&topic).max_batch_messages(8).retry_unknown(may_duplicate).max_retries(4);
    let producer = started(builder.timeout(10 * SHORT).attempt_timeout(SHORT)).await;
    let mut dice = StdRng::seed_from_u64(seed);
    let messages: Vec<_> = (0..600).map(|_| random_message(&topic, &mut dice)).collect();
    // In one call, so that all are queued before the first can fail.
    let results = producer.send_batch(messages.clone()).await;
    producer.shutdown().await.unwrap();

    let stored = cluster.stored(&topic).await;
    let receipts: Vec<_> = results.iter().flatten().cloned().collect();
    assert_receipts_match(&receipts, &stored);
    let first_copies: HashMap<_, _> = stored.iter().rev().map(|record| (record.id(), record)).collect();
    if !may_duplicate {
        assert_eq!(first_copies.len(), stored.len(), "seed {seed}: duplicates were forbidden");
    }
    let mut offsets_by_key = HashMap::<_, Vec<_>>::new();
    for (message, result) in messages.iter().zip(&results) {
        let id = result.as_ref().map_or_else(|error| error.message().id().unwrap(), Receipt::id);
        let offset = first_copies.get(id).map(|record| record.queue_offset());
        if let Err(error) = result {
            assert!(offset.is_none() || error.outcome() == Outcome::Unknown, "seed {seed}: {error}");
        }
        if let Some(key) = message.get_order_key() {
            let earlier = offsets_by_key.entry(key).or_default();
            let follows_all =
                earlier.iter().all(|earlier: &Option<i64>| earlier.is_some() && *earlier < offset);
            assert!(
                result.is_err() || follows_all,
                "seed {seed}: {offset:?} of key {key} follows {earlier:?}"
            );
            earlier.push(offset);
        }
    }
    assert!(!receipts.is_empty());
}
