//! Services as the application describes them, and the verbs that offer and call them.

use std::fmt;
use std::marker::PhantomData;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;

use super::{Bus, Context};
use crate::model::{Error, Failure, Request, Result, to_json, within};
use crate::services::{self, Address, Limits, Outcome, WaitingCall};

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
    limits: Limits,
    handlers: Vec<(&'static str, Handler)>,
}

impl Service {
    /// A service with no handlers yet.
    pub fn new(name: impl Into<String>) -> Self {
        let limits = Limits { concurrency: 256, max_backlog_bytes: 16 * 1024 * 1024 };
        Self { name: name.into(), limits, handlers: Vec::new() }
    }

    /// Sets how many of its handlers run at once on this node, up to 65,536. Default: 256.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.limits.concurrency = concurrency;
        self
    }

    /// Limits the requests that wait on this node for one of its handlers. Beyond that, callers get
    /// [`Busy`](crate::ErrorKind::Busy), and sends wait on the brokers. Default: 16 MiB.
    pub fn max_backlog_bytes(mut self, bytes: usize) -> Self {
        self.limits.max_backlog_bytes = bytes;
        self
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

impl Bus {
    /// Offers a service from this node. Once this returns, any node can call it.
    ///
    /// If it fails, the service is not offered. If the future is dropped, it is.
    pub async fn register(&self, service: Service) -> Result<(), Error> {
        let bind = |(message_type, handler): (_, Handler)| {
            let bus = self.borrowed();
            let bound = move |request, outcome| handler(Context::new(&bus, request, 1), outcome);
            (message_type, Box::new(bound) as services::Handler)
        };
        let handlers = service.handlers.into_iter().map(bind).collect();
        self.node.services.register(service.name, service.limits, handlers).await
    }

    /// Stops offering a service, and returns whether this node did offer it. Requests that it has
    /// taken are finished; those still on their way go to another node if their address allows.
    ///
    /// The service is withdrawn even if the future is dropped, or the other nodes cannot be told yet.
    pub async fn unregister(&self, service: &str) -> Result<bool, Error> {
        self.node.services.unregister(service).await
    }

    /// Sends a request to a [`Service`](crate::Service), and waits for the reply, an error or the time-out.
    ///
    /// Dropping the future ends the call here. The handler may still run until the time-out.
    pub async fn call<R: Request>(&self, to: impl Into<Address>, request: &R) -> Result<R::Reply, Error> {
        self.node.services.prepare_call(to.into(), request)?.call::<R>().await
    }

    /// Like [`call`](Self::call), but returns at once. `callback` gets the result exactly once, on a task
    /// of its own and within the request's trace.
    pub fn call_then<R: Request>(
        &self,
        to: impl Into<Address>,
        request: &R,
        callback: impl FnOnce(Result<R::Reply, Error>) + Send + 'static,
    ) {
        let outgoing = self.node.services.prepare_call(to.into(), request);
        let trace = outgoing.as_ref().map(|outgoing| outgoing.trace().clone()).unwrap_or_default();
        let call = async move { outgoing?.call::<R>().await };
        self.node.transport.tasks.spawn_detached(trace.scope(async move { callback(call.await) }));
    }

    /// Makes these calls, at most `parallelism` at a time, and returns their results in order. Each
    /// call's time-out runs from its own start.
    ///
    /// Dropping the future ends the calls under way, and starts no more.
    pub fn call_all<R: Request, A: Into<Address>, I: IntoIterator<Item = (A, R)>>(
        &self,
        calls: I,
        parallelism: usize,
    ) -> impl Future<Output = Vec<Result<R::Reply, Error>>> + Send + use<R, A, I> {
        let services = self.node.services.clone();
        let call = move |to, request: R| {
            within("parallelism", parallelism, 1..=usize::MAX)?;
            services.prepare_call(to, &request)
        };
        // Collected first, so that the caller's iterator need not be `Send`.
        let calls: Vec<(Address, R)> = calls.into_iter().map(|(to, request)| (to.into(), request)).collect();
        let start = move |(index, (to, request))| {
            let outgoing = call(to, request);
            async move { (index, async { outgoing?.call::<R>().await }.await) }
        };
        // Unordered, so that one slow call does not keep the others' places empty.
        let running = stream::iter(calls).enumerate().map(start).buffer_unordered(parallelism.max(1));
        running.collect().map(|mut results: Vec<(usize, _)>| {
            results.sort_unstable_by_key(|(index, _)| *index);
            results.into_iter().map(|(_, result)| result).collect()
        })
    }

    /// Sends a request and waits for no reply, only for a broker to store it.
    ///
    /// If its node dies before handling it, this node sends it again, for up to 15 minutes or the
    /// address's time-out. What must also outlive its sender is a [job](Self::produce).
    pub async fn send<R: Request>(&self, to: impl Into<Address>, request: &R) -> Result<(), Error> {
        self.node.services.send(to.into(), request).await
    }

    /// This node's calls that have no reply yet, oldest first.
    pub fn waiting_calls(&self) -> Vec<WaitingCall> {
        self.node.services.waiting.list()
    }

    /// The name of the node that [`Address::owner`] picks just now, if any offers the service.
    pub fn owner(&self, service: &str, id: &str) -> Option<String> {
        self.node.presence.view().owner(service, id).map(|peer| peer.origin.node.to_string())
    }
}
