//! Throughput and latency of each way of sending, against a sink in this process.

use std::time::Duration;

use clap::Parser;
use liftmq_benches::drive::{Driver, Liftmq, Load};
use liftmq_benches::shape::Shape;
use liftmq_benches::sink;

const MODES: [(&str, &str); 6] = [
    ("send, one at a time", "--mode sync"),
    ("send, 64 tasks", "--mode sync --threads 64"),
    ("send_async", "--mode async"),
    ("send_async, 1,000 order keys", "--mode ordered"),
    ("send_async, batching off", "--mode unbatched"),
    ("send_oneway", "--mode oneway"),
];

fn main() -> anyhow::Result<()> {
    let (address, topic) = (sink::start()?, sink::topic("send", 8, 128, Shape::Bare));
    let measure = |settings: &str| {
        let line = format!("liftmq send --name-server {address} --topic {topic} {settings}");
        let mut driver = Liftmq::start(&Load::try_parse_from(line.split_whitespace())?)?;
        driver.round(Duration::from_millis(300))?;
        driver.round(Duration::from_secs(2))
    };
    println!("128-byte bodies. Latency is at 5,000 a second, from when a send was due until its call ended.");
    println!("{:30} {:>12} {:>9} {:>9} {:>9}", "", "messages/s", "p50 µs", "p99 µs", "p99.9 µs");
    for (name, settings) in MODES {
        let (flat_out, paced) = (measure(settings)?, measure(&format!("{settings} --rate 5000"))?);
        let [p50, p99, p999] = [paced.p50_us, paced.p99_us, paced.p999_us].map(Option::unwrap_or_default);
        println!(
            "{name:30} {:12.0} {p50:9.0} {p99:9.0} {p999:9.0}",
            flat_out.acknowledged as f64 / flat_out.seconds
        );
    }
    Ok(())
}
