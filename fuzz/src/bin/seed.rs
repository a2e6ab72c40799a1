//! `seed FOLDER` writes each target's first inputs into a folder of its name there.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let corpus = PathBuf::from(std::env::args_os().nth(1).expect("usage: seed FOLDER"));
    let wire = liftmq_fuzz::decoders::all().map(|(name, _, samples)| (name, samples));
    for (name, samples) in
        wire.into_iter().chain([("sql92", liftmq_fuzz::SQL92_SAMPLES.map(Vec::from).into())])
    {
        std::fs::create_dir_all(corpus.join(name))?;
        for (index, sample) in samples.iter().enumerate() {
            std::fs::write(corpus.join(name).join(format!("sample-{index}")), sample)?;
        }
    }
    Ok(())
}
