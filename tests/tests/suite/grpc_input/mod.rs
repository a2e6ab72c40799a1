//! The gRPC fuzz targets, on their samples and on seeded damage to them.

mod targets;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

fn damaged(sample: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..bytes.len());
        bytes[at] = [0, 0x7f, 0xff, bytes[at] ^ 1, random.random()][random.random_range(0..5)];
    }
    bytes
}

#[test]
fn frames_stand_damage() {
    let mut random = StdRng::seed_from_u64(1);
    for sample in targets::frame_samples() {
        (0..1000).for_each(|_| targets::grpc_frames(&damaged(&sample, &mut random)));
    }
}

#[test]
fn the_mocks_proxy_stands_damaged_calls() {
    // A panic in one of the mock's tasks would otherwise end only that task.
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let (usual, this) = (std::panic::take_hook(), std::thread::current().id());
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add((std::thread::current().id() == this).into(), SeqCst);
        usual(panic);
    }));
    let mut random = StdRng::seed_from_u64(1);
    for steps in targets::call_samples() {
        assert_eq!(targets::grpc_calls(&steps.concat()), steps.len());
        for _ in 0..100 {
            targets::grpc_calls(&damaged(&steps.concat(), &mut random));
        }
    }
    assert_eq!(PANICS.load(SeqCst), 0);
}
