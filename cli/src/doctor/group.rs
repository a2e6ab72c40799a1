//! Checks of a group, which compare two looks at it: one alone may catch it in a rebalance.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use liftmq::admin::{GroupInfo, GroupStatus, QueueLag};
use liftmq::{Admin, Error, Queue};

use super::finding::{Findings, shell_word};
use crate::failure::Result;
use crate::text::{counted, some_of};

/// A group at one moment.
pub struct Look {
    pub group: String,
    /// With only the queues that are examined.
    pub status: GroupStatus,
}

impl Look {
    pub async fn take(admin: &Admin, group: &str, topic: Option<&str>) -> Result<Self, Error> {
        let mut status = admin.group_status(group, None).await?.value;
        let membership = &status.membership;
        let is_read = |name: &str| {
            name.starts_with("%RETRY%")
                || membership.members.is_empty()
                || membership.subscriptions.iter().any(|subscription| subscription.topic == name)
        };
        let is_examined = |name: &str| is_read(name) && topic.is_none_or(|topic| topic == name);
        status.queues.retain(|queue| is_examined(queue.lag.queue.topic()));
        Ok(Self { group: group.into(), status })
    }

    fn lags(&self) -> impl Iterator<Item = &QueueLag> {
        self.status.queues.iter().map(|queue| &queue.lag)
    }

    fn shares_queues(&self) -> bool {
        !self.status.membership.members.is_empty() && !self.status.membership.broadcasts
    }

    fn owner(&self, queue: &Queue) -> Option<&str> {
        self.status.membership.owner(queue).map(|member| member.client_id.as_str())
    }

    /// None, unless every member has said which queues it has.
    fn unowned(&self) -> BTreeSet<&Queue> {
        let all_told = self.status.membership.members.iter().all(|member| member.report.is_ok());
        // Members learn of their retry topic late, which matters only once it has messages.
        let matters = |lag: &&QueueLag| lag.lag() > 0 || !lag.queue.topic().starts_with("%RETRY%");
        let queues = self.lags().filter(matters).map(|lag| &lag.queue);
        let is_known = self.shares_queues() && !self.status.membership.pops && all_told;
        queues.filter(|queue| is_known && self.owner(queue).is_none()).collect()
    }

    pub fn needs_second_look(&self) -> bool {
        let has_failures = self.status.retries > 0 || self.status.is_failing();
        self.shares_queues() && (self.status.lag() > 0 || has_failures || !self.unowned().is_empty())
    }

    pub fn check_settings(&self, settings: &[GroupInfo], findings: &mut Findings) -> Result {
        let group = &self.group;
        let disabled: Vec<_> =
            settings.iter().filter(|info| !info.enabled).map(|info| &info.broker).collect();
        if disabled.is_empty() {
            return Ok(());
        }
        let remedy = format!("Run `liftmq group update {} --enabled true`.", shell_word(group));
        findings.fault(
            "disabled-group",
            format!("group {group} may not consume on {}", some_of(disabled)),
            &remedy,
        )
    }

    pub fn check_members(&self, findings: &mut Findings) -> Result {
        let (group, members) = (&self.group, &self.status.membership.members);
        for same in
            members.chunk_by(|one, next| one.client_id == next.client_id).filter(|same| same.len() > 1)
        {
            let (id, addresses) = (&same[0].client_id, some_of(same.iter().map(|member| &member.address)));
            findings.fault(
                "duplicate-client-id",
                format!("group {group} has the client id {id} on {} connections: {addresses}", same.len()),
                "They read the same queues, and leave others unread. Give each process its own instanceName.",
            )?;
        }
        let mut by_subscriptions = BTreeMap::<_, Vec<_>>::new();
        for member in members {
            match &member.report {
                Ok(report) => {
                    by_subscriptions.entry(&report.subscriptions).or_default().push(&member.client_id)
                }
                Err(error) => findings.warning(
                    "silent-member",
                    format!("{} of group {group} does not say what it reads: {error}", member.client_id),
                    "Its subscriptions and queues are not checked.",
                )?,
            }
        }
        if by_subscriptions.len() > 1 {
            let sides = by_subscriptions
                .iter()
                .map(|(topics, ids)| format!("[{}] by {}", some_of(*topics), some_of(ids)));
            findings.fault(
                "different-subscriptions",
                format!(
                    "members of group {group} subscribe differently: {}",
                    sides.collect::<Vec<_>>().join("; ")
                ),
                "Each skips what another would take. Use the same topics and filters, or separate groups.",
            )?;
        }
        Ok(())
    }

    pub async fn check_progress(
        &self,
        admin: &Admin,
        earlier: &Self,
        waited: Duration,
        findings: &mut Findings,
    ) -> Result {
        let group = &self.group;
        let unowned = &self.unowned() & &earlier.unowned();
        if !unowned.is_empty() {
            findings.fault(
                "unowned-queues",
                format!("no member of group {group} reads {}", some_of(&unowned)),
                "Members must have distinct client ids, the same subscriptions and the same allocation strategy.",
            )?;
        }
        for lag in self.lags().filter(|lag| self.shares_queues() && !unowned.contains(&lag.queue)) {
            let stood = |before: &QueueLag| {
                before.queue == lag.queue && before.committed == lag.committed && before.lag() > 0
            };
            if !earlier.lags().any(stood) {
                continue;
            }
            let Some(message) = self.first_wanted(admin, lag).await else { continue };
            let owner = self.owner(&lag.queue).map(|id| format!(" (read by {id})")).unwrap_or_default();
            let (queue, offset, waiting) = (&lag.queue, lag.committed, counted(lag.lag(), "message"));
            findings.fault(
                "stuck-offset",
                format!("group {group} has stayed at offset {offset} of {queue}{owner} for {waited:?}, with {waiting} waiting"),
                &format!("A handler may hang or keep failing on {message}. If it is only slow, raise --wait."),
            )?;
        }
        Ok(())
    }

    /// Names the next message, unless all those ahead have other tags: a long poll passes them only late.
    async fn first_wanted(&self, admin: &Admin, lag: &QueueLag) -> Option<String> {
        let Ok(page) = admin.read(&lag.queue, lag.committed, u32::MAX).await else {
            return Some("it".into());
        };
        let subscription =
            self.status.membership.subscriptions.iter().find(|found| found.topic == lag.queue.topic());
        let tags = subscription.map_or(&[][..], |subscription| &subscription.tags);
        let mut messages = page.messages.iter();
        match messages.find(|message| tags.is_empty() || tags.iter().any(|tag| Some(&**tag) == message.tag()))
        {
            _ if !page.unreadable.is_empty() => Some(format!("a damaged message ({})", page.unreadable[0])),
            Some(message) => Some(format!("message {}", message.id())),
            None => None,
        }
    }

    /// A group without members is a fault only if it is the one that was asked about.
    pub fn sum_up(&self, is_named: bool, findings: &mut Findings) -> Result {
        let (group, members) = (&self.group, self.status.membership.members.len());
        let waiting = self.status.waiting();
        let text = format!(
            "group {group} has {}, and {} waiting",
            counted(members, "member"),
            counted(waiting, "message")
        );
        let remedy = "Start a consumer, and check its name servers, namespace and group name.";
        match members {
            0 if is_named => findings.fault("no-members", text, remedy),
            0 if waiting > 0 => findings.warning("no-members", text, remedy),
            _ => findings.ok("group", text),
        }
    }
}
