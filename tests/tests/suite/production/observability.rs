use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use liftmq::{Event, Message, Received, Reject, Verdict};
use liftmq_remoting::protocol::code;
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use opentelemetry::trace::{FutureExt, SpanKind, TraceContextExt, Tracer};
use opentelemetry::{Context, global};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use parking_lot::Mutex;
use serde_json::{Value, json};

behaviour!(
    trace_records_are_flushed_by_shutdown,
    a_stuck_or_missing_trace_topic_delays_no_send,
    statistics_and_metrics_count_what_happened,
    a_send_has_a_span_at_debug_level,
    a_handler_runs_inside_a_consume_span,
    trace_context_travels_from_sender_to_handler,
);
behaviour!([apache] apaches_decoder_reads_our_trace_records);

async fn apaches_decoder_reads_our_trace_records(cluster: Cluster) {
    let (topic, group, java) = (cluster.topic(1).await, cluster.group(), cluster.java());
    let producer = patient(&group, cluster.name_server()).trace(true);
    let producer = started(producer.transaction_checker(|_| async { Ok(Verdict::NotYet) })).await;
    let _inbox = Inbox::start(reader(&group, cluster.name_server(), &topic).trace(true)).await;
    let receipt =
        producer.send(Message::new(&topic, "paid").tag("flaky").key("o-17").key("eu")).await.unwrap();
    let transaction = producer.begin(Message::new(&topic, "no keys")).await.unwrap();
    let half_id = transaction.id().to_owned();
    transaction.commit().await.unwrap();

    let tools = java.producer(json!({})).await;
    let records = async |id: &str, count| {
        let all = async || Some(tools.trace(id).await).filter(|records| records.len() >= count);
        eventually_some("the trace records are there", all).await
    };
    let assert_has = |records: &[Value], wanted: Value| {
        let matches =
            |record: &Value| wanted.as_object().unwrap().iter().all(|(name, value)| record[name] == *value);
        assert!(records.iter().any(matches), "no {wanted} in {records:#?}");
    };
    let plain = records(receipt.id(), 5).await;
    let host = cluster.broker_address(receipt.queue().broker()).await;
    for wanted in [
        json!({ "type": "Pub", "group": group, "topic": topic, "tag": "flaky", "keys": "o-17 eu", "success": true,
            "body_length": 4, "msg_type": "Normal_Msg", "offset_msg_id": receipt.offset_id(), "store_host": host }),
        json!({ "type": "SubBefore", "group": group, "retry_times": 0, "keys": "o-17 eu" }),
        json!({ "type": "SubBefore", "retry_times": 1 }),
        json!({ "type": "SubAfter", "success": false, "context_code": 4 }),
        json!({ "type": "SubAfter", "success": true, "context_code": 0, "group": group }),
    ] {
        assert_has(&plain, wanted);
    }
    for before in plain.iter().filter(|record| record["type"] == "SubBefore") {
        let success = before["retry_times"] == 1;
        assert_has(
            &plain,
            json!({ "type": "SubAfter", "request_id": before["request_id"], "success": success }),
        );
    }
    let half = records(&half_id, 4).await;
    assert_has(&half, json!({ "type": "Pub", "msg_type": "Trans_Msg_Half" }));
    assert_has(&half, json!({ "type": "EndTransaction", "topic": topic, "transaction_state": "commit" }));
}

async fn trace_records_are_flushed_by_shutdown(cluster: Cluster) {
    let (topic, traces) = (cluster.topic(1).await, cluster.topic(1).await);
    let producer = started(cluster.producer().trace_topic(&traces)).await;
    let receipts = send_all(&producer, numbered(&topic, 0..50)).await;
    producer.shutdown().await.unwrap();

    let carriers = cluster.await_stored(&traces, 1).await;
    for receipt in receipts {
        let carrier =
            carriers.iter().find(|carrier| carrier.property("KEYS").unwrap().contains(receipt.id()));
        assert!(carrier.unwrap().text().contains(receipt.offset_id().unwrap()));
    }
}

