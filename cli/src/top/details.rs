//! What members and delayed messages tell of each group. That costs brokers and members more than offsets do, and
//! a silent member is slow to ask, so it is refreshed apart from the samples and less often.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use liftmq::Admin;
use liftmq::admin::{GroupStatus, QueueLag};
use tokio::sync::watch;

use crate::operate::status::PARALLEL_GROUPS;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(3);

/// By group. One that could not be examined is left out; the samples tell why.
pub type Details = BTreeMap<String, GroupStatus>;

async fn examine(admin: &Admin, groups: Vec<String>, topic: Option<&str>) -> Details {
    let one =
        |group: String| async move { Some((admin.group_status(&group, topic).await.ok()?.value, group)) };
    let all: Vec<_> = stream::iter(groups).map(one).buffer_unordered(PARALLEL_GROUPS).collect().await;
    all.into_iter().flatten().map(|(status, group)| (group, status)).collect()
}

/// Returns with the first, and keeps them fresh for whichever `groups` are current.
pub async fn watch(
    admin: Admin,
    groups: watch::Receiver<Vec<String>>,
    topic: Option<String>,
    interval: Duration,
) -> watch::Receiver<Details> {
    let (sender, mut details) = watch::channel(Details::new());
    tokio::spawn(async move {
        loop {
            let current = groups.borrow().clone();
            if sender.send(examine(&admin, current, topic.as_deref()).await).is_err() {
                return;
            }
            tokio::time::sleep(interval.max(SHORTEST_INTERVAL)).await;
        }
    });
    let _ = details.changed().await;
    details
}

/// The age of a queue's oldest waiting message, unless it has been emptied since, and its owner.
pub fn of_queue<'a>(status: Option<&'a GroupStatus>, lag: &QueueLag) -> (Option<Duration>, Option<&'a str>) {
    let Some(status) = status else { return (None, None) };
    let at = status.queues.binary_search_by_key(&&lag.queue, |queue| &queue.lag.queue).ok();
    let age = at.filter(|_| lag.lag() > 0).and_then(|at| status.queues[at].oldest_age);
    (age, status.membership.owner(&lag.queue).map(|member| member.client_id.as_str()))
}
