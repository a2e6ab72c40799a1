use std::hint::black_box;

use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use liftmq_benches::shape::Shape;
use liftmq_benches::sink;
use liftmq_remoting::protocol::batch::BatchWriter;
use liftmq_remoting::protocol::command::{SendReply, Wire};
use liftmq_remoting::protocol::compression::Codec;
use liftmq_remoting::protocol::{Encoding, Header, Record};

fn headers(criterion: &mut Criterion) {
    let reply = SendReply {
        offset_ids: "7F00000100002A9F0000000000001F40".into(),
        region: "DefaultRegion".into(),
        ..SendReply::default()
    };
    for encoding in [Encoding::Binary, Encoding::Json] {
        let header = Header { encoding, ..reply.to_response().header };
        let mut encoded = Vec::new();
        criterion.bench_function(&format!("header/encode {encoding:?}"), |bencher| {
            bencher.iter(|| {
                encoded.clear();
                black_box(&header).encode(0, &mut encoded);
            });
        });
        encoded.clear();
        header.encode(0, &mut encoded);
        criterion.bench_function(&format!("header/decode {encoding:?}"), |bencher| {
            bencher.iter(|| Header::decode(black_box(&encoded[4..])).unwrap());
        });
    }
}

fn messages(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("32 messages of 128 B");
    group.throughput(Throughput::Elements(32));
    let body = Bytes::from(vec![b'x'; 128]);
    group.bench_function("encode a batch", |bencher| {
        bencher.iter(|| {
            let mut batch = BatchWriter::new(Vec::with_capacity(32 * 200));
            (0..32).for_each(|_| {
                batch.push(0, black_box(&body), [b"UNIQ_KEY\x017F0000010001251A69D7000000000001\x02"])
            });
            batch.finish(Into::into)
        });
    });
    let reply = Bytes::from(sink::record_of(&sink::topic("codec", 8, 128, Shape::Bare)).repeat(32));
    group.bench_function("decode and check records", |bencher| {
        bencher.iter(|| {
            let mut rest = reply.clone();
            while !rest.is_empty() {
                assert!(Record::split_from(&mut rest).unwrap().crc_matches());
            }
        });
    });
}

fn compression(criterion: &mut Criterion) {
    let row = |index: u32| format!(r#"{{"order":{},"state":"paid"}},"#, index.wrapping_mul(2_654_435_761));
    let body: Vec<u8> = (0..).flat_map(|index| row(index).into_bytes()).take(64 * 1024).collect();
    let mut group = criterion.benchmark_group("64 KiB of JSON");
    group.throughput(Throughput::Bytes(body.len() as u64));
    for codec in [Codec::Zlib, Codec::Lz4, Codec::Zstd] {
        let packed = codec.compress(&body).unwrap();
        group.bench_function(format!("compress {codec:?}"), |bencher| {
            bencher.iter(|| codec.compress(&body).unwrap())
        });
        group.bench_function(format!("decompress {codec:?}"), |bencher| {
            bencher.iter(|| codec.decompress(&packed, body.len()).unwrap());
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(std::time::Duration::from_millis(500)).measurement_time(std::time::Duration::from_secs(2));
    targets = headers, messages, compression
}
criterion_main!(benches);
