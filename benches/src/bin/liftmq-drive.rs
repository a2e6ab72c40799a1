//! liftmq's side of one case. Like the peers' drivers it links nothing else, as a program's code counts
//! in its resident memory.

use clap::Parser;
use liftmq_benches::drive::{self, Liftmq, Load};

fn main() -> anyhow::Result<()> {
    let load = Load::parse();
    drive::serve(&load, Liftmq::start(&load)?)
}