async fn a_stuck_or_missing_trace_topic_delays_no_send(cluster: Cluster) {
    let (topic, traces, net) = (cluster.topic(1).await, cluster.topic(1).await, cluster.interpose().await);
    let stuck = net.on(SENDS).topic(&traces).swallow();
    let producer = started(net.producer().trace_topic(&traces).max_pending_messages(4)).await;
    producer.send(Message::new(&topic, "first")).await.unwrap();
    stuck.await_hits(1).await;
    send_all(&producer, numbered(&topic, 0..50)).await;
    producer.shutdown().await.unwrap();
    assert_eq!(stuck.hits(), 1);

    let (events, missing) = (Events::default(), cluster.unique("t"));
    let producer = started(cluster.producer().trace_topic(&missing).on_event(events.listener())).await;
    producer.send(Message::new(&topic, "x")).await.unwrap();
    let is_loss = |event: &Event| event.to_string().contains(&format!("{missing} were dropped"));
    events.await_one("the loss is reported", is_loss).await;
}

async fn statistics_and_metrics_count_what_happened(cluster: Cluster) {
    let recorder = DebuggingRecorder::new();
    // Instruments belong to the recorder of the thread that starts the service.
    let _local = metrics::set_default_local_recorder(&recorder);
    let (topic, net) = (cluster.topic(1).await, cluster.interpose().await);
    let producer = started(net.producer().topic(&topic)).await;
    let inbox = Inbox::start(cluster.reader(&topic)).await;
    net.on(SENDS).times(1).answer(code::SYSTEM_BUSY);
    for message in [Message::new(&topic, "12345"), Message::new(&topic, "678").tag("flaky")] {
        producer.send(message).await.unwrap();
    }
    producer.send(Message::new(&topic, "")).await.unwrap_err();
    let held = net.on(SENDS).hold_request();
    let _pending = producer.send_async(Message::new(&topic, "held")).await.unwrap();
    held.await_hits(1).await;

    let sent = producer.stats();
    assert_eq!((sent.sent_messages(), sent.sent_bytes(), sent.failed_messages()), (2, 8, 1));
    assert_eq!(
        (sent.requests(), sent.failed_requests()),
        (net.requests(SENDS).len() as u64 - 1, sent.requests() - 2)
    );
    assert!(sent.pending_messages() == 1 && sent.pending_bytes() > 4);
    eventually_eq("handled and failed", (2, 1), async || {
        let consumed = inbox.consumer.stats();
        (consumed.handled_messages(), consumed.failed_deliveries())
    })
    .await;

    let mut exported = BTreeMap::<String, f64>::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        *exported.entry(key.key().name().to_owned()).or_default() += match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.len() as f64,
        };
    }
    for (name, expected) in [
        ("liftmq_sent_messages_total", 2.0),
        ("liftmq_sent_bytes_total", 8.0),
        ("liftmq_failed_messages_total", 1.0),
        ("liftmq_pending_messages", 1.0),
        ("liftmq_send_duration_seconds", 2.0),
        ("liftmq_handled_messages_total", 2.0),
        ("liftmq_failed_deliveries_total", 1.0),
    ] {
        assert_eq!(exported.get(name), Some(&expected), "{name} in {exported:?}");
    }
}

#[derive(Clone, Default)]
struct Captured(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Captured {
    /// Captures this thread's events and closing spans, while the result is kept.
    fn install(&self) -> impl Sized + use<> {
        let writer = self.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .with_ansi(false)
            .with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE)
            .with_writer(move || writer.clone());
        // With a single subscriber, tracing caches what the first thread to reach a span thinks of it.
        let second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        (tracing::subscriber::set_default(subscriber.finish()), second)
    }

    async fn await_line(&self, phrases: &[&str]) {
        let has_all = |line: &str| phrases.iter().all(|phrase| line.contains(phrase));
        let what = format!("a line has {phrases:?}");
        eventually(&what, async || String::from_utf8_lossy(&self.0.lock()).lines().any(has_all)).await;
    }
}

