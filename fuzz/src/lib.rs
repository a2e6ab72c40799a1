//! The bodies of the fuzz targets. Most are the property tests' own, so the workspace lints and runs them.

#[path = "../../remoting/tests/protocol/decoders.rs"]
pub mod decoders;
#[path = "../../tests/tests/suite/grpc_input/targets.rs"]
pub mod grpc;
#[path = "../../remoting/tests/protocol/samples.rs"]
mod samples;
/// Private to the mock, and so compiled again here.
#[path = "../../nameserver-mock/src/sql/mod.rs"]
mod sql;

use std::path::Path;

const SQL92_SAMPLES: [&str; 3] = [
    "NOT (n BETWEEN -1 AND 5.5E1) OR region IN ('eu', 'it''s') AND missing IS NOT NULL",
    "region NOT CONTAINS 'e' OR region STARTSWITH 'u' OR region ENDSWITH 's' -- comment",
    "/* comment */ +n >= 5L AND n <> .5 AND flag = TRUE AND n < 9",
];

/// Puts valid inputs into the target's corpus, before libFuzzer reads it.
pub fn seed(target: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).expect("the corpus can be written");
    let samples = match decoders::all().into_iter().find(|(name, ..)| *name == target) {
        Some((.., samples)) => samples,
        None if target == "grpc_frames" => grpc::frame_samples(),
        None if target == "grpc_calls" => grpc::call_samples().iter().map(|steps| steps.concat()).collect(),
        None => SQL92_SAMPLES.map(Vec::from).into(),
    };
    for (index, sample) in samples.iter().enumerate() {
        std::fs::write(corpus.join(format!("sample-{index}")), sample).expect("the corpus can be written");
    }
}

/// A filter is refused with a reason, or can be evaluated.
pub fn sql92(bytes: &[u8]) {
    match sql::parse(&String::from_utf8_lossy(bytes)) {
        Ok(filter) => _ = filter.matches(b"n\x015\x02region\x01eu\x02flag\x01true\x02"),
        Err(reason) => assert!(!reason.is_empty()),
    }
}
