//! Receiving. Push and pull consumers are two fronts on one [`engine`]; POP has its own, as it owns
//! no queues. All three join a [`group`] the same way.

#[macro_use]
mod setters;
#[macro_use]
mod service;

pub mod allocator;
mod engine;
mod filter;
mod group;
mod hand_back;
mod handler;
mod offsets;
mod options;
mod page;
mod pop;
mod pull;
mod push;
mod received;
mod reject;
mod start;
mod tuning;
mod watched;

pub use allocator::Allocator;
pub use filter::Filter;
pub use pop::{PopConsumer, PopConsumerBuilder, Popped};
pub use pull::{PullConsumer, PullConsumerBuilder, Pulled, SeekTo};
pub use push::{PushConsumer, PushConsumerBuilder};
pub use received::Received;
pub use reject::Reject;
pub use start::StartFrom;
pub use tuning::ConsumerTuning;
