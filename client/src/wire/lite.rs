//! Tells the brokers, on either wire, which lite topics a consumer reads.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Wire;
use crate::model::{Broker, Result};

#[derive(Clone, Copy)]
pub(crate) enum LiteAction {
    /// In an exclusive group, this takes them from other members.
    Add,
    Remove,
    Replace,
    RemoveAll,
}

pub(crate) struct LiteSync<'a> {
    pub action: LiteAction,
    pub client_id: &'a str,
    pub group: &'a str,
    pub topic: &'a str,
    pub names: &'a [String],
}

impl Wire {
    /// Every broker is told of every lite topic, and keeps those that are its own. Returns one result for
    /// each request that this took.
    pub async fn sync_lite(&self, brokers: &[Arc<Broker>], sync: &LiteSync<'_>) -> Vec<Result<()>> {
        match self {
            Self::Remoting(remoting) => {
                // One that comes back is told everything again.
                let reachable = brokers.iter().filter(|broker| !broker.is_unreachable());
                join_all(Vec::from_iter(reachable.map(|broker| remoting.sync_lite(broker, sync)))).await
            }
            #[cfg(feature = "grpc")]
            Self::Grpc(grpc) => {
                // A proxy passes it on to all the brokers that it serves.
                let by_proxy = brokers.iter().map(|broker| (broker.master(), broker));
                let firsts = std::collections::BTreeMap::from_iter(by_proxy).into_values();
                join_all(Vec::from_iter(firsts.map(|broker| grpc.sync_lite(broker, sync)))).await
            }
        }
    }
}
