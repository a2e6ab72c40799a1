//! Where a topic is, by the name servers' account.

use super::Admin;
use crate::model::{Queue, Result};

/// A topic's queues, as producers and consumers find them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RouteInfo {
    /// Those that consumers read, sorted.
    pub readable: Vec<Queue>,
    /// Those that producers send to, in Java's order.
    pub writable: Vec<Queue>,
}

impl Admin {
    /// Asks the name servers for a topic's route. It asks no broker, so one that is down delays nothing.
    ///
    /// Fails with [`NoRoute`](crate::ErrorKind::NoRoute) if they list the topic on no broker.
    pub async fn route(&self, topic: &str) -> Result<RouteInfo> {
        let (session, topic) = self.for_topic("look up a route", topic)?;
        let route = session.instance.routes.fresh(&topic).await?;
        Ok(RouteInfo { readable: route.readable.clone(), writable: route.writable.clone() })
    }
}
