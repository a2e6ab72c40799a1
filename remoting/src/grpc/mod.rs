//! The gRPC protocol of a 5.x proxy: its messages and their framing, with no I/O.

mod calls;
mod framing;
pub mod status;
mod telemetry;
mod values;

pub use calls::*;
pub use framing::{Deframer, MAX_MESSAGE_SIZE, frame};
pub use telemetry::*;
pub use values::*;

/// A message that a [`Deframer`] can give.
pub trait Decodable: prost::Message + Default {}

impl<M: prost::Message + Default> Decodable for M {}

/// The metadata that a call carries.
pub mod header {
    pub const AUTHORIZATION: &str = "authorization";
    pub const CLIENT_ID: &str = "x-mq-client-id";
    pub const CLIENT_VERSION: &str = "x-mq-client-version";
    pub const DATE_TIME: &str = "x-mq-date-time";
    pub const LANGUAGE: &str = "x-mq-language";
    pub const NAMESPACE: &str = "x-mq-namespace";
    pub const PROTOCOL: &str = "x-mq-protocol";
    pub const REQUEST_ID: &str = "x-mq-request-id";
    pub const SESSION_TOKEN: &str = "x-mq-session-token";
}
