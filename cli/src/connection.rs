//! Where the cluster is and how to get in, from flags, the environment and a profile file.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use liftmq::{Client, ClientBuilder, ClientConfig, Event};
use serde::Deserialize;

use crate::failure::{Failure, Result, usage};
use crate::produce::decode::as_utf8;
use crate::target::Target;
use crate::{parse, text, time};

const DEFAULT_NAME_SERVER: &str = "127.0.0.1:9876";
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_FILE_BYTES: u64 = 1024 * 1024;
const ACCESS_KEY: &str = "ROCKETMQ_ACCESS_KEY";
const SECRET_KEY: &str = "ROCKETMQ_SECRET_KEY";
const SESSION_TOKEN: &str = "ROCKETMQ_SESSION_TOKEN";

#[derive(Args, Clone)]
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
    /// How long a server has to answer, other than to a send [env: ROCKETMQ_REQUEST_TIMEOUT] [default: 5s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = time::duration)]
    request_timeout: Option<Duration>,
}

// The flags, or a profile. It has no `Debug`, which would show the secret.
#[derive(Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    /// Name servers, or the URL of an address server [env: NAMESRV_ADDR] [default: 127.0.0.1:9876]
    #[arg(short, long, global = true, value_name = "ADDR[;ADDR]")]
    #[serde(alias = "name_servers")]
    name_server: Option<String>,
    /// Only this cluster's brokers, or '*' for all without being asked [env: ROCKETMQ_CLUSTER]
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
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

/// Where `topic copy` writes, if not where it reads.
#[derive(Args)]
#[command(next_help_heading = "Copying to another place")]
pub struct Elsewhere {
    /// Write with this profile's settings, and none of the connection's flags
    #[arg(long, value_name = "NAME")]
    to_profile: Option<String>,
    /// Write through these name servers
    #[arg(long, value_name = "ADDR[;ADDR]")]
    to_name_server: Option<String>,
    /// Write to this cluster
    #[arg(long, value_name = "NAME")]
    to_cluster: Option<String>,
    /// Write to this namespace, or with '' to none
    #[arg(long, value_name = "NAME")]
    to_namespace: Option<String>,
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.to_string_lossy().trim().is_empty())
}

impl Layer {
    /// The setting that stands in for one of the library's variables.
    fn get(&self, name: &str) -> Option<OsString> {
        let (text, path) = (
            |text: &Option<String>| text.clone().map(Into::into),
            |path: &Option<PathBuf>| path.clone().map(Into::into),
        );
        match name {
            "NAMESRV_ADDR" => text(&self.name_server),
            "ROCKETMQ_CLUSTER" => text(&self.cluster),
            "ROCKETMQ_NAMESPACE" => text(&self.namespace),
            ACCESS_KEY => text(&self.access_key),
            SECRET_KEY => text(&self.secret_key),
            SESSION_TOKEN => text(&self.session_token),
            "ROCKETMQ_TLS" => {
                self.has_tls_details().then_some(true).or(self.tls).map(|on| on.to_string().into())
            }
            "ROCKETMQ_TLS_CA_FILE" => path(&self.tls_ca_file),
            "ROCKETMQ_TLS_CERTIFICATE_FILE" => path(&self.tls_certificate_file),
            "ROCKETMQ_TLS_KEY_FILE" => path(&self.tls_key_file),
            "ROCKETMQ_TLS_SERVER_NAME" => text(&self.tls_server_name),
            _ => None,
        }
    }

    fn has_tls_details(&self) -> bool {
        let files = [&self.tls_ca_file, &self.tls_certificate_file, &self.tls_key_file];
        files.iter().any(|file| file.is_some()) || self.tls_server_name.is_some()
    }

    fn secret(&self) -> Option<Result<OsString>> {
        let read =
            |path: &PathBuf| Ok(read_text(path, MAX_FILE_BYTES)?.trim_end_matches(['\r', '\n']).into());
        self.secret_file.as_ref().map(read).or_else(|| self.get(SECRET_KEY).map(Ok))
    }

