#![no_main]

libfuzzer_sys::fuzz_target!(init: liftmq_fuzz::seed(env!("CARGO_BIN_NAME")), |bytes: &[u8]| {
    liftmq_fuzz::grpc::grpc_calls(bytes);
});
