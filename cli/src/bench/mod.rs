//! `liftmq bench`.

mod report;

use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use liftmq::{Compression, DefaultProducer, Message};
use report::Report;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::connection::{self, Connection};
use crate::failure::{Result, failed};
use crate::produce::Mode;
use crate::table::Style;
use crate::text::{counted, thousands};
use crate::{interrupt, time};

const ASYNC_IN_FLIGHT: u32 = 4096;
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "The messages are real and stay in the topic, so use one that is made for this. \
    Latency runs from when a send is due until the broker confirms it; for oneway, until it is queued.")]
pub struct Bench {
    /// The topic
    topic: String,
    /// How many messages
    #[arg(short, long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Send for this long instead
    #[arg(short, long, value_parser = time::duration, conflicts_with = "count")]
    duration: Option<Duration>,
    /// Bytes in each body, up to 4 MiB
    #[arg(short, long, value_name = "BYTES", default_value_t = 128)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=4 << 20))]
    size: u32,
    /// How to send
    #[arg(long, value_enum, default_value = "async")]
    mode: Mode,
    /// Sends awaited at once, up to 8,192 [default: 1 for sync, 4,096 for async]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=8192))]
    in_flight: Option<u32>,
    /// Messages a second [default: as many as the cluster takes]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Send each message in a request of its own
    #[arg(long)]
    no_batching: bool,
    #[command(flatten)]
    style: Style,
}

impl Bench {
    pub async fn run(self, connection: &Connection) -> Result {
        let builder = DefaultProducer::builder("liftmq-bench")
            .client(&connection.client().await?)
            .on_event(connection::warn);
        let builder = builder.topic(&self.topic).timeout(Duration::from_secs(10));
        let producer = builder.compression(Compression::None).batching(!self.no_batching).build()?;
        producer.start().await?;

        let (interrupted, began) = (interrupt::listen()?, Instant::now());
        let report = self.load(&producer, began, &interrupted).await;
        let flushed = producer.flush().await;
        let elapsed = began.elapsed();
        producer.shutdown().await?;
        flushed?;
        report.print(elapsed, self.size as usize, self.style)?;
        report.first_failure.map_or(Ok(()), |first| {
            failed(format!("{} failed; the first: {first}", counted(report.failed, "send")))
        })
    }

    async fn load(&self, producer: &DefaultProducer, began: Instant, stop: &CancellationToken) -> Report {
        let body = Bytes::from_iter((b'a'..=b'z').cycle().take(self.size as usize));
        let window =
            self.in_flight.unwrap_or(if self.mode == Mode::Sync { 1 } else { ASYNC_IN_FLIGHT }) as usize;
        let (mut report, mut pending, bar) = (Report::new(), FuturesUnordered::new(), self.progress_bar());
        let (mut started, mut drawn_at) = (0, began);
        loop {
            let now = Instant::now();
            if now - drawn_at >= REDRAW_INTERVAL {
                self.show_progress(&bar, &report, now - began);
                drawn_at = now;
            }
            // Timed from when it is due, so that a stall counts against every send that it holds up.
            let due = self
                .rate
                .map_or(now, |rate| began + Duration::from_secs_f64(started as f64 / f64::from(rate)));
            let has_more = self.duration.map_or(started < self.count, |limit| now.max(due) - began < limit);
            // Nothing gets through, so going on would only take a time-out for each window.
            let is_hopeless = report.failed > 0 && report.sent() == 0;
            let may_start = has_more && !is_hopeless && pending.len() < window && !stop.is_cancelled();
            if let Some(Some(result)) = pending.next().now_or_never() {
                report.record(result);
                tokio::task::coop::consume_budget().await;
            } else if may_start && due <= now {
                started += 1;
                let message = Message::new(&self.topic, body.clone());
                if self.mode == Mode::Oneway {
                    report.record(producer.send_oneway(message).await.map(|()| due.elapsed()));
                    continue;
                }
                match producer.send_async(message).await {
                    Ok(delivery) => pending.push(delivery.map(move |result| result.map(|_| due.elapsed()))),
                    Err(error) => report.record(Err(error)),
                }
            } else {
                tokio::select! {
                    Some(result) = pending.next() => report.record(result),
                    () = tokio::time::sleep_until(due), if may_start => {}
                    else => break,
                }
            }
        }
        bar.finish_and_clear();
        report
    }

    /// It draws only on a terminal.
    fn progress_bar(&self) -> ProgressBar {
        let style =
            ProgressStyle::with_template("{bar:30} {percent:>3}%  {msg}").expect("the template is valid");
        ProgressBar::new(self.duration.map_or(self.count, |limit| limit.as_millis() as u64)).with_style(style)
    }

    fn show_progress(&self, bar: &ProgressBar, report: &Report, elapsed: Duration) {
        let rate = thousands((report.sent() as f64 / elapsed.as_secs_f64()) as u64);
        bar.set_message(format!(
            "{} sent, {} failed, {rate} msg/s",
            thousands(report.sent()),
            thousands(report.failed)
        ));
        bar.set_position(self.duration.map_or(report.sent() + report.failed, |_| elapsed.as_millis() as u64));
    }
}
