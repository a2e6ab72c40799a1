//! Connection settings that come from a file, through serde, or from the environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use liftmq_remoting::protocol::Encoding;
use serde::{Deserialize, Deserializer};

use crate::model::{Error, Result};
use crate::settings::{Credentials, Identity, Settings};

/// Connection settings in any format that serde reads, for a builder's `config`. Every key is
/// optional, an unknown one is an error, and secrets are never shown.
///
/// ```
/// # fn main() -> Result<(), liftmq::BoxError> {
/// let file = r#"{ "name_servers": ["127.0.0.1:9876"], "request_timeout": "1s 500ms" }"#;
/// let config: liftmq::ClientConfig = serde_json::from_str(file)?;
/// let producer = liftmq::DefaultProducer::builder("checkout")
///     .config(&config)?
///     .config(&liftmq::ClientConfig::from_env()?)?
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClientConfig {
    name_servers: Option<Addresses>,
    address_map: BTreeMap<String, String>,
    access_key: Option<String>,
    secret_key: Option<Secret>,
    session_token: Option<Secret>,
    tls: Option<bool>,
    tls_ca_file: Option<PathBuf>,
    tls_certificate_file: Option<PathBuf>,
    /// Hidden, in case the key itself was pasted here.
    tls_key_file: Option<Secret<PathBuf>>,
    tls_server_name: Option<String>,
    namespace: Option<String>,
    namespace_v2: Option<String>,
    zone: Option<String>,
    cluster: Option<String>,
    client_name: Option<String>,
    json_headers: Option<bool>,
    trace: Option<bool>,
    trace_topic: Option<String>,
    #[serde(with = "humantime_serde")]
    request_timeout: Option<Duration>,
    #[serde(with = "humantime_serde")]
    heartbeat_interval: Option<Duration>,
    #[serde(with = "humantime_serde")]
    route_refresh_interval: Option<Duration>,
    #[serde(with = "humantime_serde")]
    rebalance_interval: Option<Duration>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "`name_servers` must be a list of HOST:PORT, or one string of them joined by `;`"
)]
enum Addresses {
    Joined(String),
    Listed(Vec<String>),
}

#[derive(Clone)]
struct Secret<T = String>(T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Secret<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's own error would quote a secret that was written as a number.
        let unquoted = |_| serde::de::Error::custom("a secret must be a string");
        T::deserialize(deserializer).map(Self).map_err(unquoted)
    }
}

