//! `liftmq consume`.

pub mod format;
mod source;
mod tail;

use std::collections::HashMap;
use std::time::Duration;

use clap::Args;
use format::Format;
use liftmq::admin::QueueRange;
use liftmq::{Admin, Client, ErrorKind, Filter, PullConsumer, PushConsumer, Queue, SeekTo, StartFrom};
use source::Source;
use tokio::time::Instant;

use crate::connection::{self, Connection};
use crate::failure::{Failure, Result, failed};
use crate::parse::{self, QueueName};
use crate::time::{self, Position};
use crate::{interrupt, text};

/// Every broker has this group, so reading under it creates nothing.
const TOOLS_GROUP: &str = "TOOLS_CONSUMER";
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(after_help = "Without --group it joins nothing and commits nothing. With it, it commits only \
    the lines that it has written, also on Ctrl-C.")]
pub struct Consume {
    /// The topic
    topic: String,
    /// Join this group, and go on from its offsets
    #[arg(short, long)]
    group: Option<String>,
    /// Where to start; a group that has offsets ignores it
    #[arg(long, value_name = "first|last|TIME", default_value = "first", value_parser = time::position)]
    #[arg(allow_hyphen_values = true)]
    from: Position,
    /// Start at the topic's newest N messages, counted before any filter
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "group"])]
    last: Option<u64>,
    /// Only messages with one of these tags, such as 'eu || us'
    #[arg(long, value_name = "TAGS")]
    filter: Option<String>,
    /// Only messages whose properties meet this SQL92 condition
    #[arg(long, value_name = "CONDITION", conflicts_with = "filter")]
    sql: Option<String>,
    /// Read only this queue; repeatable
    #[arg(short, long, value_name = "BROKER/ID", value_parser = parse::queue, conflicts_with = "group")]
    queue: Vec<QueueName>,
    /// In a group, lock each queue as orderly members do
    #[arg(long)]
    orderly: bool,
    /// Join a live group even though its subscription differs, which makes it skip messages
    #[arg(long, requires = "group")]
    force: bool,
    /// Exit after N messages
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Exit once everything that the topic held at the start has been read
    #[arg(short, long)]
    exit_at_end: bool,
    /// Exit when no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    idle_exit: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

impl Consume {
    pub async fn run(self, connection: &Connection) -> Result {
        let client = connection.client()?;
        let admin = Admin::builder().client(&client).on_event(drop).build()?;
        admin.start().await?;
        let interrupted = interrupt::listen()?;
        let opening = async {
            let ranges = self.ranges(&admin).await?;
            let source = match &self.group {
                Some(group) => self.join(&client, &admin, group).await?,
                None => self.read_alone(&client, &admin, &ranges).await?,
            };
            Ok::<_, Failure>((source, ranges))
        };
        let Some(opened) = interrupted.run_until_cancelled(opening).await else { return Ok(()) };
        let (mut source, ranges) = opened?;
        let printed = interrupted.run_until_cancelled(self.print(&mut source, &admin, ranges)).await;
        source.close().await.and(printed.unwrap_or(Ok(())))
    }

    /// What the chosen queues hold now, if a flag needs to know.
    async fn ranges(&self, admin: &Admin) -> Result<Vec<QueueRange>> {
        if self.last.is_none() && !self.exit_at_end {
            return Ok(Vec::new());
        }
        let mut ranges = admin.queue_ranges(&self.topic).await?.complete()?;
        let chosen = self.choose(ranges.iter().map(|range| range.queue.clone()).collect())?;
        ranges.retain(|range| range.messages() > 0 && chosen.contains(&range.queue));
        Ok(ranges)
    }

    fn choose(&self, queues: Vec<Queue>) -> Result<Vec<Queue>> {
        if self.queue.is_empty() {
            Ok(queues)
        } else {
            self.queue.iter().map(|name| name.find(&queues)).collect()
        }
    }

    fn filter(&self) -> Filter {
        self.sql.as_ref().map_or_else(|| Filter::tags(self.filter.as_deref().unwrap_or("*")), Filter::sql)
    }

