//! Nodes that are killed, frozen, replaced or cut off.

use std::process::Stdio;
use std::time::{Duration, Instant};

use liftmq_bus::{Address, Bus, ErrorKind, Responder, Service};
use liftmq_tests::*;

use crate::rig::*;
use crate::services::holding;

behaviour!(a_node_is_killed_mid_call);
behaviour!([mock] a_restarted_node_ends_its_predecessors_calls, a_node_that_is_cut_off_owns_nothing, one_silent_broker_kills_nobody);
behaviour!([mock] a_send_that_must_go_again_waits_for_room);

const LEASE: Duration = Duration::from_secs(4);
/// Beyond the lease, for a starved machine. The calls' own time-out is an hour.
const SLACK: Duration = Duration::from_secs(4);
const VICTIM: &str = "LIFTMQ_BUS_VICTIM";

fn without_hurry(address: Address) -> Address {
    address.timeout(Duration::from_secs(3600))
}

/// Takes requests and jobs, says so, and never finishes one.
async fn be_the_victim(name_server: &str, name: &str) {
    let bus = patient(name_server, name, "vms", "victim").lease(LEASE).start().await.unwrap();
    async fn hang<T>(bus: &Bus, what: String) -> T {
        bus.fire("/taken", &what).await.unwrap();
        std::future::pending().await
    }
    let _worker =
        bus.consume(|Ask(text), context| async move { hang(context.bus(), text).await }).await.unwrap();
    let service = Service::new("vm").on(|Ask(text), context| async move { hang(context.bus(), text).await });
    bus.register(service).await.unwrap();
    std::future::pending().await
}

async fn a_node_is_killed_mid_call(cluster: Cluster) {
    if let Ok(place) = std::env::var(VICTIM) {
        let (name_server, name) = place.split_once(' ').unwrap();
        be_the_victim(name_server, name).await;
    }
    let (rig, taken, done) = (Rig::new(&cluster), Seen::new(), Seen::new());
    let (api, heir) = tokio::join!(rig.node("api", "api"), rig.node("vms", "heir"));
    let mut command = Process::command(std::env::current_exe().unwrap());
    command.args(["--exact", "deaths::a_node_is_killed_mid_call::mock"]).stdout(Stdio::null());
    let mut victim = Process::spawn(command.env(VICTIM, format!("{} {}", rig.address, rig.name)));
    let forwarder = Service::new("front")
        .on_deferred(|_: Ask, responder: Responder<Ask>| async { responder.forward("vm") });
    heir.register(forwarder).await.unwrap();
    let taking = taken.clone();
    api.listen("/taken", move |event| taking.note(event.data::<String>().unwrap())).unwrap().detach();
    await_offers(&api, "vm", 1).await;

    api.send(Address::owner("vm", "vm-1"), &ask("send")).await.unwrap();
    api.produce(&ask("job")).await.unwrap();
    let kill = async {
        taken.becomes(&["call", "forwarded", "send", "job"]).await;
        victim.kill().await;
        Instant::now()
    };
    let call = async |service, text| api.call(without_hurry(Address::any(service)), &ask(text)).await;
    let (direct, forwarded, killed_at) = tokio::join!(call("vm", "call"), call("front", "forwarded"), kill);
    assert!(killed_at.elapsed() < LEASE + SLACK, "{:?}", killed_at.elapsed());
    assert_fails(direct, ErrorKind::NodeDied, "node victim");
    assert_fails(forwarded, ErrorKind::NodeDied, "node victim");
    assert_eq!((api.owner("vm", "vm-1"), api.nodes().len(), api.waiting_calls().len()), (None, 2, 0));
    assert_fails(api.call(Address::node("vm", "victim"), &ask("")).await, ErrorKind::NoSuchNode, "victim");

    let (serving, working) = (done.clone(), done.clone());
    let service = Service::new("vm").on(move |Ask(text), _| {
        serving.push(&*text);
        async { Ok(text) }
    });
    heir.register(service).await.unwrap();
    let work = move |Ask(text), _| {
        working.push(text);
        async { Ok(()) }
    };
    heir.consume(work).await.unwrap().detach();
    done.becomes(&["send", "job"]).await;
}

