//! Checks of a group that moves on, but fails or falls behind.

use std::time::Duration;

use liftmq::admin::GroupStatus;

use super::finding::{Findings, shell_word};
use crate::failure::Result;
use crate::operate::status::{failures, retries};
use crate::text::{counted, thousands};
use crate::time::roughly;

/// Fewer failures than this between two looks may be chance.
const LEAST_FAILURES: u64 = 5;

/// `earlier` is a look from that long before, if there was one.
pub fn check(
    group: &str,
    status: &GroupStatus,
    earlier: Option<(&GroupStatus, Duration)>,
    findings: &mut Findings,
) -> Result {
    let word = shell_word(group);
    let rate = status.membership.activity(None).and_then(|activity| activity.failure_rate());
    // Members average over a minute, and so are slow to show that a busy group has begun to fail.
    let sudden = earlier.and_then(|(earlier, waited)| {
        let (passed, failed) = status.passed_and_failed_since(earlier);
        (failed >= LEAST_FAILURES && failed > passed / 2).then(|| {
            format!("{} of {} failed within {waited:?}", thousands(failed), counted(passed, "message"))
        })
    });
    let reported = || failures(status).unwrap_or_else(|| "nothing has been handled for a minute".into());
    let remedy = format!(
        "See the members' logs. `liftmq group update {word} --enabled false` halts it before retries run out, \
         and `liftmq dlq list {word}` shows what has."
    );
    if let Some(evidence) = status.is_failing().then(reported).or(sudden) {
        let text = format!("group {group} is failing: {evidence}, with {} waiting", retries(status));
        findings.fault("failing-group", text, &remedy)?;
    } else if rate.is_some_and(|rate| rate > 0.0) {
        let text = format!("in group {group}, {}, with {} waiting", reported(), retries(status));
        findings.warning("failures", text, "`liftmq group describe` shows on which members.")?;
    }
    if let Some((age, count)) = status.new_dead_letter_age().zip(status.unreplayed_dead_letters()) {
        findings.warning(
            "new-dead-letters",
            format!(
                "group {group} has {}, the newest from {} ago",
                counted(count, "dead letter"),
                roughly(age)
            ),
            &format!("See them with `liftmq dlq list {word}`, and once the cause is mended, replay them."),
        )?;
    }
    let is_behind =
        |(earlier, _): &(&GroupStatus, _)| !status.membership.broadcasts && status.is_falling_behind(earlier);
    if let Some((earlier, waited)) = earlier.filter(is_behind) {
        let (from, to) = (thousands(earlier.lag()), thousands(status.lag()));
        let oldest = status.oldest_age().map(|age| format!(", and its oldest has waited {}", roughly(age)));
        findings.warning(
            "growing-lag",
            format!("the lag of group {group} grew from {from} to {to} in {waited:?}{}", oldest.unwrap_or_default()),
            &format!("Add members or concurrency. `liftmq group lag {word}` shows the queues and the handler's time."),
        )?;
    }
    Ok(())
}
