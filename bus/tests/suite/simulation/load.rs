//! The calls and jobs that the nodes make and handle, and the record of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq_bus::{Address, Bus, Context, Error, Service};
use liftmq_tests::history::schedule::pick;
use liftmq_tests::simulation::network::Host;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep};

use super::plan::SECOND;
use super::world::World;
use crate::jobs::Step;
use crate::rig::{Ask, ask};

pub const SERVICE: &str = "vm";
const KEYS: u32 = 3;

#[derive(Default)]
pub struct Journal {
    pub problems: Vec<String>,
    pub calls: Vec<Call>,
    /// The jobs that were stored, by their text, each with the time at which it is due.
    pub stored: BTreeMap<String, Instant>,
    /// Every run of a job, in order.
    pub runs: Vec<(String, Instant)>,
}

pub struct Call {
    pub deadline: Instant,
    pub ends: Vec<(Result<String, Error>, Instant)>,
}

pub fn text_of(step: &Step) -> String {
    format!("vm-{} {:06}", step.vm, step.number)
}

pub async fn take_up_work(world: &Arc<World>, bus: &Bus, host: Host) -> Result<(), Error> {
    let world = Arc::downgrade(world);
    let work = move |text: String, context: Context| {
        let world = world.upgrade().unwrap();
        async move {
            sleep(Duration::from_millis(20)).await;
            // A killed node's tasks go on here, but it does nothing more.
            if world.network.is_killed(host) || (text.ends_with('7') && context.attempt() == 1) {
                return Err("not this time".into());
            }
            world.journal.lock().runs.push((text, Instant::now()));
            Ok(())
        }
    };
    let ordered = work.clone();
    bus.consume(move |Ask(text), context| work(text, context)).await?.detach();
    bus.consume(move |step: Step, context| ordered(text_of(&step), context)).await?.detach();
    let echo = Service::new(SERVICE).on(|Ask(text), _| async {
        sleep(if text.ends_with('3') { 3 * SECOND } else { SECOND / 100 }).await;
        Ok(text)
    });
    bus.register(echo).await
}

/// Never returns.
pub async fn offer(world: &Arc<World>, seed: u64) {
    let ordered = futures_util::future::join_all((0..KEYS).map(|vm| keep_stepping(world, vm)));
    let unordered = async {
        let dice = &mut StdRng::seed_from_u64(seed);
        for number in 0_u32.. {
            sleep(SECOND.mul_f64(dice.random_range(0.0..0.6))).await;
            let (bus, delay) = (pick(dice, &world.running()), pick(dice, &[0, 0, 0, 2, 20]) * SECOND);
            call(world, &bus, dice);
            let (world, job, due) = (world.clone(), ask(format!("job {number}")), Instant::now() + delay);
            tokio::spawn(async move {
                if bus.produce_after(&job, delay).await.is_ok() {
                    world.journal.lock().stored.insert(job.0, due);
                }
            });
        }
    };
    tokio::join!(biased; ordered, unordered);
}

fn call(world: &Arc<World>, bus: &Bus, dice: &mut StdRng) {
    let (timeout, node) = (pick(dice, &[2, 30, 30]) * SECOND, dice.random_range(0..world.plan.nodes));
    let mut journal = world.journal.lock();
    let (number, world) = (journal.calls.len(), world.clone());
    journal.calls.push(Call { deadline: Instant::now() + timeout, ends: Vec::new() });
    let to = [
        Address::any(SERVICE),
        Address::owner(SERVICE, number.to_string()),
        Address::node(SERVICE, format!("node-{node}")),
    ];
    bus.call_then(pick(dice, &to).timeout(timeout), &ask(number), move |result| {
        world.journal.lock().calls[number].ends.push((result, Instant::now()));
    });
}

/// One key's jobs, each sent once the last has been stored or has failed.
async fn keep_stepping(world: &World, vm: u32) {
    for number in 0.. {
        let (running, step) = (world.running(), Step { vm, number });
        let due = Instant::now();
        if running[number as usize % running.len()].produce(&step).await.is_ok() {
            world.journal.lock().stored.insert(text_of(&step), due);
        }
        sleep(SECOND).await;
    }
}
