use super::retry_policy::RetryPolicy;

/// What a gRPC proxy says of a consumer's group.
#[derive(Clone)]
pub(crate) struct GroupPolicy {
    /// The brokers hand over each queue's messages in order.
    pub is_fifo: bool,
    /// Past this, the proxy makes a dead letter of a message by itself.
    pub max_retries: Option<u32>,
    pub retry_policy: Option<RetryPolicy>,
    /// The most lite topics that one member may read.
    pub lite_quota: Option<usize>,
}
