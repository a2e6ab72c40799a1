//! A message on its way in, and what a consumer is told to do with it.

pub mod allocator;
pub(super) mod filter;
pub(super) mod group_policy;
pub(super) mod handler;
pub(super) mod lag;
pub(super) mod page;
pub(super) mod position;
pub(super) mod received;
pub(super) mod reject;
pub(super) mod retry_policy;
