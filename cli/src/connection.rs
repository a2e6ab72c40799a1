//! Where the cluster is and how to get in, from flags, the environment and a profile file.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use liftmq::{Client, Credentials, Event, Tls};
use serde::Deserialize;

use crate::failure::{Failure, Result, usage};
use crate::{parse, time};

const DEFAULT_NAME_SERVER: &str = "127.0.0.1:9876";
const MAX_FILE_BYTES: u64 = 1024 * 1024;

#[derive(Args)]
#[command(next_help_heading = "Connection", next_display_order = 100)]
pub struct Connection {
    #[command(flatten)]
    flags: Layer,
    /// Take settings from this table of the profile file [env: LIFTMQ_PROFILE]
    #[arg(long, global = true, value_name = "NAME")]
    profile: Option<String>,
    /// The profile file [env: LIFTMQ_CONFIG] [default: ~/.config/liftmq/profiles.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long a server has to answer, other than to a send
    #[arg(long, global = true, value_name = "DURATION", default_value = "5s", value_parser = time::duration)]
    request_timeout: Duration,
}

// One source of settings. It has no `Debug`, which would show the secret.
#[derive(Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    /// Name servers [env: NAMESRV_ADDR] [default: 127.0.0.1:9876]
    #[arg(short, long, global = true, value_name = "ADDR[;ADDR]")]
    #[serde(alias = "name_servers")]
    name_server: Option<String>,
    /// Put NAME% before topics and groups [env: ROCKETMQ_NAMESPACE]
    #[arg(long, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// The ACL user [env: ROCKETMQ_ACCESS_KEY]
    #[arg(long, global = true, value_name = "KEY")]
    access_key: Option<String>,
    /// A file that holds the user's secret [env, for the secret itself: ROCKETMQ_SECRET_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    #[arg(skip)]
    secret_key: Option<String>,
    #[arg(skip)]
    session_token: Option<String>,
    /// Use TLS, as every --tls-* flag implies [env: ROCKETMQ_TLS=true, ROCKETMQ_TLS_CA_FILE and so on]
    #[arg(long, global = true, num_args = 0, default_missing_value = "true")]
    tls: Option<bool>,
    /// Trust these PEM certificates instead of the system's
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca_file: Option<PathBuf>,
    /// Present this PEM certificate chain
    #[arg(long, global = true, value_name = "FILE")]
    tls_certificate_file: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, global = true, value_name = "FILE")]
    tls_key_file: Option<PathBuf>,
    /// Expect this name in servers' certificates
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Connect to ACTUAL where a route says ADVERTISED; repeatable
    #[arg(long, global = true, value_name = "ADVERTISED=ACTUAL")]
    map_address: Vec<String>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Layer {
    fn from_environment() -> Result<Self> {
        let tls = match variable("ROCKETMQ_TLS").map(|value| value.trim().to_lowercase()).as_deref() {
            None => None,
            Some("true" | "1" | "yes" | "on") => Some(true),
            Some("false" | "0" | "no" | "off") => Some(false),
            Some(other) => return usage(format!("ROCKETMQ_TLS is {other:?}; use true or false")),
        };
        let address_map = variable("ROCKETMQ_ADDRESS_MAP");
        Ok(Self {
            name_server: variable("NAMESRV_ADDR"),
            namespace: variable("ROCKETMQ_NAMESPACE"),
            access_key: variable("ROCKETMQ_ACCESS_KEY"),
            secret_key: variable("ROCKETMQ_SECRET_KEY"),
            session_token: variable("ROCKETMQ_SESSION_TOKEN"),
            tls,
            tls_ca_file: variable("ROCKETMQ_TLS_CA_FILE").map(Into::into),
            tls_certificate_file: variable("ROCKETMQ_TLS_CERTIFICATE_FILE").map(Into::into),
            tls_key_file: variable("ROCKETMQ_TLS_KEY_FILE").map(Into::into),
            tls_server_name: variable("ROCKETMQ_TLS_SERVER_NAME"),
            map_address: address_map
                .iter()
                .flat_map(|map| map.split_terminator([';', ',']))
                .map(Into::into)
                .collect(),
            ..Self::default()
        })
    }

    fn or(self, weaker: Self) -> Self {
        let has_secret = self.secret_file.is_some() || self.secret_key.is_some();
        Self {
            name_server: self.name_server.or(weaker.name_server),
            namespace: self.namespace.or(weaker.namespace),
            access_key: self.access_key.or(weaker.access_key),
            secret_file: if has_secret { self.secret_file } else { weaker.secret_file },
            secret_key: if has_secret { self.secret_key } else { weaker.secret_key },
            session_token: self.session_token.or(weaker.session_token),
            tls: self.tls.or(weaker.tls),
            tls_ca_file: self.tls_ca_file.or(weaker.tls_ca_file),
            tls_certificate_file: self.tls_certificate_file.or(weaker.tls_certificate_file),
            tls_key_file: self.tls_key_file.or(weaker.tls_key_file),
            tls_server_name: self.tls_server_name.or(weaker.tls_server_name),
            map_address: [weaker.map_address, self.map_address].concat(),
        }
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        let secret = match &self.secret_file {
            Some(path) => Some(read_text(path)?.trim_end_matches(['\r', '\n']).to_owned()),
            None => self.secret_key.clone(),
        };
        let credentials = match (&self.access_key, secret) {
            (None, None) => return Ok(None),
            (Some(key), Some(secret)) => Credentials::new(key, secret),
            (Some(_), None) => {
                return usage(
                    "the access key needs a secret: --secret-file, ROCKETMQ_SECRET_KEY or a profile",
                );
            }
            (None, Some(_)) => {
                return usage(
                    "the secret needs an access key: --access-key, ROCKETMQ_ACCESS_KEY or a profile",
                );
            }
        };
        Ok(Some(self.session_token.iter().fold(credentials, Credentials::session_token)))
    }

    fn tls(&self) -> Result<Option<Tls>> {
        let files = [&self.tls_ca_file, &self.tls_certificate_file, &self.tls_key_file];
        let is_implied = files.iter().any(|file| file.is_some()) || self.tls_server_name.is_some();
        if self.tls != Some(true) && !is_implied {
            return Ok(None);
        }
        let mut tls = self.tls_server_name.iter().fold(Tls::new(), Tls::server_name);
        if let Some(path) = &self.tls_ca_file {
            tls = tls.ca_certificate(read_text(path)?);
        }
        match (&self.tls_certificate_file, &self.tls_key_file) {
            (None, None) => Ok(Some(tls)),
            (Some(chain), Some(key)) => Ok(Some(tls.client_certificate(read_text(chain)?, read_text(key)?))),
            _ => usage("--tls-certificate-file and --tls-key-file go together"),
        }
    }
}

