//! Checks of name servers, brokers and topics.

use std::collections::BTreeSet;

use liftmq::admin::{BrokerConfig, BrokerInfo};
use liftmq::{Admin, ErrorKind};

use super::finding::{Findings, shell_word};
use crate::failure::Result;
use crate::operate::cluster::disk_percent;
use crate::text::{counted, some_of};

/// Where a broker stops taking messages, by default.
const FULL_DISK_PERCENT: u64 = 90;

/// Returns whether any of them lists a broker.
pub async fn check_name_servers(admin: &Admin, findings: &mut Findings) -> Result<bool> {
    let servers = admin.name_servers().await?;
    let known: BTreeSet<_> =
        servers.iter().flat_map(|server| &server.brokers).flat_map(|listed| listed.keys()).collect();
    for server in &servers {
        let address = &server.address;
        match &server.brokers {
            Err(error) => findings.fault(
                "unreachable-name-server",
                error.to_string(),
                "Check -n or NAMESRV_ADDR, and that the name server is running.",
            )?,
            Ok(listed) if listed.is_empty() => findings.fault(
                "no-brokers",
                format!("name server {address} lists no broker"),
                "Start a broker, with this address in its namesrvAddr.",
            )?,
            Ok(listed) if listed.len() < known.len() => findings.warning(
                "stale-name-server",
                format!(
                    "{address} does not list {}",
                    some_of(known.iter().filter(|name| !listed.contains_key(**name)))
                ),
                "Put every name server in each broker's namesrvAddr.",
            )?,
            Ok(listed) => {
                let clusters = some_of(BTreeSet::from_iter(listed.values()));
                findings.ok(
                    "name-server",
                    format!("{address} lists {} in {clusters}", counted(listed.len(), "broker")),
                )?
            }
        }
    }
    Ok(!known.is_empty())
}

/// Returns whether any of them lets us in.
pub async fn check_brokers(admin: &Admin, findings: &mut Findings) -> Result<bool> {
    let brokers = admin.brokers().await?;
    for broker @ BrokerInfo { name, address, status, .. } in &brokers {
        match status.as_ref().map_err(|error| (error.kind(), error)) {
            Ok(_) if disk_percent(broker) >= Some(FULL_DISK_PERCENT) => findings.warning(
                "full-disk",
                format!("{name} has used {FULL_DISK_PERCENT}% of its disk or more"),
                "By default a broker then refuses messages. Free some space, or lower fileReservedTime.",
            )?,
            Ok(_) => findings
                .ok("broker", format!("{name} at {address} runs {}", broker.version().unwrap_or_default()))?,
            Err((ErrorKind::Authentication, error)) => findings.fault(
                "wrong-credentials",
                format!("{name} does not accept the credentials: {error}"),
                "Give --access-key and --secret-file, or ROCKETMQ_ACCESS_KEY and ROCKETMQ_SECRET_KEY.",
            )?,
            Err((ErrorKind::Connection | ErrorKind::Timeout, error)) => findings.fault(
                "unreachable-broker",
                format!("{name} advertises {address}, which cannot be reached from here: {error}"),
                "If it runs in a container or behind NAT, set its brokerIP1 to an address that clients \
                 can reach, or use --map-address.",
            )?,
            Err((_, error)) => findings.warning(
                "broker",
                format!("{name} is there, but does not tell its status: {error}"),
                "Some checks may need a user with more rights.",
            )?,
        }
    }
    // Those that do not answer have been named above, and would only be waited for again.
    if brokers.iter().all(|broker| broker.status.is_ok()) {
        check_closed(admin, findings).await?;
    }
    let names: BTreeSet<_> = brokers.iter().map(|broker| &broker.name).collect();
    for name in
        names.into_iter().filter(|name| !brokers.iter().any(|broker| broker.name == **name && broker.id == 0))
    {
        findings.fault(
            "no-master",
            format!("{name} has only replicas, so it takes no messages"),
            "Start its master.",
        )?;
    }
    let lets_in = |broker: &BrokerInfo| {
        !broker.status.as_ref().is_err_and(|error| {
            matches!(error.kind(), ErrorKind::Authentication | ErrorKind::Connection | ErrorKind::Timeout)
        })
    };
    Ok(brokers.iter().any(lets_in))
}

async fn check_closed(admin: &Admin, findings: &mut Findings) -> Result {
    let configs = admin.broker_configs().await.map(|configs| configs.value).unwrap_or_default();
    for BrokerConfig { broker, .. } in configs.iter().filter(|config| config.id == 0 && config.is_closed()) {
        let remedy =
            format!("Unless it is being retired, run `liftmq broker undrain {}`.", shell_word(broker));
        findings.warning("closed-broker", format!("{broker} is closed to new messages"), &remedy)?;
    }
    Ok(())
}

/// Returns whether it exists.
pub async fn check_topic(admin: &Admin, topic: &str, findings: &mut Findings) -> Result<bool> {
    let brokers = match admin.describe_topic(topic).await {
        Ok(described) => described.value,
        Err(error) if error.kind() == ErrorKind::NoRoute => {
            let is_alike =
                |name: &String| name.rsplit('%').next().is_some_and(|bare| bare.eq_ignore_ascii_case(topic));
            let remedy = match admin
                .topics()
                .await?
                .into_iter()
                .filter(|name| !name.starts_with('%'))
                .find(is_alike)
            {
                Some(name) => format!("There is a topic {name}. Check the case, and the namespace."),
                None => format!("Create it with `liftmq topic create {}`.", shell_word(topic)),
            };
            return findings
                .fault("missing-topic", format!("topic {topic} does not exist"), &remedy)
                .map(|()| false);
        }
        Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error.into()),
        Err(error) => return findings.unanswered(&format!("topic {topic}"), &error).map(|()| false),
    };
    let (faults, remedy) = (findings.faults, "Change that with `liftmq topic update`.");
    if !brokers.iter().any(|info| info.writable && info.write_queues > 0) {
        findings.fault("closed-topic", format!("topic {topic} has no writable queue"), remedy)?;
    }
    for info in brokers
        .iter()
        .filter(|info| info.writable && (!info.readable || info.read_queues < info.write_queues))
    {
        let text = format!("topic {topic} has queues on {} that are written and cannot be read", info.broker);
        findings.fault("closed-topic", text, remedy)?;
    }
    let clusters = BTreeSet::from_iter(brokers.iter().map(|info| &info.cluster));
    if clusters.len() > 1 {
        findings.warning(
            "split-topic",
            format!("topic {topic} is in the clusters {}, so sends go to each", some_of(clusters)),
            "If one is a mistake, copy its messages to the other, and `liftmq topic delete` it with --cluster.",
        )?;
    }
    if findings.faults == faults {
        let queues: u32 = brokers.iter().map(|info| info.read_queues).sum();
        findings.ok(
            "topic",
            format!("{topic} has {} on {}", counted(queues, "queue"), counted(brokers.len(), "broker")),
        )?;
    }
    Ok(true)
}
