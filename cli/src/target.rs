//! The name server, cluster and namespace that a command acts on.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use liftmq::{Admin, Client, ClientBuilder};

use crate::failure::{Result, failed, usage};

/// What `--cluster` takes for all of them.
const ALL_CLUSTERS: &str = "*";

pub struct Target {
    pub client: Client,
    builder: ClientBuilder,
    name_server: String,
    /// Empty if none was chosen.
    pub cluster: String,
    namespace: String,
    /// The clusters that the name servers list, if they were asked and would say.
    listed: Vec<String>,
}

/// Whether a person is there to answer a question.
pub fn is_attended() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn answer_to(question: &str) -> Result<String> {
    io::stderr().write_all(question.as_bytes())?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().into())
}

impl Target {
    pub fn new(builder: ClientBuilder, name_server: &str, cluster: &str, namespace: &str) -> Result<Self> {
        let cluster = cluster.trim().to_owned();
        let client = builder.clone().cluster(&cluster).build()?;
        // An address server's URL may hold a token or a password.
        let shown = |address: &str| {
            let address = address.split('?').next().unwrap_or_default().trim();
            match (address.split_once("://"), address.rsplit_once('@')) {
                (Some((scheme, _)), Some((_, rest))) => format!("{scheme}://{rest}"),
                _ => address.into(),
            }
        };
        let name_server = Vec::from_iter(name_server.split(';').map(shown)).join(";");
        Ok(Self {
            client,
            builder,
            name_server,
            cluster,
            namespace: namespace.trim().into(),
            listed: Vec::new(),
        })
    }

    /// Failed connections are not warned of, since each call reports its own.
    pub async fn admin(&self) -> Result<Admin, liftmq::Error> {
        let admin = Admin::builder().client(&self.client).on_event(drop).build()?;
        admin.start().await?;
        Ok(admin)
    }

    /// Makes sure that no command spans several clusters unnoticed. `flag` is how to choose one.
    pub async fn settle_cluster(self, flag: &str) -> Result<Self> {
        // A proxy lists no clusters, and stands for just one.
        let Ok(admin) = self.admin().await else { return Ok(self) };
        let listed = match admin.clusters().await {
            Err(error) if error.code().is_some() => Vec::new(),
            listed => listed?,
        };
        admin.shutdown().await?;
        let (server, names) = (&self.name_server, listed.join(", "));
        let is_known = |name: &str| name == ALL_CLUSTERS || listed.iter().any(|listed| listed == name);
        if !self.cluster.is_empty() && !listed.is_empty() && !is_known(&self.cluster) {
            return failed(format!("{server} lists no cluster {:?}, only {names}", self.cluster));
        }
        if !self.cluster.is_empty() || listed.len() < 2 {
            return Ok(Self { listed, ..self });
        }
        if !is_attended() {
            note!(
                "warning: this goes for all clusters of {server}: {names}. Choose one with {flag}, or all with '*'"
            );
            return Ok(Self { listed, ..self });
        }
        note!("{server} lists several clusters ({flag} spares this question):");
        listed.iter().zip(1..).for_each(|(name, number)| note!("  {number}  {name}"));
        let answer = answer_to("Which one, or * for all? ")?;
        let by_number = answer.parse::<usize>().ok().and_then(|number| listed.get(number.checked_sub(1)?));
        let Some(chosen) = Some(&answer).filter(|answer| is_known(answer)).or(by_number).cloned() else {
            return usage("no cluster was chosen, so nothing was done");
        };
        Ok(Self { listed, ..Self::new(self.builder, &self.name_server, &chosen, &self.namespace)? })
    }

    /// The same for as long as the settings are.
    pub fn identity(&self) -> [&str; 3] {
        [&self.name_server, self.cluster.trim_start_matches(ALL_CLUSTERS), &self.namespace]
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "name server {}, ", self.name_server)?;
        match (self.identity()[1], &self.listed[..]) {
            ("", []) => write!(f, "every cluster, "),
            ("", [only]) => write!(f, "cluster {only}, "),
            ("", all) => write!(f, "clusters {}, ", all.join(" and ")),
            (chosen, _) => write!(f, "cluster {chosen}, "),
        }?;
        if self.namespace.is_empty() {
            write!(f, "no namespace")
        } else {
            write!(f, "namespace {}", self.namespace)
        }
    }
}
