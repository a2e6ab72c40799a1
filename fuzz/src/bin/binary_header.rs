#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| liftmq_fuzz::decoders::binary_header(bytes));