async fn a_restarted_node_ends_its_predecessors_calls(cluster: Cluster) {
    let (rig, held) = (Rig::new(&cluster), Seen::new());
    let (api, old) = tokio::join!(rig.node("api", "api"), rig.node("vms", "host"));
    old.register(holding("vm", &held)).await.unwrap();
    let restart = async { (held.next().await, rig.node("vms", "host").await) };
    let request = ask("");
    let (result, (_responder, new)) = tokio::join!(api.call(without_hurry("vm".into()), &request), restart);
    assert_fails(result, ErrorKind::NodeDied, "node host");

    new.register(who("vm")).await.unwrap();
    assert_eq!(api.call(Address::node("vm", "host"), &request).await.unwrap(), "host");
    assert_eq!(held.count(), 0);
}

async fn a_send_that_must_go_again_waits_for_room(cluster: Cluster) {
    let (rig, held) = (Rig::new(&cluster), Seen::new());
    let (api, old) =
        tokio::join!(rig.builder("api", "api").max_waiting_calls(1).start(), rig.node("vms", "host"));
    let api = api.unwrap();
    old.register(holding("vm", &held)).await.unwrap();
    api.register(holding("busy", &held)).await.unwrap();
    api.send("vm", &ask("sent")).await.unwrap();
    let _unanswered = held.next().await;

    let new = rig.node("vms", "host").await;
    await_offers(&api, "vm", 0).await;
    assert_fails(api.call("vm", &ask("")).await, ErrorKind::NoSuchService, "vm");
    api.call_then(Address::local("busy"), &ask(""), drop);
    let in_the_way = held.next().await;
    new.register(holding("vm", &held)).await.unwrap();
    stays("the send waits", Duration::from_secs(1), async || held.count() == 0).await;
    in_the_way.reply(String::new());
    assert_eq!(held.next().await.context().envelope().json(), r#""sent""#);
}

async fn a_node_that_is_cut_off_owns_nothing(cluster: Cluster) {
    let (rig, net, held) = (Rig::new(&cluster), cluster.interpose().await, Seen::new());
    let lonely = patient(&net.address(), &rig.name, "vms", "lonely").lease(LEASE).send_timeout(LEASE);
    let (lonely, other) =
        tokio::try_join!(lonely.start(), rig.builder("vms", "other").lease(LEASE).start()).unwrap();
    lonely.register(who("vm")).await.unwrap();
    other.register(holding("slow", &held)).await.unwrap();

    let brokers = [net.broker(BROKER_A), net.broker(BROKER_B)];
    let cut = async {
        let responder = held.next().await;
        brokers.iter().for_each(Server::silence);
        responder
    };
    let request = ask("");
    let (result, _responder) = tokio::join!(lonely.call(without_hurry("slow".into()), &request), cut);
    assert_fails(result, ErrorKind::Transport, "lost touch with node other");
    for node in [&lonely, &other] {
        eventually_eq("the owner", None::<String>, async || node.owner("vm", "vm-1")).await;
    }
    assert_fails(lonely.call("vm", &request).await, ErrorKind::Transport, "--presence");
    assert_eq!(lonely.call(Address::local("vm"), &request).await.unwrap(), "lonely");

    brokers.iter().for_each(Server::resume);
    await_offers(&other, "vm", 1).await;
    assert_eq!(other.call("vm", &request).await.unwrap(), "lonely");
}

async fn one_silent_broker_kills_nobody(cluster: Cluster) {
    let rig = Rig::new(&cluster);
    let node = |name| rig.builder("vms", name).lease(LEASE).send_timeout(LEASE).start();
    let (a, b) = tokio::try_join!(node("a"), node("b")).unwrap();
    b.register(who("vm")).await.unwrap();
    await_offers(&a, "vm", 1).await;
    cluster.mock().broker(BROKER_A).silence();
    stays("both nodes live", LEASE + Duration::from_secs(1), async || a.nodes().len() + b.nodes().len() == 4)
        .await;
    let seen = Seen::new();
    let noting = seen.clone();
    let _listener =
        b.listen("/{number}", move |event| noting.note(event.variable("number").unwrap())).unwrap();
    for number in 0..8 {
        assert_eq!(a.call("vm", &ask("")).await.unwrap(), "b");
        a.fire(&format!("/{number}"), &()).await.unwrap();
    }
    seen.becomes(&Vec::from_iter(0..8)).await;
}
