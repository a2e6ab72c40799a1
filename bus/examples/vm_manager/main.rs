//! A small VM manager on three nodes: an API, and two hosts of which one crashes.
//!
//! `cargo run -p liftmq-bus --example vm_manager` uses the cluster in `NAMESRV_ADDR`, or else an
//! embedded one.

mod host;
mod messages;
mod receiver;

use std::collections::BTreeSet;
use std::future::ready;
use std::time::{Duration, Instant};

use host::Host;
use liftmq_bus::webhooks::{DestinationPolicy, NewWebhook, Query, WebhookSettings};
use liftmq_bus::{
    Address, AuditLog, BoxError, Bus, Context, Envelope, Error, ErrorKind, Event, Model, Permissions, Stage,
    Trace,
};
use liftmq_nameserver_mock::MockCluster;
use messages::*;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

const LEASE: Duration = Duration::from_secs(3);
const VMS: [&str; 6] = ["vm-1", "vm-2", "vm-3", "vm-4", "vm-5", "vm-6"];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (name_server, _embedded) = match std::env::var("NAMESRV_ADDR") {
        Ok(addresses) => (addresses, None),
        Err(_) => MockCluster::start().await.map(|mock| (mock.name_server(), Some(mock)))?,
    };
    let folder = tempfile::tempdir()?;
    let audit_file = folder.path().join("audit.jsonl");
    let audit = AuditLog::new(std::fs::File::create(&audit_file)?);
    let permissions = Permissions::new()
        .allow("api", Model::Request, "vm")?
        .allow("api", Model::Job, "BackUp")?
        .allow("api", Model::Broadcast, "*")?
        .allow("compute", Model::Publication, "VmStarted")?
        .allow("*", Model::Event, "**")?;
    let name = format!("vms-{}", std::process::id());
    let node = |app: &str, node: &str| {
        let builder = Bus::builder(app).name_server(&name_server).name(&name).node(node).lease(LEASE);
        builder.interceptor(permissions.clone()).interceptor(audit.clone())
    };
    let webhooks = WebhookSettings::new(rand::random::<[u8; 32]>())
        .file(folder.path().join("webhooks.json"))
        .policy(DestinationPolicy::new().allow("127.0.0.1")?);

    let api =
        node("api", "api-1").interceptor_for::<StartVm>(needs_a_user).webhooks(webhooks).start().await?;
    let (first, second) =
        (Host::start(node("compute", "host-1")).await?, Host::start(node("compute", "host-2")).await?);
    let as_ada = Trace::with_id("demo").with("user", "ada");
    as_ada.clone().scope(start_vms(&api)).await?;
    refusals(&api, &as_ada).await;
    jobs_and_broadcasts(&api).await?;
    notify_a_webhook(&api).await?;
    as_ada.scope(survive_a_crash(&api, second)).await?;

    println!("\nStatistics of api-1");
    for (name, stats) in api.stats().iter().filter(|(_, stats)| stats.calls > 0) {
        println!(
            "  {name}: {} calls, {} failed, median {:?}",
            stats.calls, stats.failed_calls, stats.median_latency
        );
    }
    tokio::try_join!(api.shutdown(), first.bus.shutdown())?;
    println!("  The audit log has {} lines", std::fs::read_to_string(audit_file)?.lines().count());
    Ok(())
}

