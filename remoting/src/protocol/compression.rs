//! Body compression, in the container formats that the Java client reads and writes.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::{DecodeError, sys_flag};

const ZLIB_LEVEL: u32 = 3;
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Zlib,
    Lz4,
    Zstd,
}

impl Codec {
    /// The `sysFlag` bits of a body compressed with this codec.
    pub fn sys_flag(self) -> i32 {
        sys_flag::COMPRESSED
            | match self {
                Self::Lz4 => 0x100,
                Self::Zstd => 0x200,
                Self::Zlib => 0x300,
            }
    }

    /// The codec of a stored body, or `None` if it is plain.
    #[inline]
    pub fn of(flags: i32) -> Result<Option<Self>, DecodeError> {
        if flags & sys_flag::COMPRESSED == 0 {
            return Ok(None);
        }
        match flags & sys_flag::CODEC_MASK {
            // Clients older than the codec bits leave them at zero.
            0 | 0x300 => Ok(Some(Self::Zlib)),
            0x100 => Ok(Some(Self::Lz4)),
            0x200 => Ok(Some(Self::Zstd)),
            other => Err(DecodeError::invalid("compression codec", format!("{other:#x}"))),
        }
    }

    /// The codec of a compressed body, by its first bytes.
    pub fn guess(compressed: &[u8]) -> Self {
        match compressed {
            [0x04, 0x22, 0x4D, 0x18, ..] => Self::Lz4,
            [0x28, 0xB5, 0x2F, 0xFD, ..] => Self::Zstd,
            _ => Self::Zlib,
        }
    }

    pub fn compress(self, body: &[u8]) -> io::Result<Vec<u8>> {
        let out = Vec::with_capacity(body.len() / 2);
        match self {
            Self::Zlib => {
                let mut encoder = flate2::write::ZlibEncoder::new(out, flate2::Compression::new(ZLIB_LEVEL));
                encoder.write_all(body)?;
                encoder.finish()
            }
            Self::Lz4 => {
                // Java cannot read linked blocks.
                let info = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(info, out);
                encoder.write_all(body)?;
                Ok(encoder.finish()?)
            }
            Self::Zstd => zstd::bulk::compress(body, ZSTD_LEVEL),
        }
    }

    /// Gives up once the output passes `limit` bytes, whatever size the input claims.
    pub fn decompress(self, compressed: &[u8], limit: usize) -> Result<Vec<u8>, DecodeError> {
        let mut body = Vec::new();
        let too_much = (limit as u64).saturating_add(1);
        let mut read_all = |decoder: &mut dyn Read| decoder.take(too_much).read_to_end(&mut body);
        let read = match self {
            // Some gRPC clients write gzip, which a proxy stores under zlib's flag.
            Self::Zlib if compressed.starts_with(&[0x1F, 0x8B]) => {
                read_all(&mut flate2::bufread::GzDecoder::new(compressed))
            }
            Self::Zlib => read_all(&mut flate2::bufread::ZlibDecoder::new(compressed)),
            Self::Lz4 => read_all(&mut FrameDecoder::new(compressed.chain(CutShort))),
            Self::Zstd => zstd::Decoder::with_buffer(compressed).and_then(|mut zstd| read_all(&mut zstd)),
        };
        match read {
            Err(error) => Err(DecodeError::invalid("compressed body", format!("{self:?}: {error}"))),
            Ok(len) if len > limit => {
                Err(DecodeError::TooLarge { what: "the decompressed body's size in bytes", limit })
            }
            Ok(_) => {
                // Budgets count the length, so the allocation must not be larger.
                body.shrink_to_fit();
                Ok(body)
            }
        }
    }
}

/// Follows an LZ4 frame, whose decoder would take the end of its input for the end of the frame.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("the frame is cut short"))
    }
}
