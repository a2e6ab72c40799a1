//! Services as the application describes and registers them.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, oneshot};

use super::Address;
use crate::builder::within;
use crate::envelope::to_json;
use crate::error::{Error, Result};
use crate::{Bus, Context, Failure, Request, names, presence};

const MAX_SERVICES: usize = 1024;

/// What a handler has decided.
pub(super) enum Outcome {
    Answer(Result<Box<RawValue>>),
    Forward(Address),
}

type Handler = Box<dyn Fn(Context, oneshot::Sender<Outcome>) -> BoxFuture<'static, ()> + Send + Sync>;

/// A name, and a handler for each type of request.
///
/// ```
/// use liftmq_bus::{Address, Failure, Message, Request, Responder, Service};
///
/// # #[derive(serde::Serialize, serde::Deserialize)] struct StartVm { id: u32 }
/// # impl Message for StartVm { const NAME: &str = "StartVm"; }
/// # impl Request for StartVm { type Reply = String; }
/// # #[derive(serde::Serialize, serde::Deserialize)] struct StopVm { id: u32 }
/// # impl Message for StopVm { const NAME: &str = "StopVm"; }
/// # impl Request for StopVm { type Reply = (); }
/// let service = Service::new("vm")
///     .on(|vm: StartVm, context| async move {
///         match vm.id {
///             0 => Err(Failure::new("not_found", "there is no VM 0")),
///             id => Ok(format!("started {id} for {}", context.origin().app())),
///         }
///     })
///     .on_deferred(|vm: StopVm, responder: Responder<StopVm>| async move {
///         responder.forward(Address::owner("host", vm.id.to_string()));
///     });
/// ```
#[must_use]
pub struct Service {
    name: String,
    concurrency: usize,
    handlers: Vec<(&'static str, Handler)>,
}

impl Service {
    /// A service with no handlers yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), concurrency: 256, handlers: Vec::new() }
    }

    /// Sets how many of its handlers run at once on this node, up to 65,536. Default: 256.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// Handles requests of one type, and replies with the result.
    pub fn on<R, F, Fut>(self, handler: F) -> Self
    where
        R: Request,
        F: Fn(R, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<R::Reply, Failure>> + Send + 'static,
    {
        self.on_deferred(move |request, responder: Responder<R>| {
            handler(request, responder.context.clone()).map(|result| responder.respond(result))
        })
    }

    /// Handles requests of one type through a [`Responder`], which can reply after the handler has
    /// returned, or forward.
    pub fn on_deferred<R, F, Fut>(mut self, handler: F) -> Self
    where
        R: Request,
        F: Fn(R, Responder<R>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        let call = move |context: Context, outcome: oneshot::Sender<Outcome>| match context.envelope().body()
        {
            Ok(request) => handler(request, Responder { context, outcome, request: PhantomData }).boxed(),
            Err(error) => async { _ = outcome.send(Outcome::Answer(Err(error))) }.boxed(),
        };
        self.handlers.push((R::NAME, Box::new(call)));
        self
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: Vec<_> = self.handlers.iter().map(|(name, _)| name).collect();
        f.debug_struct("Service").field("name", &self.name).field("types", &types).finish()
    }
}

/// The right to answer one request, from any task or thread. Dropped unused, it gives the caller
/// [`NoReply`](crate::ErrorKind::NoReply).
#[must_use = "the caller waits for a reply"]
pub struct Responder<R> {
    context: Context,
    outcome: oneshot::Sender<Outcome>,
    request: PhantomData<fn(R)>,
}

impl<R: Request> Responder<R> {
    /// Where the request comes from.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Gives the caller its reply.
    pub fn reply(self, reply: R::Reply) {
        self.respond(Ok(reply));
    }

    /// Gives the caller an error.
    pub fn fail(self, failure: impl Into<Failure>) {
        self.respond(Err(failure.into()));
    }

    /// Passes the request on with its caller, deadline and trace. The reply goes straight to the
    /// caller, who no longer depends on this node. A request can be forwarded 8 times.
    pub fn forward(self, to: impl Into<Address>) {
        let _ = self.outcome.send(Outcome::Forward(to.into()));
    }

    fn respond(self, result: Result<R::Reply, Failure>) {
        let answer = result.map_err(Error::remote).and_then(|reply| {
            to_json(&reply).map_err(|error| error.context(format_args!("the reply to a {}", R::NAME)))
        });
        let _ = self.outcome.send(Outcome::Answer(answer));
    }
}

impl<R> fmt::Debug for Responder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Responder").field(self.context.envelope()).finish()
    }
}

pub(super) struct Registered {
    pub handlers: HashMap<&'static str, Handler>,
    pub slots: Semaphore,
}

#[derive(Default)]
pub(crate) struct Registry(RwLock<HashMap<String, Arc<Registered>>>);

impl Registry {
    pub(super) fn get(&self, name: &str) -> Option<Arc<Registered>> {
        self.0.read().get(name).cloned()
    }

    /// Handlers may hold handles of the bus, which would otherwise never be freed.
    pub fn clear(&self) {
        let services = std::mem::take(&mut *self.0.write());
        drop(services);
    }
}

impl Bus {
    /// Offers a service from this node. Once this returns, any node can call it.
    ///
    /// If it fails, the service is not offered. If the future is dropped, it is.
    pub async fn register(&self, service: Service) -> Result<(), Error> {
        let (node, Service { name, concurrency, handlers: listed }) = (&self.node, service);
        node.check_open()?;
        names::check("service name", &name)?;
        within("concurrency", concurrency, 1..=65_536)?;
        let mut handlers = HashMap::new();
        for (message_type, handler) in listed {
            names::check("message type", message_type)?;
            if handlers.insert(message_type, handler).is_some() {
                return Err(Error::invalid(format!("service {name} has two handlers for {message_type}")));
            }
        }
        {
            let mut services = node.services.0.write();
            if services.contains_key(&name) {
                return Err(Error::invalid(format!("this node already offers service {name}")));
            }
            if services.len() >= MAX_SERVICES {
                return Err(Error::invalid(format!("a node offers at most {MAX_SERVICES} services")));
            }
            services
                .insert(name.clone(), Arc::new(Registered { handlers, slots: Semaphore::new(concurrency) }));
            node.presence.set_offered(&name, true);
        }
        presence::catch_up(node).await.inspect_err(|_| drop(self.withdraw(&name)))
    }

    /// Stops offering a service, and returns whether this node did offer it. Requests that it has
    /// taken are finished; those still on their way go to another node if their address allows.
    ///
    /// The service is withdrawn even if the future is dropped, or the other nodes cannot be told yet.
    pub async fn unregister(&self, service: &str) -> Result<bool, Error> {
        match self.withdraw(service) {
            Some(_) => presence::catch_up(&self.node).await.map(|()| true),
            None => Ok(false),
        }
    }

    fn withdraw(&self, service: &str) -> Option<Arc<Registered>> {
        let mut services = self.node.services.0.write();
        self.node.presence.set_offered(service, false);
        services.remove(service)
    }
}
