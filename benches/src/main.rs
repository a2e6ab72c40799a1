use clap::Parser;
use liftmq_benches::{compare, drive, sink};

/// Compares liftmq with other RocketMQ clients. Start it through `benches/compare`.
#[derive(Parser)]
enum Command {
    /// Runs the comparison.
    Run(compare::Options),
    /// Is liftmq's side of a case that needs its optional features.
    Liftmq(drive::Load),
    /// Is the bare socket's side of one case.
    Bare(drive::Load),
    /// Prints a sink's address, and serves until the end of stdin. For profiling one driver.
    Sink,
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Run(options) => compare::run(&options),
        Command::Liftmq(load) => drive::serve(&load, drive::Liftmq::start(&load)?),
        Command::Bare(load) if load.work == drive::Work::Pop => {
            drive::serve(&load, drive::BarePop::start(&load)?)
        }
        Command::Bare(load) => drive::serve(&load, drive::Bare::start(&load)?),
        Command::Sink => {
            println!("{}", sink::start()?);
            Ok(std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop)?)
        }
    }
}
