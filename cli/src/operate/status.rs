//! `liftmq group lag`, and the figures of a group's health that other commands show too.

use std::cmp::Reverse;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use liftmq::admin::{Activity, GroupStatus, QueueStatus};
use serde_json::Value;

use super::Operator;
use crate::failure::Result;
use crate::table::{Style, Table};
use crate::text::{counted, thousands};
use crate::time;

pub const PARALLEL_GROUPS: usize = 16;
/// The columns of [`activity_cells`].
pub const ACTIVITY: &str = "failed_per_s fail_percent handler_ms";
/// The columns of [`health_cells`].
pub const HEALTH: &str = "failed_per_s fail_percent handler_ms retries dead_letters";

fn to_tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}

pub fn seconds(age: Option<Duration>) -> Option<u64> {
    age.map(|age| age.as_secs())
}

pub fn activity_cells(activity: Option<Activity>) -> Vec<Value> {
    row![
        activity.map(|activity| to_tenths(activity.failed_per_second)),
        activity.and_then(|activity| Some(to_tenths(activity.failure_rate()? * 100.0))),
        activity.and_then(|activity| Some(to_tenths(activity.handler_time?.as_secs_f64() * 1000.0)))
    ]
}

pub fn health_cells(status: &GroupStatus) -> Vec<Value> {
    [activity_cells(status.membership.activity(None)), row![status.retries, status.unreplayed_dead_letters()]]
        .concat()
}

/// The greater, the worse.
pub fn badness(status: &GroupStatus) -> impl Ord + use<> {
    let waiting = if status.membership.broadcasts { 0 } else { status.waiting() };
    (status.is_failing(), waiting, status.unreplayed_dead_letters())
}

/// Such as `600 retries`.
pub fn retries(status: &GroupStatus) -> String {
    let least = if status.counts_all_retries { "" } else { "at least " };
    format!("{least}{} {}", thousands(status.retries), if status.retries == 1 { "retry" } else { "retries" })
}

/// Such as `100% of deliveries fail (20.0 a second)`, if there have been any.
pub fn failures(status: &GroupStatus) -> Option<String> {
    let activity = status.membership.activity(None)?;
    let percent = to_tenths(activity.failure_rate()? * 100.0);
    Some(format!("{percent}% of deliveries fail ({:.1} a second)", activity.failed_per_second))
}

pub fn summary(status: &GroupStatus) -> String {
    let mut parts = vec![format!("Total lag: {}", thousands(status.lag()))];
    parts.extend(status.oldest_age().map(|age| format!("the oldest has waited {}", time::roughly(age))));
    parts.extend(failures(status));
    let handler_time = status.membership.activity(None).and_then(|activity| activity.handler_time);
    parts.extend(handler_time.map(|time| format!("a handler takes {:.1} ms", time.as_secs_f64() * 1000.0)));
    parts.push(format!("{} waiting", retries(status)));
    parts.extend(status.unreplayed_dead_letters().map(|count| counted(count, "dead letter")));
    parts.join("; ")
}

/// In JSON, each row also has the whole group's figures, so that every line has the same fields.
pub fn queue_table(status: &GroupStatus, with_health: bool) -> Table {
    let rows = status.queues.iter().map(|QueueStatus { lag, oldest_age, .. }| {
        let (queue, stored_at) = (&lag.queue, lag.last_consumed_stored_at.map(time::show));
        let owner = status.membership.owner(queue).map(|member| &member.client_id);
        let mut row =
            row![queue.topic(), queue.broker(), queue.id(), lag.committed, lag.end, lag.lag(), stored_at];
        row.extend(row![seconds(*oldest_age), owner]);
        row.extend(if with_health { health_cells(status) } else { Vec::new() });
        row
    });
    let table = Table::new("topic broker queue committed end lag read_up_to oldest_age_s owner", rows);
    if with_health { table.and(HEALTH) } else { table }
}

pub async fn lag(with: &Operator, group: &str, topic: Option<&str>, style: Style) -> Result {
    let (exists, status) = tokio::join!(with.require_group(group), with.admin.group_status(group, topic));
    let ((), status) = (exists?, with.take(status)?);
    queue_table(&status, style.json).print(style)?;
    if !style.json {
        note!("{}", summary(&status));
    }
    Ok(())
}

pub async fn lag_of_all(with: &Operator, topic: Option<&str>, style: Style) -> Result {
    let examine = async |group: String| {
        Ok::<_, liftmq::Error>((with.take(with.admin.group_status(&group, topic).await)?, group))
    };
    let groups = stream::iter(with.user_groups(topic).await?).map(examine);
    let mut groups: Vec<_> = groups.buffered(PARALLEL_GROUPS).try_collect().await?;
    groups.sort_by_cached_key(|(status, _)| Reverse(badness(status)));
    let rows = groups.iter().map(|(status, group)| {
        // Broadcast members keep their offsets to themselves.
        let (lag, age) = (!status.membership.broadcasts).then(|| (status.lag(), status.oldest_age())).unzip();
        let members = status.membership.members.len();
        [row![group, members, lag, seconds(age.flatten())], health_cells(status)].concat()
    });
    Table::new("group members lag oldest_age_s", rows).and(HEALTH).print(style)?;
    if groups.iter().any(|(status, _)| !status.counts_all_retries) {
        note!(
            "warning: not all of the brokers' delayed messages could be read, so there may be more retries"
        );
    }
    Ok(())
}
