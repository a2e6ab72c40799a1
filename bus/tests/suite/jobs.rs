//! Jobs that wait for their time, and jobs that wait for their turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use liftmq_bus::{Context, ErrorKind, Failure, Message, RetryPolicy, SubscriptionSettings};
use liftmq_tests::*;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::rig::*;

behaviour!(a_delayed_job_is_never_early, a_keys_jobs_run_in_order_and_hold_up_no_other_key);
behaviour!(a_hopeless_ordered_job_lets_its_key_go_on);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub vm: u32,
    pub number: u32,
}

impl Message for Step {
    const NAME: &str = "Step";
    const ORDER_KEY: Option<fn(&Self) -> String> = Some(|step| format!("vm-{}", step.vm));
}

/// The test clusters' delay levels are all 1 s, so on 4.9 the worker gets the job early, and stores it again.
async fn a_delayed_job_is_never_early(cluster: Cluster) {
    const DELAY: Duration = Duration::from_secs(4);
    let (rig, done) = (Rig::new(&cluster), Seen::<(String, SystemTime, u32)>::new());
    let (bus, noting) = (rig.node("vms", "a").await, done.clone());
    let work = move |Ask(text), context: Context| {
        noting.push((text, SystemTime::now(), context.attempt()));
        async { Ok(()) }
    };
    let _worker = bus.consume(work).await.unwrap();
    let began = SystemTime::now();
    bus.produce_after(&ask("after"), DELAY).await.unwrap();
    bus.produce_at(&ask("at"), began + DELAY).await.unwrap();
    bus.produce_after(&ask("in an hour"), Duration::from_secs(3600)).await.unwrap();
    bus.produce_at(&ask("past"), SystemTime::UNIX_EPOCH).await.unwrap();

    eventually_eq("the jobs done", 3, async || done.count()).await;
    for (text, at, attempt) in done.all() {
        // An envelope's times are whole milliseconds.
        let is_in_time = at + Duration::from_millis(2) >= began + DELAY;
        assert!(attempt == 1 && (text == "past" || (is_in_time && text != "in an hour")), "{text}");
    }
    let limit = if cluster.target().is_v4() { "the limit is 7200s" } else { "" };
    assert_fails(bus.produce_after(&ask(""), Duration::MAX).await, ErrorKind::InvalidInput, limit);
}

async fn a_keys_jobs_run_in_order_and_hold_up_no_other_key(cluster: Cluster) {
    let (rig, done, gate) = (Rig::new(&cluster), Seen::<Step>::new(), Arc::new(Semaphore::new(0)));
    let (bus, noting, waiting) =
        (rig.builder("vms", "a").queues(1).start().await.unwrap(), done.clone(), gate.clone());
    for (number, vm) in (0..10).flat_map(|number| (0..8).map(move |vm| (number, vm))) {
        bus.produce(&Step { vm, number }).await.unwrap();
    }
    let work = move |step: Step, context: Context| {
        let (done, gate) = (noting.clone(), waiting.clone());
        async move {
            match (step.vm, step.number) {
                (0, 2) => drop(gate.acquire().await?),
                (1, 3) if context.attempt() < 3 => return Err("not yet".into()),
                // Later steps are quicker, and would overtake.
                _ => tokio::time::sleep(Duration::from_millis((10 - step.number).into())).await,
            }
            done.push(step);
            Ok(())
        }
    };
    let settings = SubscriptionSettings::new().retry_policy(RetryPolicy::fixed(Duration::from_millis(50)));
    let _worker = bus.consume_with(settings, work).await.unwrap();
    eventually_eq("the steps that need not wait", 72, async || done.count()).await;
    gate.add_permits(1);
    eventually_eq("all steps", 80, async || done.count()).await;

    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    done.all().iter().for_each(|step| by_key.entry(step.vm).or_default().push(step.number));
    assert!(by_key.values().all(|numbers| *numbers == Vec::from_iter(0..10)), "{by_key:?}");
}

async fn a_hopeless_ordered_job_lets_its_key_go_on(cluster: Cluster) {
    let (rig, tries) = (Rig::new(&cluster), Seen::<u32>::new());
    let (bus, trying) = (rig.node("vms", "a").await, tries.clone());
    let work = move |step: Step, _| {
        trying.push(step.number);
        std::future::ready(match step.number {
            0 => Err("never".into()),
            1 => Err(Failure::new("invalid", "no such disk").permanent()),
            _ => Ok(()),
        })
    };
    let settings = SubscriptionSettings::new().max_retries(2).retry_delay(Duration::from_millis(20));
    let worker = bus.consume_with(settings, work).await.unwrap();
    for number in 0..3 {
        bus.produce(&Step { vm: 7, number }).await.unwrap();
    }
    eventually_eq("the tries", [0, 0, 0, 1, 2], async || tries.all()).await;
    cluster.await_stored(&format!("%DLQ%{}", worker.group()), 2).await;
}
