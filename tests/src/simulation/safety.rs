//! Holds a run against the history checker, and against what only an exact clock can show.

use std::collections::BTreeSet;
use std::time::Duration;

use liftmq::{DefaultProducer, ErrorKind};
use tokio::time::{Instant, sleep};

use super::journal::{Journal, OLD};
use super::nemesis::Aftermath;
use super::plan::SECOND;
use super::{TOPICS, World};
use crate::history::{Violation, workload};

/// Timers round up to a millisecond, and a send passes through a few.
const LATENESS: Duration = Duration::from_millis(5);
/// Longer than a transaction's checks, a message's retries and a slow consumer's backlog take.
const LONGEST_DRAIN: Duration = Duration::from_secs(1800);

/// While every send fails, `health` has to say so.
pub(super) async fn watch_health(world: &World, producer: &DefaultProducer) {
    let mut seen = 0;
    loop {
        sleep(SECOND).await;
        let mut journal = world.journal.lock();
        let is_outage =
            |kind| matches!(kind, ErrorKind::Timeout | ErrorKind::Connection | ErrorKind::Refused);
        let failures = journal.failures[seen..].iter().filter(|failure| is_outage(failure.kind)).count();
        seen = journal.failures.len();
        if failures >= 3 && journal.last_stored + 2 * SECOND < Instant::now() && producer.health().is_ok() {
            return journal.problem("every send fails, and the producer's health is clean".into());
        }
    }
}

/// Waits, on a sound cluster and with no load, until all that is stored has been handled.
pub(super) async fn drain_and_check(world: &World, left: &Aftermath) {
    let (deadline, mut pause) = (Instant::now() + LONGEST_DRAIN, SECOND);
    let is_pending = |found: &Violation| {
        matches!(found, Violation::Lost(_) | Violation::Vanished(_) | Violation::NeverEnded(_))
    };
    let found = loop {
        sleep(pause).await;
        pause += pause / 2;
        let found = violations(world, left);
        if !found.iter().any(is_pending) || Instant::now() > deadline {
            break found;
        }
    };
    let mut journal = world.journal.lock();
    if !found.is_empty() {
        journal.problem(format!("{} violations, from {:?}", found.len(), &found[..found.len().min(5)]));
    }
    let timeout = journal.history.send_timeout;
    let took = |sent: &crate::history::Sent| Duration::from_micros(sent.ended - sent.began);
    if let Some(late) = journal.history.sends.iter().find(|sent| took(sent) > timeout + LATENESS).copied() {
        journal.problem(format!("send {} took {:?} of its {timeout:?}", late.number, took(&late)));
    }
    let early = journal.failures.iter().find(|failure| {
        let is_routing = matches!(failure.kind, ErrorKind::NoRoute | ErrorKind::NoNameServer);
        // A proxy may lose the route first. Its refusal is an attempt, and no other may be allowed.
        let was_last_attempt = failure.was_refused
            && world.plan.proxies > 0
            && world.plan.settings.as_ref().is_some_and(|settings| settings.max_retries == 0);
        is_routing && !was_last_attempt && !left.may_lack_route && failure.ended < failure.send.at + timeout
    });
    if let Some(problem) =
        early.map(|early| format!("send {} gave up early: {}", early.send.number, early.text))
    {
        journal.problem(problem);
    }
}

fn violations(world: &World, left: &Aftermath) -> Vec<Violation> {
    let numbers = |messages: Vec<liftmq_nameserver_mock::StoredMessage>| {
        let bodies = messages.into_iter().map(|message| message.body());
        bodies.filter(|body| body != OLD).map(|body| workload::number_of(&body))
    };
    let dead_letters =
        BTreeSet::from_iter(TOPICS.iter().flat_map(|group| numbers(world.cluster.dead_letters(group))));
    let mut journal = world.journal.lock();
    journal.history.issued = Some(journal.issued);
    journal.history.on_brokers =
        Some(TOPICS.iter().flat_map(|topic| numbers(world.cluster.messages(topic))).collect());
    let mut found = journal.history.violations();
    let handled = BTreeSet::from_iter(
        journal.history.deliveries.iter().filter(|got| got.is_handled).map(|got| got.number),
    );
    found.retain(|violation| match *violation {
        Violation::Vanished(number) if handled.contains(&number) => !journal.destroyed.contains_key(&number),
        Violation::Lost(number) | Violation::Vanished(number) => {
            !dead_letters.contains(&number) && !is_excused(&journal, number, !left.has_reused_offsets)
        }
        // A deletion changes the queue list, and with it ends the promise of order.
        Violation::Reordered { .. } => !left.has_recreated,
        // Liveness is checked apart.
        Violation::Stalled(_) => false,
        _ => true,
    });
    found
}

/// The cluster has lost the message and, if a consumer could see that, the consumer has said so.
fn is_excused(journal: &Journal, number: u64, checks_report: bool) -> bool {
    journal.destroyed.get(&number).is_some_and(|place| {
        place.as_ref().filter(|_| checks_report).is_none_or(|(queue, offset)| {
            journal.gaps.iter().any(|gap| gap.0 == *queue && gap.1.contains(offset))
        })
    })
}
