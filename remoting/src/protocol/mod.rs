//! Wire formats. Every decoder checks a length against its input, or a stated limit, before it allocates.

pub mod batch;
pub mod code;
pub mod command;
pub mod compression;
mod error;
pub mod fastjson;
mod fields;
mod frame;
mod header_json;
mod header_scan;
pub mod id;
pub mod java;
pub mod names;
pub mod pop;
pub mod properties;
mod queue;
mod reader;
mod record;
pub mod signing;
pub mod sys_flag;

pub use error::DecodeError;
pub use fields::{FieldValue, Fields};
pub use frame::{Encoding, Frame, Header, MAX_FRAME_SIZE, version};
pub use queue::{MessageQueue, QueueMap};
pub use record::{Record, RecordParts};
