//! What a run measured.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::failure::Result;
use crate::table::{Style, Table};
use crate::text::{self, counted, thousands};

const BAR_WIDTH: u64 = 40;
const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 100.0];

pub struct Report {
    /// Of successful sends, in microseconds.
    latencies: Histogram<u64>,
    pub failed: u64,
    pub first_failure: Option<String>,
}

fn show_micros(micros: u64) -> String {
    match micros {
        ..1000 => format!("{micros} µs"),
        1000..1_000_000 => format!("{} ms", (micros / 100) as f64 / 10.0),
        _ => format!("{} s", (micros / 100_000) as f64 / 10.0),
    }
}

impl Report {
    pub fn new() -> Self {
        Self {
            latencies: Histogram::new(3).expect("three digits are allowed"),
            failed: 0,
            first_failure: None,
        }
    }

    pub fn sent(&self) -> u64 {
        self.latencies.len()
    }

    pub fn record(&mut self, result: Result<Duration, liftmq::SendError>) {
        match result {
            Ok(latency) => self.latencies.record(latency.as_micros() as u64).expect("the histogram grows"),
            Err(error) => {
                self.failed += 1;
                self.first_failure.get_or_insert_with(|| error.to_string());
            }
        }
    }

    pub fn print(&self, elapsed: Duration, size: usize, style: Style) -> Result {
        let (sent, seconds) = (self.sent(), elapsed.as_secs_f64());
        let rate = sent as f64 / seconds;
        let latencies = PERCENTILES.map(|percentile| self.latencies.value_at_percentile(percentile));
        if style.json {
            let row =
                [row![sent, self.failed, size, seconds, rate], latencies.map(Into::into).to_vec()].concat();
            return Table::new("sent failed size seconds per_s p50_us p90_us p99_us p999_us max_us", [row])
                .print(style);
        }
        let (messages, megabytes) = (counted(sent, "message"), rate * size as f64 / 1e6);
        say!(
            "{messages} of {size} bytes in {seconds:.2} s: {} msg/s, {megabytes:.1} MB/s",
            thousands(rate as u64)
        )?;
        if sent == 0 {
            return Ok(());
        }
        let [p50, p90, p99, p999, max] = latencies.map(show_micros);
        say!("latency: p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {max}")?;
        text::write(self.histogram().as_bytes())
    }

    /// Bars for latencies up to 1, 2, 5, 10, 20 and so on.
    fn histogram(&self) -> String {
        let bounds = (0..18).flat_map(|power| [1, 2, 5].map(|step| step * 10u64.pow(power)));
        let (mut buckets, mut counted) = (Vec::new(), 0);
        for bound in bounds.skip_while(|bound| *bound < self.latencies.min()) {
            let within = self.latencies.count_between(0, bound);
            buckets.push((bound, within - std::mem::replace(&mut counted, within)));
            if counted == self.sent() {
                break;
            }
        }
        let most = buckets.iter().map(|(_, count)| *count).max().unwrap_or(1);
        let lines = buckets.iter().map(|(bound, count)| {
            let (bar, share) =
                ("█".repeat((count * BAR_WIDTH).div_ceil(most) as usize), *count as f64 / counted as f64);
            format!(
                "\n  up to {:>6} {:>11} {:>5.1}% {bar}",
                show_micros(*bound),
                thousands(*count),
                share * 100.0
            )
        });
        lines.collect::<String>() + "\n"
    }
}
