//! Connection settings. Services whose settings are equal share one instance.

#[macro_use]
mod builder;
mod client;
mod config;
mod consumer;
mod consumer_tuning;
mod credentials;
mod name_server;
mod producer;
mod resolver;
#[cfg(feature = "tls")]
mod tls;

use std::collections::BTreeMap;
use std::time::Duration;

pub use client::{Client, ClientBuilder};
pub use config::ClientConfig;
pub(crate) use consumer::{ConsumerConfig, ConsumerOptions, Style};
pub use consumer_tuning::ConsumerTuning;
pub(crate) use credentials::Identity;
pub use credentials::{Credentials, CredentialsProvider};
use liftmq_remoting::protocol::{Encoding, names};
use liftmq_remoting::transport::Address;
pub(crate) use name_server::Given;
pub(crate) use producer::{ProducerConfig, ProducerOptions};
pub use resolver::{Lookup, NameServerSource, Resolver};
#[cfg(feature = "tls")]
pub use tls::Tls;

use crate::model::{Error, ErrorKind, Namespace, Observation, Result};
use crate::support::ByPointer;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    /// The [`Client`](crate::Client) that these came from, or 0.
    pub owner: u64,
    pub name_servers: Vec<String>,
    /// URLs, which [`checked`](Self::checked) takes out of `name_servers`.
    pub address_servers: Vec<String>,
    /// gRPC proxies, which it takes out of there too. With any, there are no other servers.
    pub proxies: Vec<Address>,
    pub name_server_source: Option<ByPointer<dyn NameServerSource>>,
    pub resolver: Option<ByPointer<dyn Resolver>>,
    pub address_map: BTreeMap<String, String>,
    pub identity: Option<Identity>,
    #[cfg(feature = "tls")]
    pub tls: Option<Tls>,
    pub namespace: Namespace,
    pub namespace_v2: String,
    pub zone: String,
    pub cluster: String,
    pub client_name: String,
    pub encoding: Encoding,
    pub observation: Observation,
    pub request_timeout: Duration,
    pub heartbeat_interval: Duration,
    pub route_refresh_interval: Duration,
    pub rebalance_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            owner: 0,
            name_servers: Vec::new(),
            address_servers: Vec::new(),
            proxies: Vec::new(),
            name_server_source: None,
            resolver: None,
            address_map: BTreeMap::new(),
            identity: None,
            #[cfg(feature = "tls")]
            tls: None,
            namespace: Namespace::default(),
            namespace_v2: String::new(),
            zone: String::new(),
            cluster: String::new(),
            client_name: String::new(),
            encoding: Encoding::Binary,
            observation: Observation::default(),
            request_timeout: Duration::from_secs(3),
            heartbeat_interval: Duration::from_secs(30),
            route_refresh_interval: Duration::from_secs(30),
            rebalance_interval: Duration::from_secs(20),
        }
    }
}

impl Settings {
    pub fn add_name_servers(&mut self, list: &str) {
        let addresses = list.split([';', ',']).map(str::trim).filter(|address| !address.is_empty());
        self.name_servers.extend(addresses.map(str::to_owned));
    }

    pub fn trace(&mut self, on: bool) {
        let topic = &mut self.observation.trace_topic;
        *topic = on.then(|| topic.take().unwrap_or_else(|| names::TRACE_TOPIC.to_owned()));
    }

    pub fn is_grpc(&self) -> bool {
        cfg!(feature = "grpc") && !self.proxies.is_empty()
    }

    fn check_for_grpc(&self) -> Result<()> {
        if !self.name_servers.is_empty() || !self.address_servers.is_empty() {
            return Err(Error::invalid("the addresses mix the two wires; start each with grpc://, or none"));
        }
        if self.observation.trace_topic.as_deref() == Some(names::TRACE_TOPIC) {
            return Err(Error::needs_remoting("tracing with no `trace_topic` of your own"));
        }
        if !self.cluster.is_empty() {
            return Err(Error::needs_remoting("`cluster`"));
        }
        match (&self.name_server_source, self.zone.is_empty()) {
            (Some(_), _) => Err(Error::needs_remoting("`name_server_source`")),
            (_, false) => Err(Error::needs_remoting("`zone`")),
            _ => Ok(()),
        }
    }

    /// Fills in what the environment provides, and refuses what cannot work.
    pub fn checked(mut self) -> Result<Self> {
        if self.cluster == "*" {
            self.cluster.clear();
        }
        if self.name_servers.is_empty()
            && self.address_servers.is_empty()
            && self.proxies.is_empty()
            && self.name_server_source.is_none()
        {
            self.add_name_servers(&std::env::var("NAMESRV_ADDR").unwrap_or_default());
            if self.name_servers.is_empty() {
                let text = "no name server is set; call `name_server` on the builder, or set NAMESRV_ADDR";
                return Err(Error::new(ErrorKind::NoNameServer, text));
            }
        }
        for text in std::mem::take(&mut self.name_servers) {
            match Given::parse(&text)? {
                Given::NameServer(address) => self.name_servers.push(address),
                Given::AddressServer(url) => self.address_servers.push(url),
                Given::Proxy { address, is_secure } => {
                    self.proxies.push(address);
                    // One `grpcs://` among several proxies turns TLS on for all.
                    #[cfg(feature = "tls")]
                    if is_secure {
                        self.tls.get_or_insert_default();
                    }
                    debug_assert!(cfg!(feature = "tls") || !is_secure);
                }
            }
        }
        self.proxies.sort_by_key(Address::to_string);
        self.proxies.dedup();
        if self.is_grpc() {
            self.check_for_grpc()?;
        }
        // Their order means nothing, so it must not keep two services from sharing an instance.
        for list in [&mut self.name_servers, &mut self.address_servers] {
            list.sort();
            list.dedup();
        }
        if self.namespace.0.is_empty() {
            self.namespace.0 =
                name_server::instance_namespace(&self.name_servers)?.unwrap_or_default().into();
        }
        for address in self.address_map.iter().flat_map(|(from, to)| [from, to]) {
            address.parse::<Address>().map_err(|error| Error::invalid(error.to_string()))?;
        }
        let namespace = &self.namespace.0;
        if let Some(character) =
            names::illegal_character(namespace).or(namespace.contains('%').then_some('%'))
        {
            return Err(Error::invalid(format!(
                "the namespace {namespace:?} holds {character:?}; use only ASCII letters, digits and | _ -"
            )));
        }
        if let Some(topic) = &self.observation.trace_topic {
            self.namespace.topic(topic)?;
        }
        if !self.client_name.bytes().all(|byte| byte.is_ascii_graphic()) {
            // Java and Go sort client ids differently beyond ASCII.
            return Err(Error::invalid(format!(
                "the client name {:?} is not visible ASCII",
                self.client_name
            )));
        }
        if let Some(Identity::Fixed(credentials)) = &self.identity {
            credentials.check()?;
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            tls.client()?;
        }
        positive("request_timeout", self.request_timeout)?;
        positive("heartbeat_interval", self.heartbeat_interval)?;
        positive("route_refresh_interval", self.route_refresh_interval)?;
        positive("rebalance_interval", self.rebalance_interval)?;
        Ok(self)
    }
}

/// Refuses a setting of zero.
pub(crate) fn positive<T: Default + PartialEq>(setting: &str, value: T) -> Result<()> {
    if value == T::default() {
        Err(Error::invalid(format!("`{setting}` must be more than zero")))
    } else {
        Ok(())
    }
}
