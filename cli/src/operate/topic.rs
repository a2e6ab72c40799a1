//! `liftmq topic`.

use clap::{Args, Subcommand, ValueEnum};
use liftmq::ErrorKind;
use liftmq::admin::{QueueRange, TopicSettings};

use super::copy::Copy;
use super::{Consent, Operator};
use crate::connection::Connection;
use crate::failure::{Result, failed, usage};
use crate::table::{Style, Table};
use crate::text::{self, counted};
use crate::time;

#[derive(Args)]
pub struct Topic {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    style: Style,
}

#[derive(Subcommand)]
enum Command {
    /// Create a topic on every broker
    Create(Changes),
    /// List the topics
    List {
        /// Include retry, dead-letter and RocketMQ's own topics
        #[arg(short, long)]
        all: bool,
    },
    /// Show a topic's settings, queues and groups
    Describe {
        /// The topic
        topic: String,
    },
    /// Change a topic's settings, and keep those that are not named
    Update {
        #[command(flatten)]
        changes: Changes,
        #[command(flatten)]
        consent: Consent,
    },
    /// Copy messages to another topic, also in another cluster or namespace
    Copy(Box<Copy>),
    /// Delete a topic and its messages
    Delete {
        /// The topic
        topic: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Permission {
    Rw,
    R,
    W,
}

#[derive(Args)]
struct Changes {
    /// The topic
    topic: String,
    /// Queues on each broker, up to 1,024 [in a new topic: 8]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    queues: Option<u32>,
    /// Send to only this many of them, so that the others can drain
    #[arg(long, value_name = "N")]
    write_queues: Option<u32>,
    /// Whether it may be read and written [in a new topic: rw]
    #[arg(long, value_enum)]
    permission: Option<Permission>,
    /// The message type that a 5.x proxy enforces: normal, fifo, delay or transaction
    #[arg(long = "type", value_name = "TYPE")]
    message_type: Option<String>,
    /// Only on this broker; repeatable
    #[arg(short, long, value_name = "NAME")]
    broker: Vec<String>,
}

impl Topic {
    pub async fn run(self, with: &Operator, connection: &Connection) -> Result {
        match self.command {
            Command::Create(changes) => changes.create(with).await,
            Command::List { all } => list(with, all, self.style).await,
            Command::Describe { topic } => describe(with, &topic, self.style).await,
            Command::Update { changes, consent } => changes.update(with, &consent).await,
            Command::Copy(copy) => copy.run(with, connection, self.style).await,
            Command::Delete { topic, consent } => delete(with, &topic, &consent).await,
        }
    }
}

impl Changes {
    fn settings(&self) -> TopicSettings {
        let mut settings = self.queues.into_iter().fold(TopicSettings::new(), TopicSettings::queues);
        settings = self.write_queues.into_iter().fold(settings, TopicSettings::write_queues);
        settings = self.message_type.iter().fold(settings, TopicSettings::message_type);
        if let Some(permission) = self.permission {
            settings = settings.readable(permission != Permission::W).writable(permission != Permission::R);
        }
        self.broker.iter().fold(settings, TopicSettings::on_broker)
    }

    fn covers(&self, broker: &str) -> bool {
        self.broker.is_empty() || self.broker.iter().any(|name| name == broker)
    }

    /// Can be repeated, but never changes what exists.
    async fn create(&self, with: &Operator) -> Result {
        let topic = &self.topic;
        let existing = match with.admin.describe_topic(topic).await {
            Err(error) if error.kind() == ErrorKind::NoRoute => Vec::new(),
            described => described?.complete()?,
        };
        for info in existing.iter().filter(|info| self.covers(&info.broker)) {
            let permission =
                (self.permission).map(|wanted| (wanted != Permission::W, wanted != Permission::R));
            let differs = self.queues.is_some_and(|queues| queues != info.read_queues)
                || self.write_queues.or(self.queues).is_some_and(|queues| queues != info.write_queues)
                || permission.is_some_and(|wanted| wanted != (info.readable, info.writable))
                || self
                    .message_type
                    .as_ref()
                    .is_some_and(|name| info.message_type != Some(name.to_uppercase()));
            if differs {
                return failed(format!(
                    "topic {topic} exists on {} with other settings; change them with `liftmq topic update`",
                    info.broker
                ));
            }
        }
        with.admin.create_topic_with(topic, &self.settings()).await?;
        let is_new = existing.is_empty()
            || self.broker.iter().any(|name| existing.iter().all(|info| info.broker != *name));
        note!("{} topic {topic} on {}", if is_new { "created" } else { "kept" }, with.target);
        Ok(())
    }

    async fn update(&self, with: &Operator, consent: &Consent) -> Result {
        let topic = &self.topic;
        if self.queues.or(self.write_queues).is_none()
            && self.permission.is_none()
            && self.message_type.is_none()
        {
            return usage("name a change: --queues, --write-queues, --permission or --type");
        }
        if let Some(queues) = self.queues {
            let mut lost = with.admin.queue_ranges(topic).await?.complete()?;
            lost.retain(|range| range.queue.id() >= queues && self.covers(range.queue.broker()));
            if !lost.is_empty() {
                consent
                    .ask(with, &format!("This puts {} of topic {topic} out of reach.", contents(&lost)))?;
            }
        }
        with.admin.update_topic(topic, &self.settings()).await?;
        note!("updated topic {topic}");
        Ok(())
    }
}

fn contents(ranges: &[QueueRange]) -> String {
    let messages: u64 = ranges.iter().map(QueueRange::messages).sum();
    format!("{} in {}", counted(messages, "message"), counted(ranges.len(), "queue"))
}

async fn list(with: &Operator, all: bool, style: Style) -> Result {
    let topics = if all { with.admin.topics().await? } else { with.admin.application_topics().await? };
    super::print_names("topic", &topics, style)
}

async fn describe(with: &Operator, topic: &str, style: Style) -> Result {
    let admin = &with.admin;
    let (settings, ranges, groups) =
        tokio::join!(admin.describe_topic(topic), admin.queue_ranges(topic), with.user_groups(Some(topic)));
    let (settings, ranges, groups) = (with.take(settings)?, with.take(ranges)?, groups?);
    let brokers = settings.iter().map(|info| {
        row![
            info.broker,
            info.read_queues,
            info.write_queues,
            info.readable,
            info.writable,
            info.message_type,
            info.cluster
        ]
    });
    let brokers = Table::new("broker read_queues write_queues readable writable type cluster", brokers);
    let queues = ranges.iter().map(|range| {
        let last_stored_at = range.last_stored_at.map(time::show);
        row![range.queue.broker(), range.queue.id(), range.first, range.end, range.messages(), last_stored_at]
    });
    let queues = Table::new("broker queue first end messages last_stored_at", queues);
    if style.json {
        let whole = row![topic, brokers.to_json(), queues.to_json(), groups];
        return Table::new("topic brokers queues groups", [whole]).print(style);
    }
    text::write(format!("{}\n{}\n", brokers.render(), queues.render()).as_bytes())?;
    say!(
        "{}. Groups: {}",
        contents(&ranges),
        if groups.is_empty() { "none".into() } else { groups.join(", ") }
    )
}

async fn delete(with: &Operator, topic: &str, consent: &Consent) -> Result {
    let (ranges, groups) = tokio::join!(with.admin.queue_ranges(topic), with.user_groups(Some(topic)));
    let held = match ranges {
        // An earlier attempt has emptied the brokers, and left the route.
        Err(error)
            if error.kind() == ErrorKind::NoRoute
                && with.admin.topics().await?.iter().any(|name| name == topic) =>
        {
            Vec::new()
        }
        ranges => ranges?.value,
    };
    let readers = groups.ok().filter(|groups| !groups.is_empty());
    let readers = readers.map(|groups| format!(" It is read by {}.", groups.join(", "))).unwrap_or_default();
    consent.ask(with, &format!("This deletes topic {topic}, with {}.{readers}", contents(&held)))?;
    with.admin.delete_topic(topic).await?;
    note!("deleted topic {topic}");
    Ok(())
}