    fn map_addresses(&self, mut builder: ClientBuilder) -> Result<ClientBuilder> {
        for pair in &self.map_address {
            let (advertised, actual) =
                parse::pair(pair).or_else(|flaw| usage(format!("cannot map address {pair:?}: {flaw}")))?;
            builder = builder.map_address(advertised.trim(), actual.trim());
        }
        Ok(builder)
    }
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        Ok(self.target().await?.client)
    }

    /// Where the name servers list several clusters and none is set, this asks or warns.
    pub async fn target(&self) -> Result<Target> {
        self.as_set()?.settle_cluster("--cluster").await
    }

    /// Nothing if no flag names another place than `here`.
    pub async fn elsewhere(&self, to: &Elsewhere, here: &Target) -> Result<Option<Target>> {
        let mut other = self.clone();
        match (&to.to_profile, &to.to_name_server) {
            (Some(profile), _) => (other.profile, other.flags) = (Some(profile.clone()), Layer::default()),
            // This cluster's name means nothing to other name servers.
            (None, Some(_)) => other.flags.cluster = Some(String::new()),
            (None, None) if to.to_cluster.is_none() && to.to_namespace.is_none() => return Ok(None),
            (None, None) => other.flags.cluster = Some(here.cluster.clone()),
        }
        let Layer { name_server, cluster, namespace, .. } = &mut other.flags;
        for (setting, given) in
            [(name_server, &to.to_name_server), (cluster, &to.to_cluster), (namespace, &to.to_namespace)]
        {
            *setting = given.clone().or(setting.take());
        }
        other.as_set()?.settle_cluster("--to-cluster").await.map(Some)
    }

    /// A profile that was asked for beats the environment: a forgotten `NAMESRV_ADDR` must not
    /// send its commands to another cluster.
    pub fn as_set(&self) -> Result<Target> {
        let (flags, (named, default)) = (&self.flags, self.profiles()?);
        let setting = |name: &str| {
            flags
                .get(name)
                .or_else(|| named.get(name))
                .or_else(|| variable(name))
                .or_else(|| default.get(name))
        };
        let secret = flags.secret().or_else(|| named.secret()).or_else(|| variable(SECRET_KEY).map(Ok));
        let secret = secret.or_else(|| default.secret()).transpose()?;
        match (setting(ACCESS_KEY), &secret) {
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
            _ => {}
        }
        let config = ClientConfig::from_variables(|name| match name {
            SECRET_KEY => secret.clone(),
            SESSION_TOKEN if secret.is_none() => None,
            "ROCKETMQ_REQUEST_TIMEOUT" if self.request_timeout.is_some() => None,
            // A blank one is passed on, as it must not come to mean this machine.
            "NAMESRV_ADDR" => Some(setting(name).unwrap_or(DEFAULT_NAME_SERVER.into())),
            _ => setting(name),
        });

        let builder = Client::builder().request_timeout(DEFAULT_REQUEST_TIMEOUT);
        let builder = default.map_addresses(builder)?;
        let builder =
            config.and_then(|config| builder.config(&config)).or_else(|error| usage(error.to_string()))?;
        let builder = flags.map_addresses(named.map_addresses(builder)?)?;
        let builder = self.request_timeout.into_iter().fold(builder, ClientBuilder::request_timeout);
        let text =
            |name, default: &str| setting(name).unwrap_or(default.into()).to_string_lossy().into_owned();
        let name_server = text("NAMESRV_ADDR", DEFAULT_NAME_SERVER);
        Target::new(builder, &name_server, &text("ROCKETMQ_CLUSTER", ""), &text("ROCKETMQ_NAMESPACE", ""))
    }

    /// The profile that was asked for, and the default one if none was.
    fn profiles(&self) -> Result<(Layer, Layer)> {
        let given = self.config.clone().or_else(|| variable("LIFTMQ_CONFIG").map(Into::into));
        let path = given.or_else(|| usual_profile_file().filter(|path| path.exists()));
        let mut profiles = path.as_deref().map(read_profiles).transpose()?.unwrap_or_default();
        let Some(name) = self.profile.clone().or_else(|| variable("LIFTMQ_PROFILE")?.into_string().ok())
        else {
            let default = profiles.remove("default").unwrap_or_default();
            // Its `tls = false` must not turn off what the environment's TLS files turn on.
            return Ok((Layer::default(), Layer { tls: default.tls.filter(|on| *on), ..default }));
        };
        match (profiles.remove(&name), path) {
            (Some(profile), _) => Ok((profile, Layer::default())),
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
    Some(usual_folder("XDG_CONFIG_HOME", ".config")?.join("profiles.toml"))
}

/// Ours within the folder that a variable names, or else within one under the home folder.
pub fn usual_folder(name: &str, under_home: &str) -> Option<PathBuf> {
    let folder = variable(name).map(PathBuf::from);
    Some(folder.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("liftmq"))
}

fn read_profiles(path: &Path) -> Result<BTreeMap<String, Layer>> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let mut profiles: BTreeMap<String, Layer> = toml::from_str(&text).map_err(|error| {
        let line = text::line_at(&text, error.span().map_or(0, |span| span.start));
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

/// A text file of up to `limit` bytes, in UTF-8 or UTF-16. `-` is stdin.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut text = String::new();
    let is_stdin = path.as_os_str() == "-";
    let input =
        if is_stdin { as_utf8(std::io::stdin()) } else { std::fs::File::open(path).and_then(as_utf8) };
    let read = input.and_then(|file| file.take(limit + 1).read_to_string(&mut text));
    match read {
        Ok(size) if size as u64 > limit => {
            usage(format!("{} is over the limit of {} MiB", path.display(), limit >> 20))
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
