//! Interceptors, and the two that come with the bus.

use std::io::{self, Write};

use liftmq_bus::{AuditLog, BoxError, Envelope, ErrorKind, Model, Permissions, Service, Stage};
use liftmq_tests::*;
use serde_json::Value;

use crate::rig::*;

behaviour!(permissions_are_checked_and_all_traffic_audited);
behaviour!([mock] an_interceptor_amends_or_stops_at_each_stage);

/// Adds the stage to the message's text, or stops a message whose text starts with the stage.
fn mark(stage: Stage, envelope: &mut Envelope) -> Result<(), BoxError> {
    if envelope.error().is_some() {
        return Ok(());
    }
    let text: String = envelope.body()?;
    assert_ne!(text, "panic");
    if text.starts_with(&format!("{stage:?}")) {
        return Err("it asked for it".into());
    }
    Ok(envelope.set_body(&format!("{text} {stage:?}"))?)
}

async fn an_interceptor_amends_or_stops_at_each_stage(cluster: Cluster) {
    let (rig, seen) = (Rig::new(&cluster), Seen::new());
    let stamp = |stage, envelope: &mut Envelope| {
        if stage == Stage::Send {
            envelope.set_header("tenant", "acme\n\u{1}");
        }
        Ok(())
    };
    let node = |name| rig.builder("vms", name).interceptor(stamp).interceptor_for::<Ask>(mark).start();
    let (api, host) = tokio::try_join!(node("api"), node("host")).unwrap();
    let service = Service::new("vm")
        .on(|Ask(text), _| async { Ok(text) })
        .on(|Other(text), context| async move { Ok(text + context.envelope().header("tenant").unwrap()) });
    host.register(service).await.unwrap();

    assert_eq!(api.call("vm", &ask("text")).await.unwrap(), "text Send Delivery Reply");
    assert_eq!(api.call("vm", &Other("for ".into())).await.unwrap(), "for acme\n\u{1}");
    for stage in ["Send", "Delivery", "Reply"] {
        assert_fails(
            api.call("vm", &ask(stage)).await,
            ErrorKind::Stopped,
            &format!("at {stage}: it asked for it"),
        );
    }
    assert_fails(api.call("vm", &ask("panic")).await, ErrorKind::Stopped, "panicked");
    assert_fails(api.produce(&ask("Send")).await, ErrorKind::Stopped, "at Send");
    assert_fails(api.publish(&ask("Publish")).await, ErrorKind::Stopped, "at Publish");

    let hearing = seen.clone();
    let _listener = host.on_broadcast(move |Ask(text), _| hearing.note(text)).unwrap();
    assert_fails(host.broadcast(&ask("Publish")).await, ErrorKind::Stopped, "at Publish");
    host.broadcast(&ask("Delivery")).await.unwrap();
    api.broadcast(&ask("news")).await.unwrap();
    seen.becomes(&["news Publish Delivery"]).await;

    let full =
        rig.builder("api", "full").interceptor(AuditLog::new(io::Cursor::new([0; 8]))).start().await.unwrap();
    assert_fails(full.fire("/a", &()).await, ErrorKind::Stopped, "the audit log cannot be written");
}

struct Lines(Seen);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        assert_eq!(line.iter().position(|byte| *byte == b'\n'), Some(line.len() - 1));
        let entry: Value = serde_json::from_slice(line)?;
        let words = ["stage", "model", "app", "target", "body"].map(|key| entry[key].as_str().unwrap_or("-"));
        self.0.push(words.join(" ") + if entry["stopped"].is_string() { " stopped" } else { "" });
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn permissions_are_checked_and_all_traffic_audited(cluster: Cluster) {
    let (rig, lines) = (Rig::new(&cluster), Seen::new());
    let permissions = (|| {
        let permissions = Permissions::new().allow("api", Model::Request, "vm")?;
        permissions.allow("vms", Model::Event, "/vm/**")?.allow("*", Model::Broadcast, "*")
    })();
    let (permissions, audit) = (permissions.unwrap(), AuditLog::new(Lines(lines.clone())).with_bodies());
    let guarded =
        |app| rig.builder(app, app).interceptor(permissions.clone()).interceptor(audit.clone()).start();
    let (api, host, guest) =
        tokio::try_join!(guarded("api"), guarded("vms"), rig.builder("guest", "guest").start()).unwrap();
    host.register(who("vm")).await.unwrap();
    let worker = host.consume(|_: Ask, _| async { unreachable!("no job is permitted") }).await.unwrap();

    assert_eq!(api.call("vm", &ask("a\nb")).await.unwrap(), "vms");
    assert_fails(
        api.call("dns", &ask("c")).await,
        ErrorKind::Stopped,
        "api has no permission for Request dns",
    );
    assert_fails(guest.call("vm", &ask("d")).await, ErrorKind::Stopped, "at Delivery");
    host.fire("/vm/1", "e").await.unwrap();
    assert_fails(host.fire("/host/1", "f").await, ErrorKind::Stopped, "/host/1");
    api.broadcast(&ask("g")).await.unwrap();
    guest.produce(&ask("h")).await.unwrap();
    cluster.await_stored(&format!("%DLQ%{}", worker.group()), 1).await;

    let expected = [
        "send request api vm a\nb",
        "delivery request api vm a\nb",
        "reply reply vms vm vms",
        "send request api dns c stopped",
        "delivery request guest vm d stopped",
        "reply reply vms vm -",
        "publish event vms /vm/1 e",
        "publish event vms /host/1 f stopped",
        "publish broadcast api test.Ask g",
        "delivery job guest test.Ask h stopped",
    ];
    assert_eq!(lines.all(), expected);
    assert_fails(Permissions::new().allow("api", Model::Event, "vm"), ErrorKind::InvalidInput, "pattern");
}
