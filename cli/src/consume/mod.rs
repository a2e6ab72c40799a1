//! `liftmq consume`.

mod ends;
pub mod format;
mod output;
mod route;
mod source;
mod tail;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use clap::Args;
use ends::Ends;
use format::Format;
use liftmq::admin::QueueRange;
use liftmq::{
    Admin, Client, ErrorKind, Filter, PullConsumer, PushConsumer, PushConsumerBuilder, Queue, SeekTo,
    StartFrom,
};
use output::Output;
use route::Route;
use source::Source;
use tokio::time::Instant;

use crate::connection::{self, Connection};
use crate::failure::{Failure, Result, failed, usage};
use crate::interrupt;
use crate::parse::{self, QueueName};
use crate::text::counted;
use crate::time::{self, Position};

/// Every broker has this group, so reading under it creates nothing.
const TOOLS_GROUP: &str = "TOOLS_CONSUMER";
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args, serde::Serialize)]
pub struct Selection {
    /// Only messages with one of these tags, such as 'eu || us'
    #[arg(long, value_name = "TAGS")]
    filter: Option<String>,
    /// Only messages whose properties meet this SQL92 condition
    #[arg(long, value_name = "CONDITION", conflicts_with = "filter")]
    sql: Option<String>,
}

impl Selection {
    pub fn filter(&self) -> Filter {
        self.sql.as_ref().map_or_else(|| Filter::tags(self.filter.as_deref().unwrap_or("*")), Filter::sql)
    }

    pub fn takes_all(&self) -> bool {
        self.filter.is_none() && self.sql.is_none()
    }
}

#[derive(Args)]
#[command(after_help = "Without --group it joins nothing and commits nothing. With it, it commits only \
    the lines that it has written, also on Ctrl-C.")]
