use std::io;
use std::net::SocketAddr;
use std::pin::Pin;

/// The future answer of a [`Resolver`] or a [`NameServerSource`]: `Box::pin(async { .. })`.
/// A panic counts as an error.
pub type Lookup<'a, T> = Pin<Box<dyn Future<Output = io::Result<Vec<T>>> + Send + 'a>>;

/// Turns the hosts of name servers and brokers into socket addresses.
pub trait Resolver: Send + Sync + 'static {
    /// The addresses to try for `host`, which may itself be an IP address.
    fn resolve<'a>(&'a self, host: &'a str, port: u16) -> Lookup<'a, SocketAddr>;
}

/// Discovers name servers, such as from a service registry.
pub trait NameServerSource: Send + Sync + 'static {
    /// The current name servers, each as `HOST:PORT`. On an error or an empty list, the last list stays.
    fn name_servers(&self) -> Lookup<'_, String>;
}
