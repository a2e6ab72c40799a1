//! Bits of a message's `sysFlag`.

pub const COMPRESSED: i32 = 0x1;
pub const TRANSACTION_MASK: i32 = 0xC;
pub const TRANSACTION_PREPARED: i32 = 0x4;
pub const TRANSACTION_COMMIT: i32 = 0x8;
pub const TRANSACTION_ROLLBACK: i32 = 0xC;
pub const BORN_HOST_V6: i32 = 0x10;
pub const STORE_HOST_V6: i32 = 0x20;
/// Both bits together mean that the body is a batch, stored as one record.
pub const PACKED_BATCH: i32 = 0x40 | 0x80;
pub const CODEC_MASK: i32 = 0x700;