pub struct Consume {
    /// The topic
    topic: String,
    /// Join this group, and go on from its offsets
    #[arg(short, long)]
    group: Option<String>,
    /// Where to start; a group that has offsets ignores it [default: first; over gRPC, last]
    #[arg(long, value_name = "first|last|TIME", value_parser = time::position, allow_hyphen_values = true)]
    from: Option<Position>,
    /// Start at the topic's newest N messages, counted before any filter
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "group"])]
    last: Option<u64>,
    /// Only messages stored before this time, and exit once they are read
    #[arg(long, value_name = "TIME", value_parser = time::time, allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["last", "group"])]
    until: Option<SystemTime>,
    #[command(flatten)]
    selection: Selection,
    /// Read only this queue; repeatable
    #[arg(short, long, value_name = "BROKER/ID", value_parser = parse::queue, conflicts_with = "group")]
    queue: Vec<QueueName>,
    /// Read this lite topic, in a group that is bound to the topic; repeatable
    #[arg(long, value_name = "NAME", requires = "group", conflicts_with_all = ["from", "exit_at_end"])]
    lite_topic: Vec<String>,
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
        let target = connection.target().await?;
        if target.is_grpc() || !self.lite_topic.is_empty() {
            return self.run_on_leases(&target.client).await;
        }
        let (client, admin, interrupted) = (&target.client, target.admin().await?, interrupt::listen()?);
        let opening = async {
            // A member would wait for a missing topic, which here is more likely a slip of the keyboard.
            let route = Route::watch(&admin, &self.topic).await?;
            let needs_ranges = self.last.is_some() || self.exit_at_end;
            let ranges = if needs_ranges { self.ranges(&admin, &route).await? } else { Vec::new() };
            let ends =
                if self.exit_at_end { Some(Ends::of(&admin, &ranges, self.until).await?) } else { None };
            let source = match &self.group {
                Some(group) => self.join(client, group).await?,
                None => self.read_alone(client, &admin, &route, &ranges).await?,
            };
            Ok::<_, Failure>((source, route, ends))
        };
        let Some(opened) = interrupted.run_until_cancelled(opening).await else { return self.cut_short() };
        let (mut source, route, ends) = opened?;
        let printed = interrupted.run_until_cancelled(self.print(&mut source, &admin, route, ends)).await;
        source.close().await.and(printed.unwrap_or_else(|| self.cut_short()))
    }

    /// What has been written may be meant as a backup.
    fn cut_short(&self) -> Result {
        if self.exit_at_end || self.until.is_some() {
            note!("warning: interrupted before the end of {}, so the output is incomplete", self.topic);
        }
        Ok(())
    }

    /// Such a member has no queues or offsets of its own, so there is nothing to watch.
    async fn run_on_leases(&self, client: &Client) -> Result {
        let (Some(group), None, false) = (&self.group, self.from, self.exit_at_end) else {
            return usage(
                "gRPC needs --group, and has no --from or --exit-at-end; for those, give a name server, and so use remoting",
            );
        };
        let interrupted = interrupt::listen()?;
        let opening = async {
            route::require(client, &self.topic).await?;
            let mut builder = self.member(client, group);
            if !self.lite_topic.is_empty() {
                builder = builder.subscribe_lite(&self.topic, &self.lite_topic);
            }
            Ok::<_, Failure>(Source::join(builder).await?)
        };
        let Some(opened) = interrupted.run_until_cancelled(opening).await else { return Ok(()) };
        let (mut source, mut output) = (opened?, Output::new(self));
        let printing = async {
            while output.print_next(&mut source, &[]).await? {}
            Ok(())
        };
        let printed = interrupted.run_until_cancelled(printing).await;
        source.close().await.and(printed.unwrap_or(Ok(())))
    }

    /// What the chosen queues hold now. A topic may have others, which are written to and cannot be read.
    async fn ranges(&self, admin: &Admin, route: &Route) -> Result<Vec<QueueRange>> {
        let (mut ranges, chosen) =
            (admin.queue_ranges(&self.topic).await?.complete()?, self.choose(&route.queues)?);
        ranges.retain(|range| range.messages() > 0);
        for range in ranges.iter().filter(|range| self.queue.is_empty() && !chosen.contains(&range.queue)) {
            let left_out = counted(range.messages(), "message");
            note!("warning: {} is not readable, and its {left_out} are left out", range.queue);
        }
        ranges.retain(|range| chosen.contains(&range.queue));
        Ok(ranges)
    }

    fn choose(&self, queues: &[Queue]) -> Result<BTreeSet<Queue>> {
        if self.queue.is_empty() {
            Ok(queues.iter().cloned().collect())
        } else {
            self.queue.iter().map(|name| name.find(queues)).collect()
        }
    }

    fn start(&self) -> StartFrom {
        match self.from.unwrap_or(Position::First) {
            Position::First => StartFrom::First,
            Position::Last => StartFrom::Last,
            Position::Time(time) => StartFrom::Time(time),
        }
    }

    async fn read_alone(
        &self,
        client: &Client,
        admin: &Admin,
        route: &Route,
        ranges: &[QueueRange],
    ) -> Result<Source> {
        let builder = PullConsumer::builder(TOOLS_GROUP).client(client).on_event(connection::warn);
        let consumer = builder.local_offsets().start_from(self.start()).build()?;
        consumer.start().await?;
        consumer.assign(self.choose(&route.queues)?, self.selection.filter()).await?;
        if let Some(count) = self.last {
            for (queue, offset) in tail::starts(admin, ranges, count).await? {
                consumer.seek(&queue, SeekTo::Offset(offset)).await?;
            }
        }
        Ok(Source::Alone(consumer))
    }

    fn member(&self, client: &Client, group: &str) -> PushConsumerBuilder {
        let builder = PushConsumer::builder(group).client(client).on_event(connection::warn);
        let builder = builder.subscribe(&self.topic, self.selection.filter());
        if self.orderly { builder.orderly() } else { builder }
    }

    async fn join(&self, client: &Client, group: &str) -> Result<Source> {
        let mut builder = self.member(client, group).start_from(self.start());
        if !self.force {
            builder = builder.strict_subscriptions();
        }
        Source::join(builder).await.or_else(|error| match error.kind() {
            ErrorKind::SubscriptionMismatch => failed(format!("{error}. To join all the same, add --force")),
            _ => Err(error.into()),
        })
    }

    /// Positions pass filtered messages too, which the offsets of printed ones would not show.
    async fn positions(&self, source: &Source, admin: &Admin) -> Result<BTreeMap<Queue, u64>> {
        let mut positions = BTreeMap::new();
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
        Ok(positions)
    }

    /// Reads any of `route`'s queues that are not being read. A group's rebalancing does that by itself.
    async fn take_up_queues(&self, source: &Source, route: &mut Route) -> Result<(), liftmq::Error> {
        let Source::Alone(consumer) = source else { return Ok(()) };
        let assigned = BTreeSet::from_iter(consumer.assignment());
        if self.queue.is_empty() && route.queues.iter().any(|queue| !assigned.contains(queue)) {
            consumer.assign(route.queues.clone(), self.selection.filter()).await?;
        }
        // It may be on a broker that was down, and so hold older messages than were asked for.
        let start = match (self.from.unwrap_or(Position::First), self.last) {
            (Position::First, None) => SeekTo::First,
            (Position::Time(time), _) => SeekTo::Time(time),
            _ => SeekTo::Time(route.first_seen_at),
        };
        for queue in route.queues.iter().filter(|_| self.queue.is_empty()) {
            if !route.known.contains(queue) {
                consumer.seek(queue, start).await?;
                route.known.insert(queue.clone());
            }
        }
        Ok(())
    }

    /// Returns whether all is read.
    async fn has_ended(&self, source: &Source, admin: &Admin, ends: &mut Ends) -> Result<bool> {
        let positions = self.positions(source, admin).await?;
        let has_ended = ends.strike_off(&positions)?;
        // What a queue has beyond the time would be fetched only to be dropped.
        if let (Source::Alone(consumer), Some(_)) = (source, self.until)
            && !has_ended
            && ends.unread().count() < positions.len()
        {
            // If a queue is not listed just now, all stay assigned.
            let _ = consumer.assign(ends.unread().cloned(), self.selection.filter()).await;
        }
        Ok(has_ended)
    }

    /// Waits only between batches, so that dropping it leaves no line written and not finished.
    async fn print(
        &self,
        source: &mut Source,
        admin: &Admin,
        mut route: Route,
        mut ends: Option<Ends>,
    ) -> Result {
        let (mut output, mut last_check) = (Output::new(self), None::<Instant>);
        loop {
            // With an end in sight, later queues are no part of what is to be read.
            if let (None, Ok(queues)) = (&ends, route.updates.try_recv()) {
                route.queues = queues;
                if let Err(error) = self.take_up_queues(source, &mut route).await {
                    note!("warning: {error}");
                }
            }
            if ends.is_none() && self.until.is_some_and(|until| until <= SystemTime::now()) {
                ends = Some(Ends::of(admin, &self.ranges(admin, &route).await?, self.until).await?);
            }
            if let Some(ends) =
                ends.as_mut().filter(|_| last_check.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL))
            {
                if self.has_ended(source, admin, ends).await? {
                    break;
                }
                last_check = Some(Instant::now());
            }
            if !output.print_next(source, &route.queues).await? {
                break;
            }
        }
        Ok(())
    }
}
