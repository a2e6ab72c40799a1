//! The promises, in the order in which a run checks them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use futures_util::future::join_all;
use liftmq_bus::{Address, Bus};
use tokio::time::{Instant, sleep, sleep_until};

use super::Report;
use super::load::SERVICE;
use super::plan::SECOND;
use super::world::World;
use crate::rig::ask;

/// Timers and envelopes count whole milliseconds.
const CLOCK_GRAIN: Duration = Duration::from_millis(2);
/// A broker keeps a dead member for 130 s and its locks for 60 s. Then a job may need a retry.
const DRAIN_TIME: Duration = Duration::from_secs(300);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// From a lease after the last fault on, every node has the running nodes on its ring, and no others.
pub async fn ring(world: &World) {
    world.await_starts().await;
    // A dead node's last heartbeat may have been held up until the fault's end, and then has to travel.
    let agreed_by = *world.calm_since.lock() + world.plan.lease + world.plan.round_trip + CLOCK_GRAIN;
    sleep_until(agreed_by).await;
    let running = world.running();
    let names = Vec::from_iter(running.iter().map(|bus| bus.origin().node().to_owned()));
    let owners = |bus: &Bus| Vec::from_iter((0..20).map(|id| bus.owner(SERVICE, &id.to_string())));
    while Instant::now() < agreed_by + world.plan.lease {
        for bus in &running {
            let on_ring = Vec::from_iter(
                bus.nodes().into_iter().filter(|it| !it.services.is_empty()).map(|it| it.name),
            );
            if on_ring != names || owners(bus) != owners(&running[0]) {
                return world
                    .problem(format!("{} has {on_ring:?} on its ring, not {names:?}", bus.origin().node()));
            }
        }
        sleep(SECOND / 4).await;
    }
}

pub async fn calls_work(world: &World) {
    let running = world.running();
    for (from, to) in running.iter().flat_map(|from| running.iter().map(move |to| (from, to.origin().node())))
    {
        let to = Address::node(SERVICE, to).timeout(5 * SECOND);
        if let Err(error) = from.call(to, &ask("")).await {
            world.problem(format!(
                "long after the last fault, a call of {} fails: {error}",
                from.origin().node()
            ));
        }
    }
}

/// None is lost or early, and a key's are first run in order.
pub async fn jobs(world: &World) {
    let first_runs = || {
        let journal = world.journal.lock();
        BTreeMap::from_iter(
            journal.runs.iter().enumerate().rev().map(|(place, (text, at))| (text.clone(), (place, *at))),
        )
    };
    let undone = || {
        let done = first_runs();
        Vec::from_iter(world.journal.lock().stored.keys().filter(|text| !done.contains_key(*text)).cloned())
    };
    let began = Instant::now();
    while !undone().is_empty() {
        if began.elapsed() > DRAIN_TIME {
            return world.problem(format!("these jobs are lost: {:?}", undone()));
        }
        sleep(SECOND).await;
    }
    let runs = first_runs();
    let stored = world.journal.lock().stored.clone();
    if let Some((text, _)) = stored.iter().find(|(text, due)| runs[*text].1 + CLOCK_GRAIN < **due) {
        world.problem(format!("{text} ran early"));
    }
    let steps = Vec::from_iter(
        stored.keys().filter_map(|text| Some((text.strip_prefix("vm-")?.split_once(' ')?.0, text))),
    );
    let is_swapped =
        |pair: &&[(&str, &String)]| pair[0].0 == pair[1].0 && runs[pair[0].1].0 > runs[pair[1].1].0;
    if let Some(pair) = steps.windows(2).find(is_swapped).filter(|_| !world.plan.moves_keys()) {
        world.problem(format!("{} ran before {}", pair[1].1, pair[0].1));
    }
    if steps.is_empty() || steps.len() == stored.len() {
        world.problem("one kind of job was never stored".into());
    }
}

pub async fn shutdown(world: &World) {
    let (began, running) = (Instant::now(), world.running());
    for health in running.iter().map(Bus::health).filter(|health| !health.is_live()) {
        world.problem(format!("a node is not live at the end: {health:?}"));
    }
    for error in join_all(running.iter().map(Bus::shutdown)).await.into_iter().filter_map(Result::err) {
        world.problem(format!("a shutdown on a sound cluster failed: {error}"));
    }
    if began.elapsed() > SHUTDOWN_TIMEOUT + CLOCK_GRAIN {
        world.problem(format!("a shutdown took {:?}", began.elapsed()));
    }
}

/// Each has ended once, by its deadline, and with its own reply if any.
pub async fn calls_ended(world: &World) -> Report {
    sleep(SECOND).await;
    let (mut journal, mut hasher) = (std::mem::take(&mut *world.journal.lock()), DefaultHasher::new());
    for (number, call) in journal.calls.iter().enumerate() {
        match &call.ends[..] {
            [(result, at)]
                if *at <= call.deadline + CLOCK_GRAIN
                    && result.iter().all(|it| *it == number.to_string()) =>
            {
                (result.as_ref().map_err(|error| error.kind()), *at - world.began).hash(&mut hasher)
            }
            ends => {
                journal.problems.push(format!("call {number}, due by {:?}, ended as {ends:?}", call.deadline))
            }
        }
    }
    journal.runs.iter().for_each(|(text, at)| (text, *at - world.began).hash(&mut hasher));
    Report { problems: journal.problems, digest: hasher.finish() }
}