async fn a_send_has_a_span_at_debug_level(cluster: Cluster) {
    let (topic, captured) = (cluster.topic(1).await, Captured::default());
    let _local = captured.install();
    let producer = started(cluster.producer()).await;
    let receipt = producer.send(Message::new(&topic, "paid")).await.unwrap();
    producer.send(Message::new(&topic, "")).await.unwrap_err();

    captured.await_line(&[receipt.id(), &receipt.queue().to_string()]).await;
    captured.await_line(&["the body is empty"]).await;
}

async fn a_handler_runs_inside_a_consume_span(cluster: Cluster) {
    let (topic, group) = (cluster.topic(1).await, cluster.group());
    let receipt = started(cluster.producer()).await.send(Message::new(&topic, "paid")).await.unwrap();
    let builder =
        reader(&group, cluster.name_server(), &topic).orderly().retry_delay(Duration::from_millis(5));
    // The subscriber belongs to one thread, so the handler has to run there.
    on_own_runtime(async move || {
        let captured = Captured::default();
        let _local = captured.install();
        let handler = |message: Received| async move {
            tokio::task::yield_now().await;
            tracing::info!("billing it");
            if message.reconsume_times() == 0 { Err(Reject::retry()) } else { Ok(()) }
        };
        let consumer = builder.handler(handler).build().unwrap();
        consumer.start().await.unwrap();
        let queue = receipt.queue().to_string();
        captured.await_line(&["consume{", &group, receipt.id(), &queue, "billing it"]).await;
        captured.await_line(&["consume{", "reconsume_times=0", "handled=false", "close"]).await;
        captured.await_line(&["consume{", "reconsume_times=1", "handled=true", "close"]).await;
        consumer.shutdown().await.unwrap();
    })
    .await;
}

async fn trace_context_travels_from_sender_to_handler(cluster: Cluster) {
    static EXPORTER: std::sync::LazyLock<InMemorySpanExporter> = std::sync::LazyLock::new(|| {
        let exporter = InMemorySpanExporter::default();
        global::set_tracer_provider(
            SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build(),
        );
        global::set_text_map_propagator(TraceContextPropagator::new());
        exporter
    });
    let (exporter, topic) = (&*EXPORTER, cluster.topic(1).await);
    let handler = |_: Received| async {
        tokio::task::yield_now().await;
        global::tracer("test").in_span("bill", |_| Ok(()))
    };
    let consumer = cluster.reader(&topic).opentelemetry(true).handler(handler).build().unwrap();
    consumer.start().await.unwrap();
    let producer = started(cluster.producer().opentelemetry(true)).await;
    let checkout = Context::current_with_span(global::tracer("test").start("checkout"));
    let root = checkout.span().span_context().clone();
    let receipt = producer.send(Message::new(&topic, "paid").tag("eu")).with_context(checkout).await.unwrap();

    let span = async |name: String| {
        let is_it = |span: &SpanData| span.name == name && span.span_context.trace_id() == root.trace_id();
        eventually_some(&name, async || exporter.get_finished_spans().unwrap().into_iter().find(is_it)).await
    };
    let (send, process) = (span(format!("send {topic}")).await, span(format!("process {topic}")).await);
    assert_eq!((&send.span_kind, send.parent_span_id), (&SpanKind::Producer, root.span_id()));
    assert_eq!(
        (&process.span_kind, process.parent_span_id),
        (&SpanKind::Consumer, send.span_context.span_id())
    );
    assert_eq!(span("bill".into()).await.parent_span_id, process.span_context.span_id());
    for span in [&send, &process] {
        let attribute =
            |name| span.attributes.iter().find(|pair| pair.key.as_str() == name).unwrap().value.as_str();
        assert_eq!(attribute("messaging.system"), "rocketmq");
        assert_eq!(attribute("messaging.destination.name"), topic);
        assert_eq!(attribute("messaging.message.id"), receipt.id());
        assert_eq!(attribute("messaging.rocketmq.message.tag"), "eu");
    }
    let traceparent = format!("00-{}-{}-01", root.trace_id(), send.span_context.span_id());
    assert_eq!(cluster.stored(&topic).await[0].property("traceparent"), Some(&*traceparent));
}
