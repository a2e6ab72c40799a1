use liftmq::BoxError;

use super::{Interceptor, Stage};
use crate::model::pattern::{self, Pattern};
use crate::model::{Envelope, Error, Model, Result, names};

const ANY: &str = "*";

/// An [`Interceptor`] that says which application may send to what, and stops everything else.
///
/// It checks both what its node sends and what it is delivered. Replies always pass. It is advisory,
/// as a node names its own application: only the broker's ACL can keep a sender out.
///
/// ```
/// use liftmq_bus::{Bus, Model, Permissions};
///
/// let permissions = Permissions::new()
///     .allow("api", Model::Request, "vm")?
///     .allow("compute", Model::Event, "/vm/**")?
///     .allow("*", Model::Broadcast, "*")?;
/// let builder = Bus::builder("api").interceptor(permissions);
/// # Ok::<(), liftmq_bus::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Permissions(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    app: String,
    model: Model,
    target: Target,
}

#[derive(Clone, Debug)]
enum Target {
    Name(String),
    Paths(Pattern),
}

impl Permissions {
    /// Allows nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets `app` send to `target`: a service for requests, a path pattern for events, and otherwise a
    /// message type. `*` is any application, service or type.
    pub fn allow(mut self, app: &str, model: Model, target: &str) -> Result<Self, Error> {
        let name = |what, name: &str| if name == ANY { Ok(()) } else { names::check(what, name) };
        name("application name", app)?;
        let target = match model {
            Model::Event => Target::Paths(Pattern::parse(target)?),
            _ => name("target", target).map(|()| Target::Name(target.to_owned()))?,
        };
        self.0.push(Rule { app: app.to_owned(), model, target });
        Ok(self)
    }
}

impl Rule {
    fn allows(&self, envelope: &Envelope) -> bool {
        let is_target = || match &self.target {
            Target::Name(name) => name == ANY || name == envelope.target(),
            Target::Paths(paths) => {
                pattern::segments(envelope.target()).is_ok_and(|path| paths.capture(&path).is_some())
            }
        };
        self.model == envelope.model()
            && (self.app == ANY || self.app == envelope.origin().app())
            && is_target()
    }
}

impl Interceptor for Permissions {
    fn intercept(&self, stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError> {
        if stage == Stage::Reply || self.0.iter().any(|rule| rule.allows(envelope)) {
            return Ok(());
        }
        let (app, model, target) = (envelope.origin().app(), envelope.model(), envelope.target());
        Err(format!("application {app} has no permission for {model:?} {target}").into())
    }
}
