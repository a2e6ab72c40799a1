//! `liftmq message`.

use std::time::SystemTime;

use clap::{ArgGroup, Args, Subcommand};
use liftmq::admin::{TraceEvent, TraceStep};
use liftmq::{Admin, Queue, Received};

use super::Operator;
use crate::consume::format::Format;
use crate::failure::{Result, failed};
use crate::parse::{self, QueueName};
use crate::table::{Style, Table};
use crate::{text, time};

const SHOWN_BODY_CHARACTERS: usize = 60;
const MOST_FOR_A_KEY: usize = 64;

#[derive(Subcommand)]
pub enum MessageCommand {
    /// Find messages by id, key, offset or time
    Find(Find),
    /// Show who sent and consumed a message, as far as clients with tracing on have recorded it
    Trace {
        /// The message's id
        id: String,
        /// Where the clients write their traces [default: RMQ_SYS_TRACE_TOPIC]
        #[arg(long, value_name = "TOPIC")]
        trace_topic: Option<String>,
        #[command(flatten)]
        style: Style,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("by").required(true))]
pub struct Find {
    /// The topic
    topic: String,
    /// The sender's id for it, or the broker's offset id
    #[arg(short, long, group = "by")]
    id: Option<String>,
    /// One of its keys; each broker gives its newest 64
    #[arg(short, long, group = "by", allow_hyphen_values = true)]
    key: Option<String>,
    /// Its offset in --queue
    #[arg(short, long, group = "by", requires = "queue", value_name = "N")]
    offset: Option<u64>,
    /// The first stored at or after this time
    #[arg(short, long, group = "by", value_parser = time::time, allow_hyphen_values = true)]
    time: Option<SystemTime>,
    /// With --offset or --time: the queue
    #[arg(short, long, value_name = "BROKER/ID", value_parser = parse::queue, conflicts_with_all = ["id", "key"])]
    queue: Option<QueueName>,
    /// With --offset or --time: how many from there on, up to 1,000
    #[arg(short, long, value_name = "N", default_value_t = 1, conflicts_with_all = ["id", "key"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1000))]
    count: u64,
    #[command(flatten)]
    format: Format,
}

impl MessageCommand {
    pub async fn run(self, with: &Operator) -> Result {
        match self {
            Self::Find(find) => find.run(with).await,
            Self::Trace { id, trace_topic, style } => {
                let events = with.take(with.admin.trace(&id, trace_topic.as_deref()).await)?;
                if events.is_empty() {
                    return failed(format!(
                        "no trace of {id}; its clients need tracing on, and write a moment late"
                    ));
                }
                Table::new("at step group client ok took_ms detail", events.iter().map(trace_row))
                    .print(style)
            }
        }
    }
}

fn trace_row(event: &TraceEvent) -> Vec<serde_json::Value> {
    let step = match event.step {
        TraceStep::Sent => "sent",
        TraceStep::TransactionEnded => "transaction",
        TraceStep::Recalled => "recalled",
        TraceStep::Delivered => "delivered",
        TraceStep::Handled => "handled",
        _ => "other",
    };
    let took = event.took.map(|took| took.as_millis() as u64);
    row![time::show(event.at), step, event.group, event.client, event.succeeded, took, event.detail]
}

impl Find {
    async fn run(self, with: &Operator) -> Result {
        let found = match (&self.id, &self.key) {
            (Some(id), _) => with.take(with.admin.find_by_id(&self.topic, id).await)?,
            (_, Some(key)) => with.take(with.admin.find_by_key(&self.topic, key).await)?,
            _ => return print_found(&self.by_position(with).await?, &self.format),
        };
        let from = |broker| found.iter().filter(|message| message.queue().broker() == broker).count();
        if found.iter().any(|message| from(message.queue().broker()) >= MOST_FOR_A_KEY) {
            note!("warning: a broker gives only its newest {MOST_FOR_A_KEY}, so there may be older ones");
        }
        print_found(&found, &self.format)
    }

    async fn by_position(&self, with: &Operator) -> Result<Vec<Received>> {
        let mut ranges = with.take(with.admin.queue_ranges(&self.topic).await)?;
        if let Some(name) = &self.queue {
            let queue = name.find(ranges.iter().map(|range| &range.queue))?;
            ranges.retain(|range| range.queue == queue);
        }
        let mut found = Vec::new();
        for range in ranges {
            let start = match (self.offset, self.time) {
                (Some(offset), _) if (range.first..range.end).contains(&offset) => offset,
                (_, Some(time)) => with.admin.offset_at(&range.queue, time).await?,
                _ => {
                    let (queue, first, end) = (range.queue, range.first, range.end);
                    return failed(format!("{queue} holds only the offsets from {first} to below {end}"));
                }
            };
            let end = range.end.min(start + self.count);
            read_range(&with.admin, &range.queue, start..end, |page| {
                found.extend(page);
                Ok(())
            })
            .await?;
            found.sort_by_key(Received::stored_at);
            found.truncate(self.count as usize);
        }
        Ok(found)
    }
}

/// Hands over a page at a time, and warns of messages that cannot be read.
async fn read_range(
    admin: &Admin,
    queue: &Queue,
    mut offsets: std::ops::Range<u64>,
    mut take: impl FnMut(Vec<Received>) -> Result,
) -> Result {
    while !offsets.is_empty() {
        let most = (offsets.end - offsets.start).try_into().unwrap_or(u32::MAX);
        let page = admin.read(queue, offsets.start, most).await?;
        page.unreadable.iter().for_each(|error| note!("warning: {error}"));
        take(page.messages)?;
        offsets.start = if page.next > offsets.start { page.next } else { offsets.end };
    }
    Ok(())
}

fn print_found(messages: &[Received], format: &Format) -> Result {
    if messages.is_empty() {
        return failed("no such message");
    }
    if !format.is_default() {
        return print_formatted(messages, format);
    }
    let rows = messages.iter().map(|message| {
        let (queue, keys) = (parse::short_name(message.queue()), message.keys().collect::<Vec<_>>());
        let stored_at = time::show(message.stored_at());
        row![stored_at, queue, message.offset(), message.id(), message.tag(), keys, preview(message)]
    });
    text::write(Table::new("stored_at queue offset id tag keys body", rows).render().as_bytes())
}

fn print_formatted(messages: &[Received], format: &Format) -> Result {
    let (printer, mut out) = (format.printer(), Vec::new());
    messages.iter().for_each(|message| printer(&mut out, message, Default::default()));
    text::write(&out)
}

/// The start of the body.
pub fn preview(message: &Received) -> String {
    let body = message.body();
    let shown = text::escape(&body[..body.len().min(SHOWN_BODY_CHARACTERS * 4 + 4)]);
    match shown.char_indices().nth(SHOWN_BODY_CHARACTERS) {
        Some((end, _)) => format!("{}...", &shown[..end]),
        None => shown,
    }
}
