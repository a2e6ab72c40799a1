use liftmq_remoting::protocol::DecodeError;
use liftmq_remoting::protocol::compression::Codec;

use crate::samples::{CODECS, JAVA_COMPRESSED, hex};

fn text() -> Vec<u8> {
    "RocketMQ ".repeat(1000).into()
}

#[test]
fn javas_bodies_decompress() {
    for (codec, bytes) in CODECS.into_iter().zip(JAVA_COMPRESSED) {
        assert_eq!(codec.decompress(&hex(bytes), 1 << 20), Ok(text()), "{codec:?}");
    }
}

#[test]
fn flags_name_the_codec() {
    assert_eq!(CODECS.map(Codec::sys_flag), [0x301, 0x101, 0x201]);
    assert_eq!([0x301, 0x101, 0x201].map(Codec::of), CODECS.map(|codec| Ok(Some(codec))));
    assert_eq!(Codec::of(0x1), Ok(Some(Codec::Zlib)));
    assert_eq!(Codec::of(0x300), Ok(None));
    assert!(Codec::of(0x401).is_err());
}

#[test]
fn lz4_blocks_are_independent() {
    const BLOCK_INDEPENDENCE: u8 = 0x20;
    assert_ne!(Codec::Lz4.compress(&vec![7; 200_000]).unwrap()[4] & BLOCK_INDEPENDENCE, 0);
}

#[test]
fn the_limit_is_inclusive_and_may_be_absent() {
    for (codec, bytes) in CODECS.into_iter().zip(JAVA_COMPRESSED) {
        assert_eq!(codec.decompress(&hex(bytes), text().len()), Ok(text()));
        assert_eq!(codec.decompress(&hex(bytes), usize::MAX), Ok(text()));
        assert!(matches!(codec.decompress(&hex(bytes), text().len() - 1), Err(DecodeError::TooLarge { .. })));
    }
}

#[test]
fn a_bomb_stops_at_the_limit() {
    // A zstd frame of run-length blocks: 4 bytes for each 128 KiB, and 32 GiB in all.
    let zstd = [hex("28b52ffd0058"), hex("02001000").repeat(1 << 18)].concat();
    let zeros = vec![0; 4 << 20];
    let bombs = [Codec::Zlib.compress(&zeros).unwrap(), Codec::Lz4.compress(&zeros).unwrap(), zstd];
    for (codec, bomb) in CODECS.into_iter().zip(bombs) {
        let result = codec.decompress(&bomb, 100_000).map(|body| body.len());
        assert!(matches!(result, Err(DecodeError::TooLarge { limit: 100_000, .. })), "{codec:?}: {result:?}");
    }
}

#[test]
fn a_body_cut_anywhere_is_refused() {
    for (codec, bytes) in CODECS.into_iter().zip(JAVA_COMPRESSED) {
        let bytes = hex(bytes);
        for len in 0..bytes.len() {
            let result = codec.decompress(&bytes[..len], 1 << 20).map(|body| body.len());
            assert!(result.is_err(), "{codec:?} gave {result:?} from {len} of {} bytes", bytes.len());
        }
    }
}

#[test]
fn a_claimed_size_or_window_is_not_allocated() {
    // zstd frames that hold one byte, and claim 1 TiB of content or a window of 2 TiB.
    for lie in ["28b52ffd e0 0000000000010000 090000 78", "28b52ffd 00 f8 090000 78"] {
        let error = Codec::Zstd.decompress(&hex(lie), 100_000).unwrap_err();
        assert!(error.to_string().contains("too much memory"), "{error}");
    }
    // An LZ4 frame whose first block claims 2 GiB.
    assert!(Codec::Lz4.decompress(&hex("04224d18607073 ffffff7f 00"), 100_000).is_err());
}
