//! Seeded property tests: values survive a round trip, and no input makes a decoder panic.

use std::net::{IpAddr, SocketAddr};

use liftmq_remoting::protocol::batch::{self, BatchItem, BatchWriter};
use liftmq_remoting::protocol::command::OffsetTable;
use liftmq_remoting::protocol::id::OffsetId;
use liftmq_remoting::protocol::pop::{Checkpoint, Source};
use liftmq_remoting::protocol::{Encoding, Frame, Header, MessageQueue, RecordParts, fastjson, properties};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use crate::samples::CODECS;
use crate::{decoders, frames};

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..12).prop_map(String::from_iter)
}

fn bytes(max_len: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..max_len)
}

fn host() -> impl Strategy<Value = SocketAddr> {
    any::<(IpAddr, u16)>().prop_map(SocketAddr::from)
}

fn frame() -> impl Strategy<Value = Frame> {
    let numbers = (any::<bool>(), any::<i16>(), 0..14_u8, any::<i16>(), any::<i32>(), any::<i32>());
    (numbers, text(), btree_map(text(), text(), 0..6), bytes(64)).prop_map(
        |(numbers, remark, fields, body)| {
            let (json, code, language, version, opaque, flag) = numbers;
            let encoding = if json { Encoding::Json } else { Encoding::Binary };
            let fields = fields.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
            let (code, version) = (code.into(), version.into());
            Frame {
                header: Header { encoding, code, language, version, opaque, flag, remark, fields },
                body: body.into(),
            }
        },
    )
}

/// Noise, or one of `samples` with a few bytes overwritten, inserted, removed or cut off.
fn hostile(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let telling = prop_oneof![any::<u8>(), select(b"\0\x01\x02\x7f\x80\xff\"\\{}[]:,-0 %;".to_vec())];
    let edits = vec((any::<Index>(), 0..8, telling), 1..4);
    let mutated = (select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (at, kind, byte) in edits {
            let at = at.index(bytes.len() + 1);
            match kind {
                0 => bytes.insert(at, byte),
                _ if at == bytes.len() => {}
                1 => bytes.truncate(at),
                2 => drop(bytes.remove(at)),
                _ => bytes[at] = byte,
            }
        }
        bytes
    });
    prop_oneof![1 => bytes(200), 7 => mutated]
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(9876), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn frames_round_trip_within_their_size_bound(frame in frame()) {
        let bytes = frames::encode(&frame);
        prop_assert_eq!(Frame::length(*bytes.first_chunk().unwrap()), Ok(bytes.len() - 4));
        prop_assert!(bytes.len() <= frame.header.size_bound() + frame.body.len());
        prop_assert_eq!(frames::decode(&bytes), Ok(frame));
    }

    #[test]
    fn records_round_trip(
        topic in "[a-z%]{1,255}", body in bytes(64), properties in text(),
        born_host in host(), store_host in host(), ints in any::<[i32; 4]>(), longs in any::<[i64; 5]>(),
    ) {
        let [queue_id, flag, sys_flag, reconsume_times] = ints;
        let [queue_offset, commit_log_offset, born_timestamp, store_timestamp, prepared_offset] = longs;
        let widths = i32::from(born_host.is_ipv6()) << 4 | i32::from(store_host.is_ipv6()) << 5;
        let parts = RecordParts {
            topic: &topic, body: &body, properties: properties.as_bytes(), sys_flag: sys_flag & !0x30 | widths,
            queue_id, flag, queue_offset, commit_log_offset, born_timestamp, born_host, store_timestamp,
            store_host, reconsume_times, prepared_offset,
        };
        let record = parts.to_record().unwrap();
        prop_assert_eq!(record.parts(), parts);
        prop_assert!(record.crc_matches());
    }

    #[test]
    fn batches_round_trip(items in vec((any::<i32>(), select(&[0, 9, 4095, 4096, 9000][..]), text()), 0..6)) {
        let items: Vec<_> = items.into_iter().map(|(flag, len, properties)| {
            BatchItem { flag, body: vec![flag as u8; len].into(), properties: properties.into() }
        }).collect();
        let mut writer = BatchWriter::new(Vec::new());
        items.iter().for_each(|item| writer.push(item.flag, &item.body, [&item.properties]));
        prop_assert_eq!(batch::decode(&writer.finish(Into::into).concat().into()), Ok(items));
    }

    #[test]
    fn properties_round_trip(map in btree_map("[^\x01\x02]{1,4}", "[^\x01\x02]{1,8}", 0..8)) {
        let mut encoded = String::new();
        map.iter().for_each(|(name, value)| properties::push(&mut encoded, name, value));
        let expected: Vec<_> = map.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        prop_assert_eq!(&properties::iter(encoded.as_bytes()).collect::<Vec<_>>(), &expected);
        for (name, value) in expected {
            prop_assert_eq!(properties::get(encoded.as_bytes(), name), Some(value));
        }
    }

    #[test]
    fn queue_maps_round_trip(entries in btree_map((text(), text(), any::<i32>()), any::<i64>(), 0..5)) {
        let offset_table = entries.into_iter().map(|((topic, broker_name, queue_id), offset)| {
            (MessageQueue { topic, broker_name, queue_id }, offset)
        }).collect();
        let table = OffsetTable { offset_table };
        let mut read: OffsetTable = fastjson::from_slice(&fastjson::to_vec(&table)).unwrap();
        read.offset_table.0.sort();
        prop_assert_eq!(read, table);
    }

    #[test]
    fn bodies_survive_each_codec(codec in select(&CODECS[..]), piece in bytes(300), repeats in 0..300_usize) {
        let body = piece.repeat(repeats);
        prop_assert_eq!(codec.decompress(&codec.compress(&body).unwrap(), body.len()), Ok(body));
    }

    #[test]
    fn ids_and_checkpoints_round_trip(store_host in host(), offset in 0..i64::MAX, queue_id in any::<i32>()) {
        let id = OffsetId { store_host, commit_log_offset: offset };
        prop_assert_eq!(id.to_string().parse(), Ok(id));
        let checkpoint = Checkpoint {
            start: offset / 2, pop_time: 1, invisible_time: 2, revive_queue: 3, source: Source::RetryV2,
            broker_name: "broker-a".into(), queue_id, offset,
        };
        prop_assert_eq!(checkpoint.to_string().parse(), Ok(checkpoint));
    }
}

#[test]
fn every_decoder_stands_damaged_samples() {
    for (name, decode, samples) in decoders::all() {
        samples.iter().for_each(|sample| decode(sample));
        let result = TestRunner::new(seeded(1024)).run(&hostile(samples), |bytes| {
            decode(&bytes);
            Ok(())
        });
        result.unwrap_or_else(|failure| panic!("{name}: {failure}"));
    }
}
