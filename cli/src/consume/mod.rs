//! `liftmq consume`.

pub mod format;
mod source;

use std::time::Duration;

use clap::Args;
use format::Format;
use liftmq::{Client, ErrorKind, Filter, PullConsumer, PushConsumer, StartFrom};
use source::Source;
use tokio::time::Instant;

use crate::connection::{self, Connection};
use crate::failure::{Result, failed};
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
    /// Exit when no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = time::duration)]
    idle_exit: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

impl Consume {
    pub async fn run(self, connection: &Connection) -> Result {
        let client = connection.client()?;
        let interrupted = interrupt::listen()?;
        let opening = async {
            match &self.group {
                Some(group) => self.join(&client, group).await,
                None => self.read_alone(&client).await,
            }
        };
        let Some(opened) = interrupted.run_until_cancelled(opening).await else { return Ok(()) };
        let mut source = opened?;
        let printed = interrupted.run_until_cancelled(self.print(&mut source)).await;
        source.close().await.and(printed.unwrap_or(Ok(())))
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

    async fn read_alone(&self, client: &Client) -> Result<Source> {
        let builder = PullConsumer::builder(TOOLS_GROUP).client(client).on_event(connection::warn);
        let consumer = builder.local_offsets().start_from(self.start()).build()?;
        consumer.start().await?;
        let mut queues = consumer.queues(&self.topic).await?;
        if !self.queue.is_empty() {
            queues = self.queue.iter().map(|name| name.find(&queues)).collect::<Result<_>>()?;
        }
        consumer.assign(queues, self.filter()).await?;
        Ok(Source::Alone(consumer))
    }

    async fn join(&self, client: &Client, group: &str) -> Result<Source> {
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

    /// Waits only between batches, so that dropping it leaves no line written and not finished.
    async fn print(&self, source: &mut Source) -> Result {
        let (printer, mut out) = (self.format.printer(), Vec::new());
        let (mut wanted, mut last_message) = (self.count.unwrap_or(u64::MAX), Instant::now());
        while wanted > 0 {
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