impl ClientConfig {
    /// Reads `NAMESRV_ADDR`, and `ROCKETMQ_` with each other key in upper case, such as
    /// `ROCKETMQ_ACCESS_KEY`. An empty or blank variable counts as unset.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// For liftmq's own command line, whose flags and profiles stand in for some variables.
    #[doc(hidden)]
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let variable = |name: &str| variable(name).filter(|value| !value.to_string_lossy().trim().is_empty());
        let read = |name: &str| {
            let text = variable(name).map(OsString::into_string).transpose();
            text.map_err(|_| Error::invalid(format!("{name} is not valid UTF-8")))
        };
        let text = |key: &str| read(&format!("ROCKETMQ_{key}"));
        let path = |key: &str| variable(&format!("ROCKETMQ_{key}")).map(PathBuf::from);
        let invalid = |key: &str, value: &str, expected: &str| {
            Error::invalid(format!("ROCKETMQ_{key} is {value:?}, and must be {expected}"))
        };
        let flag = |key| {
            let parse = |value: String| match &*value.trim().to_ascii_lowercase() {
                "true" | "1" | "yes" | "on" => Ok(true),
                "false" | "0" | "no" | "off" => Ok(false),
                _ => Err(invalid(key, &value, "true or false")),
            };
            text(key)?.map(parse).transpose()
        };
        let duration = |key| {
            let parse = |value: String| {
                let parsed = humantime_serde::re::humantime::parse_duration(&value);
                parsed.map_err(|_| invalid(key, &value, "a time with a unit, such as 3s or 500ms"))
            };
            text(key)?.map(parse).transpose()
        };
        let mapping = |pair: &str| match pair.split_once('=') {
            Some((from, to)) => Ok((from.trim().to_owned(), to.trim().to_owned())),
            None => Err(invalid("ADDRESS_MAP", pair, "ADVERTISED=ACTUAL, joined by `;` if several")),
        };
        // As in Java, where the zone alone only says where a process runs.
        let filters_by_zone = flag("ZONE_MODE")? == Some(true);
        Ok(Self {
            name_servers: read("NAMESRV_ADDR")?.map(Addresses::Joined),
            address_map: text("ADDRESS_MAP")?
                .unwrap_or_default()
                .split_terminator([';', ','])
                .map(mapping)
                .collect::<Result<_>>()?,
            access_key: text("ACCESS_KEY")?,
            secret_key: text("SECRET_KEY")?.map(Secret),
            session_token: text("SESSION_TOKEN")?.map(Secret),
            tls: flag("TLS")?,
            tls_ca_file: path("TLS_CA_FILE"),
            tls_certificate_file: path("TLS_CERTIFICATE_FILE"),
            tls_key_file: path("TLS_KEY_FILE").map(Secret),
            tls_server_name: text("TLS_SERVER_NAME")?,
            namespace: text("NAMESPACE")?,
            namespace_v2: text("NAMESPACE_V2")?,
            zone: text("ZONE")?.filter(|_| filters_by_zone),
            cluster: text("CLUSTER")?,
            client_name: text("CLIENT_NAME")?,
            json_headers: flag("JSON_HEADERS")?,
            trace: flag("TRACE")?,
            trace_topic: text("TRACE_TOPIC")?,
            request_timeout: duration("REQUEST_TIMEOUT")?,
            heartbeat_interval: duration("HEARTBEAT_INTERVAL")?,
            route_refresh_interval: duration("ROUTE_REFRESH_INTERVAL")?,
            rebalance_interval: duration("REBALANCE_INTERVAL")?,
        })
    }

    /// Replaces the settings that this names, and leaves the others.
    pub(crate) fn apply(&self, settings: &mut Settings) -> Result<()> {
        fn replace<T: Clone>(setting: &mut T, value: &Option<T>) {
            value.iter().for_each(|value| setting.clone_from(value));
        }
        if let Some(addresses) = &self.name_servers {
            settings.name_servers.clear();
            settings.proxies.clear();
            settings.address_servers.clear();
            settings.add_name_servers(&match addresses {
                Addresses::Joined(joined) => joined.clone(),
                Addresses::Listed(list) => list.join(";"),
            });
        }
        settings.address_map.extend(self.address_map.clone());
        if let Some(credentials) = self.credentials()? {
            settings.identity = Some(Identity::Fixed(credentials));
        }
        replace(&mut settings.namespace.0, &self.namespace);
        replace(&mut settings.namespace_v2, &self.namespace_v2);
        replace(&mut settings.zone, &self.zone);
        replace(&mut settings.cluster, &self.cluster);
        replace(&mut settings.client_name, &self.client_name);
        let encoding = self.json_headers.map(|json| if json { Encoding::Json } else { Encoding::Binary });
        replace(&mut settings.encoding, &encoding);
        replace(&mut settings.observation.trace_topic, &self.trace_topic.clone().map(Some));
        self.trace.into_iter().for_each(|on| settings.trace(on));
        replace(&mut settings.request_timeout, &self.request_timeout);
        replace(&mut settings.heartbeat_interval, &self.heartbeat_interval);
        replace(&mut settings.route_refresh_interval, &self.route_refresh_interval);
        replace(&mut settings.rebalance_interval, &self.rebalance_interval);
        self.apply_tls(settings)
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        match (&self.access_key, &self.secret_key, &self.session_token) {
            (None, None, None) => Ok(None),
            (Some(key), Some(secret), None) => Ok(Some(Credentials::new(key, &secret.0))),
            (Some(key), Some(secret), Some(token)) => {
                Ok(Some(Credentials::new(key, &secret.0).session_token(&token.0)))
            }
            _ => Err(Error::invalid("credentials need both `access_key` and `secret_key`")),
        }
    }

    /// Any TLS detail turns TLS on, unless `tls` is false.
    fn wants_tls(&self) -> Option<bool> {
        let has_details = self.tls_ca_file.is_some()
            || self.tls_certificate_file.is_some()
            || self.tls_key_file.is_some()
            || self.tls_server_name.is_some();
        self.tls.or(has_details.then_some(true))
    }

    #[cfg(not(feature = "tls"))]
    fn apply_tls(&self, _: &mut Settings) -> Result<()> {
        match self.wants_tls() {
            Some(true) => {
                Err(Error::invalid("TLS is configured, but liftmq was built without its `tls` feature"))
            }
            _ => Ok(()),
        }
    }

    #[cfg(feature = "tls")]
    fn apply_tls(&self, settings: &mut Settings) -> Result<()> {
        let Some(is_on) = self.wants_tls() else { return Ok(()) };
        let mut tls = settings.tls.take().unwrap_or_default();
        if !is_on {
            return Ok(());
        }
        if let Some(file) = &self.tls_ca_file {
            tls.roots = vec![read_pem("tls_ca_file", file)?];
        }
        match (&self.tls_certificate_file, &self.tls_key_file) {
            (None, None) => {}
            (Some(chain), Some(key)) => {
                tls = tls.client_certificate(
                    read_pem("tls_certificate_file", chain)?,
                    read_pem("tls_key_file", &key.0)?,
                );
            }
            _ => {
                return Err(Error::invalid(
                    "a client certificate needs both `tls_certificate_file` and `tls_key_file`",
                ));
            }
        }
        tls.server_name = self.tls_server_name.clone().or(tls.server_name);
        settings.tls = Some(tls);
        Ok(())
    }
}

#[cfg(feature = "tls")]
fn read_pem(key: &str, path: &std::path::Path) -> Result<Vec<u8>> {
    use std::io::Read;
    const MAX_BYTES: u64 = 4 * 1024 * 1024;
    // A key that was pasted where its path belongs must not end up in the error.
    if path.to_string_lossy().contains("-----BEGIN") {
        return Err(Error::invalid(format!("`{key}` holds PEM, and must be the path of a file")));
    }
    let mut pem = Vec::new();
    let failure =
        match std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut pem)) {
            // PEM is ASCII. Any other byte is from a byte-order mark or UTF-16, as editors on Windows save it.
            Ok(size) if size as u64 <= MAX_BYTES => {
                return Ok(pem.into_iter().filter(|byte| matches!(byte, 1..=127)).collect());
            }
            Ok(_) => format!("it is larger than the limit of {MAX_BYTES} bytes"),
            Err(error) => error.to_string(),
        };
    Err(Error::new(crate::model::ErrorKind::Io, format!("cannot read `{key}` {path:?}: {failure}")))
}

#[cfg(test)]
mod tests;
