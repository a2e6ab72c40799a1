//! With the faults over, the load on and some servers dead for good, what needs only the others must work.
//!
//! Faults that kept coming would break a livelock, and so hide it.

use std::time::Duration;

use tokio::time::Instant;

use super::World;
use super::faults::{Casualty, Server};
use super::nemesis::{Aftermath, Nemesis, TRICKLE};
use super::plan::SECOND;

/// Every send that begins this long after the faults succeeds, once one `timeout` has ended those in flight.
const SENDS_RESUME_IN: Duration = Duration::from_secs(3);
/// No queue with a message waiting goes this long without a delivery.
const LONGEST_STALL: Duration = Duration::from_secs(15);
/// How long sends are watched.
const WINDOW: Duration = Duration::from_secs(3);

/// When sends, and when deliveries, are held to their bounds.
fn resume_times(world: &World, left: &Aftermath) -> (Instant, Instant) {
    let (plan, settings, now) = (&world.plan, world.plan.settings(), Instant::now());
    // Only time-outs can show that a connection is half-open, or a server frozen.
    let is_silent = left.has_half_open || matches!(plan.casualty, Casualty::Frozen(_));
    let noticing = if is_silent {
        settings.timeout + 3 * settings.request_timeout.max(2 * SECOND)
    } else {
        Duration::ZERO
    };
    let noticing =
        noticing.max(if left.has_lost_requests { settings.request_timeout } else { Duration::ZERO });
    let routed = left.stale_until.map_or(now, |until| until.max(now)) + noticing;
    let sends = routed + settings.timeout + SENDS_RESUME_IN;

    let mut deliveries = left.held_until.map_or(routed, |until| until.max(routed));
    if left.has_lost_notices {
        deliveries += settings.rebalance_interval;
    }
    if plan.is_leased() {
        // A message whose reply was lost stays hidden, and when orderly so does its queue.
        deliveries += settings.invisible_time;
    }
    (sends, deliveries)
}

pub(super) async fn check(world: &World, nemesis: &mut Nemesis) {
    nemesis.inflict(world.plan.casualty);
    let (sends, deliveries) = resume_times(world, &nemesis.aftermath);
    let full_rate = world.plan.settings().timeout + SENDS_RESUME_IN;
    nemesis.load.offer(TRICKLE, sends - Instant::now() - full_rate).await;
    nemesis.load.offer(world.plan.rate, full_rate + WINDOW).await;

    let all_began = Instant::now();
    loop {
        nemesis.load.offer(TRICKLE, SECOND).await;
        let (mut journal, now) = (world.journal.lock(), Instant::now());
        let (mut stalled, mut is_drained) = (None, true);
        for (queue, backlog) in
            journal.backlogs.iter().filter(|(queue, _)| !world.is_casualty(queue.broker()))
        {
            let mut waiting =
                backlog.waiting.iter().filter(|(number, _)| !journal.destroyed.contains_key(number));
            let Some((number, stored)) = waiting.next() else { continue };
            is_drained &= *stored > all_began;
            if now > deliveries.max(*stored).max(backlog.last_delivery.unwrap_or(*stored)) + LONGEST_STALL {
                stalled =
                    Some(format!("{queue} has delivered nothing for {LONGEST_STALL:?}, and {number} waits"));
            }
        }
        // A consumer that is slower than the load has shown by now that it moves.
        is_drained |= now > deliveries + 2 * LONGEST_STALL;
        if let Some(problem) = stalled {
            return journal.problem(problem);
        }
        if is_drained && now > all_began + world.plan.settings().timeout {
            let is_due = |at| at >= sends;
            let failure = journal
                .failures
                .iter()
                .find(|failure| failure.send.needs_only_live_servers && is_due(failure.send.at));
            if let Some(failure) = failure {
                let (number, at) = (failure.send.number, journal.elapsed(failure.send.at));
                let problem = format!("send {number} of {at:?} failed after the faults: {}", failure.text);
                journal.problem(problem);
            }
            return;
        }
    }
}

impl World {
    /// Whether this broker stays dead while liveness is checked.
    pub(super) fn is_casualty(&self, broker: &str) -> bool {
        let (Casualty::Killed(Server::Broker(index)) | Casualty::Frozen(Server::Broker(index))) =
            self.plan.casualty
        else {
            return false;
        };
        self.cluster.brokers()[index].name() == broker
    }
}