fn needs_a_user(stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError> {
    match envelope.trace().field("user") {
        None if stage == Stage::Send => Err("nobody is signed in".into()),
        _ => Ok(()),
    }
}

/// The events that match, for as long as the listener is kept.
fn events(bus: &Bus, pattern: &str) -> Result<(liftmq_bus::Listener, mpsc::UnboundedReceiver<Event>), Error> {
    let (heard, events) = mpsc::unbounded_channel();
    Ok((
        bus.listen(pattern, move |event| {
            let _ = heard.send(event);
            ready(())
        })?,
        events,
    ))
}

async fn next<T>(items: &mut mpsc::UnboundedReceiver<T>) -> Result<T, BoxError> {
    Ok(tokio::time::timeout(Duration::from_secs(60), items.recv()).await?.ok_or("the listener has ended")?)
}

fn start(vm: &str) -> StartVm {
    StartVm { vm: vm.to_owned() }
}

async fn start_vms(api: &Bus) -> Result<(), BoxError> {
    println!("Starting VMs, three at a time");
    let (_listener, mut states) = events(api, "/vm/{vm}/state")?;
    let (bill, mut bills) = mpsc::unbounded_channel();
    let billing = api
        .subscribe(move |started: VmStarted, _: Context| ready(bill.send(started.vm).map_err(Into::into)))
        .await?;

    for (vm, host) in VMS.iter().zip(api.call_all(VMS.map(|vm| ("vm", start(vm))), 3).await) {
        println!("  reply: {vm} is on {}", host?);
    }
    for _ in VMS {
        let event = next(&mut states).await?;
        let (vm, user) =
            (event.variable("vm").unwrap_or("?"), event.context().envelope().trace().field("user"));
        assert_eq!(user, Some("ada"));
        println!("  event: {vm} is {}, says {}", event.data::<String>()?, event.origin().node());
    }
    let mut billed = BTreeSet::new();
    while billed.len() < VMS.len() {
        billed.insert(next(&mut bills).await?);
    }
    println!("  publications: billing has {billed:?}");
    Ok(billing.stop().await?)
}

async fn refusals(api: &Bus, user: &Trace) {
    println!("\nCalls that fail");
    let request = start(VMS[0]);
    for (result, kind) in [
        (api.call("vm", &request).await, ErrorKind::Stopped),
        (user.clone().scope(api.call("network", &request)).await, ErrorKind::Stopped),
        (user.clone().scope(api.call(Address::local("vm"), &request)).await, ErrorKind::NoSuchService),
        (user.clone().scope(api.call("vm", &request)).await, ErrorKind::Remote),
    ] {
        let error = result.expect_err("the call fails");
        assert_eq!(error.kind(), kind);
        println!("  {error:?}");
    }
}

async fn jobs_and_broadcasts(api: &Bus) -> Result<(), BoxError> {
    println!("\nA job, a broadcast and a send");
    let (_listener, mut heard) = events(api, "**")?;
    api.produce(&BackUp { vm: VMS[0].to_owned() }).await?;
    api.broadcast(&SetLogLevel("debug".to_owned())).await?;
    api.send(Address::node("vm", "host-1"), &TrimCaches).await?;
    // One from the job's second attempt, one from each host, and one from the send.
    for _ in 0..4 {
        let event = next(&mut heard).await?;
        println!("  {}: {} {}", event.origin().node(), event.path(), event.context().envelope().json());
    }
    Ok(())
}

async fn notify_a_webhook(api: &Bus) -> Result<(), BoxError> {
    println!("\nA webhook");
    let (server, webhooks) = (TcpListener::bind("127.0.0.1:0").await?, api.webhooks()?);
    let hook = NewWebhook::new(format!("http://{}/alerts", server.local_addr()?), "/alert/{level}");
    let hook = webhooks.create(hook.name("ops").secret(receiver::SECRET)).await?;
    assert_eq!(webhooks.query(&Query::new().name("ops")).await?, webhooks.list().await?);

    let first_alert = |event: Event| {
        event.stop_listening();
        println!("  fired here: {}", event.path());
        ready(())
    };
    api.listen_local("/alert/*", first_alert)?.detach();
    api.fire("/alert/warning", "host-2 has a failing disk").await?;
    let posted = receiver::receive(&server).await?;
    println!("  posted and signed: {} {}", posted["variables"], posted["data"]);
    assert!(webhooks.delete(&hook.id).await?);
    Ok(())
}

async fn survive_a_crash(api: &Bus, host: Host) -> Result<(), BoxError> {
    println!("\nhost-2 crashes in the middle of a call");
    let address = Address::node("vm", "host-2").timeout(Duration::from_secs(7200));
    let stranded = api.call(address.clone(), &ListVms).await?;
    let ((_listener, mut scrubbing), (done, scrubbed)) =
        (events(api, "/host/scrubbing")?, oneshot::channel());
    api.call_then(address, &ScrubDisks, |result| drop(done.send(result)));
    next(&mut scrubbing).await?;
    for call in api.waiting_calls() {
        println!("  waiting: {} on {}, in trace {}", call.message_type, call.node, call.trace_id);
    }

    let crashed = Instant::now();
    drop(host);
    let error = scrubbed.await?.expect_err("the call fails");
    assert_eq!(error.kind(), ErrorKind::NodeDied);
    println!("  after {:.1?}: {error:?}", crashed.elapsed());
    for vm in stranded {
        println!("  {vm} is now on {}", api.call(Address::owner("vm", &vm), &start(&vm)).await?);
    }
    assert_eq!(api.call("vm", &ListVms).await?, VMS);
    Ok(())
}
