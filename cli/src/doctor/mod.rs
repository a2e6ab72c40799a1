//! `liftmq doctor`.

mod failures;
mod finding;
mod group;
mod servers;

use std::collections::BTreeSet;
use std::time::Duration;

use clap::Args;
use finding::Findings;
use futures_util::{StreamExt, stream};
use group::Look;
use liftmq::{Error, ErrorKind};

use crate::failure::{Result, failed};
use crate::operate::Operator;
use crate::operate::status::PARALLEL_GROUPS;
use crate::table::Style;
use crate::text::counted;
use crate::time;

#[derive(Args)]
#[command(
    after_help = "Checks name servers, brokers, credentials, topics, and groups' members, offsets and failures. \
    It changes nothing, and exits 1 if it finds a fault."
)]
pub struct Doctor {
    /// Examine this topic, and the groups that read it
    #[arg(short, long)]
    topic: Option<String>,
    /// Examine only this group [default: all]
    #[arg(short, long)]
    group: Option<String>,
    /// How long to watch a group that is behind or has failures
    #[arg(short, long, value_name = "DURATION", default_value = "10s", value_parser = time::duration)]
    wait: Duration,
    #[command(flatten)]
    style: Style,
}

impl Doctor {
    pub async fn run(self, with: &Operator) -> Result {
        let mut findings = Findings::new(self.style);
        if servers::check_name_servers(&with.admin, &mut findings).await?
            && servers::check_brokers(&with.admin, &mut findings).await?
        {
            self.check_topics_and_groups(with, &mut findings).await?;
        }
        if findings.faults > 0 {
            // The faults have named any broker that is missing.
            with.take_missing();
            return failed(format!("found {}", counted(findings.faults, "fault")));
        }
        note!("found no fault");
        Ok(())
    }

    async fn check_topics_and_groups(&self, with: &Operator, findings: &mut Findings) -> Result {
        if let Some(topic) = &self.topic
            && !servers::check_topic(&with.admin, topic, findings).await?
            && self.group.is_none()
        {
            return Ok(());
        }
        let groups = match self.groups(with).await {
            Ok(groups) => groups,
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error.into()),
            Err(error) => return findings.unanswered("the groups", &error),
        };
        match (&self.group, &self.topic) {
            _ if !groups.is_empty() => {}
            (Some(group), _) => {
                let remedy = "Check its name and namespace. Some brokers need `liftmq group create` first.";
                findings.fault("missing-group", format!("group {group} does not exist"), remedy)?;
            }
            (_, Some(topic)) => {
                findings.warning("no-groups", format!("no group reads {topic}"), "Start a consumer.")?
            }
            _ => {}
        }

        let first = self.look_at(with, &groups, findings).await?;
        let subscriptions = first.iter().flat_map(|look| &look.status.membership.subscriptions);
        let topics: BTreeSet<_> = subscriptions.map(|subscription| &subscription.topic).collect();
        for topic in topics.into_iter().filter(|_| self.topic.is_none()) {
            servers::check_topic(&with.admin, topic, findings).await?;
        }
        let doubtful: Vec<_> =
            first.iter().filter(|look| look.needs_second_look()).map(|look| look.group.clone()).collect();
        if !doubtful.is_empty() {
            note!("watching {} for {:?}", counted(doubtful.len(), "group"), self.wait);
            tokio::time::sleep(self.wait).await;
        }
        let second = self.look_at(with, &doubtful, findings).await?;
        for earlier in &first {
            let later = second.iter().find(|look| look.group == earlier.group);
            self.check_group(with, earlier, later, findings).await?;
        }
        Ok(())
    }

    async fn groups(&self, with: &Operator) -> Result<Vec<String>, Error> {
        match &self.group {
            Some(group) => Ok(Vec::from_iter(with.has_group(group).await?.then(|| group.clone()))),
            None => with.user_groups(self.topic.as_deref()).await,
        }
    }

    async fn look_at(
        &self,
        with: &Operator,
        groups: &[String],
        findings: &mut Findings,
    ) -> Result<Vec<Look>> {
        let look = async |group| (group, Look::take(&with.admin, group, self.topic.as_deref()).await);
        let (mut taking, mut looks) =
            (stream::iter(groups).map(|group| look(group.as_str())).buffered(PARALLEL_GROUPS), Vec::new());
        while let Some((group, result)) = taking.next().await {
            match result {
                Ok(look) => looks.push(look),
                Err(error) => findings.unanswered(&format!("group {group}"), &error)?,
            }
        }
        Ok(looks)
    }

    async fn check_group(
        &self,
        with: &Operator,
        earlier: &Look,
        later: Option<&Look>,
        findings: &mut Findings,
    ) -> Result {
        let (look, faults) = (later.unwrap_or(earlier), findings.faults);
        let (group, membership) = (&look.group, &look.status.membership);
        if self.group.is_some() || !membership.members.is_empty() {
            match with.admin.describe_group(group).await {
                Ok(settings) => look.check_settings(&settings.value, findings)?,
                Err(error) => findings.unanswered(&format!("the settings of group {group}"), &error)?,
            }
        }
        look.check_members(findings)?;
        if let (Some(topic), Some(_), false) = (&self.topic, &self.group, membership.members.is_empty())
            && membership.subscriptions.iter().all(|subscription| subscription.topic != *topic)
        {
            let text = format!("group {group} does not subscribe to {topic}");
            findings.fault(
                "not-subscribed",
                text,
                "`liftmq group describe` shows what it does subscribe to.",
            )?;
        }
        if let Some(later) = later {
            later.check_progress(&with.admin, earlier, self.wait, findings).await?;
        }
        failures::check(group, &look.status, later.map(|_| (&earlier.status, self.wait)), findings)?;
        if findings.faults == faults { look.sum_up(self.group.is_some(), findings) } else { Ok(()) }
    }
}
