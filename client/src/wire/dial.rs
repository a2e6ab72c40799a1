use std::io;
use std::sync::Arc;

use liftmq_remoting::simulation;
#[cfg(feature = "tls")]
use liftmq_remoting::transport::tls::TlsClient;
use liftmq_remoting::transport::{Address, BoxFuture, Dial, Socket, connect_to_any};
use rustc_hash::FxHashMap;

use crate::model::Result;
use crate::settings::{Resolver, Settings};
use crate::support::panic;

/// Opens sockets with the application's address map, resolver and TLS settings.
pub(crate) struct Dialler {
    address_map: FxHashMap<Address, Address>,
    resolver: Option<Arc<dyn Resolver>>,
    #[cfg(feature = "tls")]
    tls: Option<(TlsClient, Option<String>)>,
}

impl Dialler {
    pub fn new(settings: &Settings) -> Result<Self> {
        let parse = |(from, to): (&String, &String)| from.parse().ok().zip(to.parse().ok());
        Ok(Self {
            address_map: settings.address_map.iter().filter_map(parse).collect(),
            resolver: settings.resolver.clone().map(|resolver| resolver.0),
            #[cfg(feature = "tls")]
            tls: match &settings.tls {
                Some(tls) if settings.is_grpc() => Some((tls.client()?.for_grpc(), tls.server_name.clone())),
                Some(tls) => Some((tls.client()?, tls.server_name.clone())),
                None => None,
            },
        })
    }

    #[cfg(feature = "grpc")]
    pub fn uses_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

impl Dial for Dialler {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let advertised: Address = address.parse()?;
            let Address { host, port } = self.address_map.get(&advertised).unwrap_or(&advertised);
            let candidates = match &self.resolver {
                Some(resolver) => panic::contain_async(|| resolver.resolve(host, *port))
                    .await
                    .map_err(|panic| io::Error::other(format!("the resolver panicked: {panic}")))??,
                None => tokio::net::lookup_host((host.as_str(), *port)).await?.collect(),
            };
            if let Some(in_memory) = candidates.iter().copied().find_map(simulation::connect) {
                return in_memory.await;
            }
            let stream = connect_to_any(candidates).await?;
            #[cfg(feature = "tls")]
            if let Some((client, server_name)) = &self.tls {
                return client.handshake(server_name.as_ref().unwrap_or(host), stream).await;
            }
            Ok(Box::new(stream) as Box<dyn Socket>)
        })
    }
}