    fn start(&self) -> StartFrom {
        match self.from {
            Position::First => StartFrom::First,
            Position::Last => StartFrom::Last,
            Position::Time(time) => StartFrom::Time(time),
        }
    }

    async fn read_alone(&self, client: &Client, admin: &Admin, ranges: &[QueueRange]) -> Result<Source> {
        let builder = PullConsumer::builder(TOOLS_GROUP).client(client).on_event(connection::warn);
        let consumer = builder.local_offsets().start_from(self.start()).build()?;
        consumer.start().await?;
        let queues = self.choose(consumer.queues(&self.topic).await?)?;
        // A topic may have queues that are written to and cannot be read.
        let ranges: Vec<_> = ranges.iter().filter(|range| queues.contains(&range.queue)).cloned().collect();
        consumer.assign(queues, self.filter()).await?;
        if let Some(count) = self.last {
            for (queue, offset) in tail::starts(admin, &ranges, count).await? {
                consumer.seek(&queue, SeekTo::Offset(offset)).await?;
            }
        }
        Ok(Source::Alone(consumer))
    }

    async fn join(&self, client: &Client, admin: &Admin, group: &str) -> Result<Source> {
        // A member would wait for a missing topic, which here is more likely a slip of the keyboard.
        admin.route(&self.topic).await?;

        let mut builder = PushConsumer::builder(group).client(client).on_event(connection::warn);
        builder = builder.subscribe(&self.topic, self.filter()).start_from(self.start());
        if self.orderly {
            builder = builder.orderly();
        }
        if !self.force {
            builder = builder.strict_subscriptions();
        }
        Source::join(builder).await.or_else(|error| match error.kind() {
            ErrorKind::SubscriptionMismatch => failed(format!("{error}. To join all the same, add --force")),
            _ => Err(error.into()),
        })
    }

    /// Positions pass filtered messages too, which the offsets of printed ones would not show.
    async fn strike_off_read(&self, source: &Source, admin: &Admin, unread: &mut Vec<QueueRange>) -> Result {
        let mut positions = HashMap::new();
        match source {
            Source::Alone(consumer) => {
                for queue in consumer.assignment() {
                    positions.insert(queue.clone(), consumer.position(&queue).await?);
                }
            }
            Source::Member(consumer, _) => {
                consumer.commit().await?;
                let group = self.group.as_deref().expect("a member has a group");
                let lags = admin.lag(group, Some(&self.topic)).await?.complete()?;
                positions.extend(lags.into_iter().map(|lag| (lag.queue, lag.committed)));
            }
        }
        unread.retain(|range| positions.get(&range.queue).is_some_and(|position| *position < range.end));
        Ok(())
    }

    /// Waits only between batches, so that dropping it leaves no line written and not finished.
    async fn print(&self, source: &mut Source, admin: &Admin, mut unread: Vec<QueueRange>) -> Result {
        let (printer, mut out) = (self.format.printer(), Vec::new());
        let (mut wanted, mut last_message) = (self.count.unwrap_or(u64::MAX), Instant::now());
        let mut last_check = None::<Instant>;
        while wanted > 0 {
            if self.exit_at_end && last_check.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL) {
                self.strike_off_read(source, admin, &mut unread).await?;
                if unread.is_empty() {
                    break;
                }
                last_check = Some(Instant::now());
            }
            match tokio::time::timeout(CHECK_INTERVAL, source.next()).await {
                Ok(Some(batch)) => {
                    let mut written = 0;
                    while let Some(message) = batch.get(written).filter(|_| wanted > 0) {
                        printer(&mut out, message);
                        (written, wanted) = (written + 1, wanted - 1);
                    }
                    text::write(&out)?;
                    out.clear();
                    batch.finish(written);
                    last_message = Instant::now();
                }
                Ok(None) => return failed("the consumer stopped"),
                Err(_) if self.idle_exit.is_some_and(|limit| last_message.elapsed() >= limit) => break,
                Err(_) => {}
            }
        }
        Ok(())
    }
}