impl Connection {
    pub fn client(&self) -> Result<Client> {
        let settings = self.settings()?;
        let mut builder = Client::builder()
            .name_server(settings.name_server.as_deref().unwrap_or(DEFAULT_NAME_SERVER))
            .namespace(settings.namespace.as_deref().unwrap_or_default())
            .request_timeout(self.request_timeout);
        for pair in &settings.map_address {
            let (advertised, actual) =
                parse::pair(pair).or_else(|flaw| usage(format!("cannot map address {pair:?}: {flaw}")))?;
            builder = builder.map_address(advertised.trim(), actual.trim());
        }
        if let Some(credentials) = settings.credentials()? {
            builder = builder.credentials(credentials);
        }
        if let Some(tls) = settings.tls()? {
            builder = builder.tls(tls);
        }
        Ok(builder.build()?)
    }

    /// A profile that was asked for beats the environment: a forgotten `NAMESRV_ADDR` must not
    /// send its commands to another cluster.
    fn settings(&self) -> Result<Layer> {
        let (flags, environment) = (self.flags.clone(), Layer::from_environment()?);
        let given = self.config.clone().or_else(|| variable("LIFTMQ_CONFIG").map(Into::into));
        let path = given.or_else(|| usual_profile_file().filter(|path| path.exists()));
        let mut profiles = path.as_deref().map(read_profiles).transpose()?.unwrap_or_default();
        let Some(name) = self.profile.clone().or_else(|| variable("LIFTMQ_PROFILE")) else {
            return Ok(flags.or(environment).or(profiles.remove("default").unwrap_or_default()));
        };
        match (profiles.remove(&name), path) {
            (Some(profile), _) => Ok(flags.or(profile).or(environment)),
            (None, Some(path)) => {
                usage(format!("{} has no profile {name:?}, only {:?}", path.display(), profiles.keys()))
            }
            (None, None) => {
                usage(format!("profile {name:?} needs a file: ~/.config/liftmq/profiles.toml, or --config"))
            }
        }
    }
}

fn usual_profile_file() -> Option<PathBuf> {
    let folder = variable("XDG_CONFIG_HOME").map(PathBuf::from);
    Some(folder.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("liftmq/profiles.toml"))
}

fn read_profiles(path: &Path) -> Result<BTreeMap<String, Layer>> {
    let text = read_text(path)?;
    let mut profiles: BTreeMap<String, Layer> = toml::from_str(&text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1;
        // The error's own text quotes the line or its value, which may be a secret.
        let cause = match error.message().split_once(", expected ") {
            Some((_, "struct Layer")) => "settings belong under a profile's name, such as [default]".into(),
            Some((found, expected)) if found.starts_with("invalid type") => format!("expected {expected}"),
            _ => error.message().to_owned(),
        };
        Failure::Usage(format!("{}, line {line}: {cause}", path.display()))
    })?;
    for layer in profiles.values_mut() {
        let Layer { secret_file, tls_ca_file, tls_certificate_file, tls_key_file, .. } = layer;
        for file in [secret_file, tls_ca_file, tls_certificate_file, tls_key_file].into_iter().flatten() {
            *file = path.parent().unwrap_or(path).join(&file);
        }
    }
    Ok(profiles)
}

/// A small text file, in UTF-8 or UTF-16.
fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(crate::produce::decode::as_utf8)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match read {
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            usage(format!("{} is over the limit of 1 MiB", path.display()))
        }
        Ok(_) => Ok(text),
        Err(error) => usage(format!("cannot read {}: {error}", path.display())),
    }
}

/// Passes on the background events that a person at a terminal needs.
pub fn warn(event: Event) {
    if !matches!(
        event,
        Event::ConnectionOpened { .. } | Event::RouteChanged { .. } | Event::AssignmentChanged { .. }
    ) {
        note!("warning: {event}");
    }
}
