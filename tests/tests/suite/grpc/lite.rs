//! Lite topics, on both wires.

use super::*;
use liftmq::{PushConsumer, PushConsumerBuilder};

/// Declares tests from `async fn name(cluster: Cluster, address: &str)`.
macro_rules! on_both_wires {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use super::*;

            async fn remoting(cluster: Cluster) {
                $name(cluster.clone(), cluster.name_server()).await;
            }

            async fn grpc(cluster: Cluster) {
                $name(cluster.clone(), &cluster.grpc_address()).await;
            }

            behaviour!([mock, apache5] remoting, grpc);
        }
    )+};
}

on_both_wires!(
    lite_topics_come_and_go_and_each_keeps_its_order,
    a_failing_lite_topic_holds_only_itself_until_its_dead_letter,
    one_consumer_reads_ten_thousand,
    an_exclusive_group_hands_a_lite_topic_over,
    what_is_received_and_not_acknowledged_comes_again,
    a_group_that_is_not_bound_to_the_topic_is_told_so,
);
behaviour!([mock, apache5]
    a_backlog_in_more_lite_topics_than_a_broker_keeps_ready_is_found,
    without_a_dead_letter_topic_a_first_message_stays_and_nothing_is_lost,
    an_acknowledgement_is_followed_by_one_search,
);
behaviour!([apache4] an_old_broker_has_no_lite_topics);

const NONE: [&str; 0] = [];

/// `attributes` are the group's, beyond its binding to the topic.
pub async fn lite_stage(cluster: &Cluster, attributes: &[(&str, &str)]) -> Stage {
    let stage = stage_of(cluster, "LITE").await;
    Stage { group: cluster.lite_group(&stage.topic, attributes).await, ..stage }
}

fn reader(stage: &Stage, address: &str, names: &[&str]) -> PushConsumerBuilder {
    let builder = grpc_push(&stage.group, address).subscribe_lite(&stage.topic, names.iter().copied());
    builder.on_event(stage.events.listener()).handler(stage.seen.accepting())
}

/// Each body's letters are its lite topic.
async fn send(stage: &Stage, address: &str, bodies: impl IntoIterator<Item = impl AsRef<str>>) {
    let message = |body: &str| {
        Message::new(&stage.topic, body.to_owned()).lite_topic(body.trim_end_matches(char::is_numeric))
    };
    let producer = started(patient(&stage.cluster.group(), address)).await;
    send_all(&producer, bodies.into_iter().map(|body| message(body.as_ref()))).await;
}

fn of(seen: &Seen, name: &str) -> Vec<String> {
    seen.all().iter().filter(|message| message.lite_topic() == Some(name)).map(text).collect()
}

/// Apache's broker now and then forgets a lite topic that an acknowledgement has freed.
async fn an_acknowledgement_is_followed_by_one_search(cluster: Cluster) {
    use liftmq_remoting::protocol::command::{Command, FindLiteBacklog, PopLite};
    let (stage, net) = (lite_stage(&cluster, &[]).await, cluster.interpose().await);
    let _consumer = reader(&stage, &net.address(), &["a"]).started().await;
    send(&stage, cluster.name_server(), ["a0"]).await;
    let count = |code| net.requests([code]).len();
    eventually("the broker is asked to search", async || count(FindLiteBacklog::CODE) > 0).await;
    let pops = count(PopLite::CODE);
    eventually("the consumer pops again", async || count(PopLite::CODE) > pops).await;
    assert_eq!((count(FindLiteBacklog::CODE), of(&stage.seen, "a")), (1, vec!["a0".to_owned()]));
}

async fn lite_topics_come_and_go_and_each_keeps_its_order(cluster: Cluster, address: &str) {
    let stage = lite_stage(&cluster, &[]).await;
    let consumer = reader(&stage, address, &["a", "b"]).started().await;
    let series = |name: &'static str| (0..50).map(move |number| format!("{name}{number}"));
    send(&stage, address, series("a").chain(series("b")).chain(series("c"))).await;
    stage.seen.await_texts(100).await;
    consumer.unsubscribe_lite(["a"]).await.unwrap();
    send(&stage, address, ["a50"]).await;
    consumer.subscribe_lite(["c"]).await.unwrap();
    stage.seen.await_texts(150).await;
    stays("nothing else comes", A_WHILE, async || stage.seen.count() == 150).await;
    for name in ["a", "b", "c"] {
        assert_eq!(of(&stage.seen, name), Vec::from_iter(series(name)));
    }
    assert!(stage.seen.all().iter().all(|message| text(message)[1..] == message.offset().to_string()));

    assert_mentions(&consumer.subscribe_lite(["a b"]).await.unwrap_err(), &["\"a b\" is not valid"]);
    assert_mentions(&consumer.subscribe("orders", "*").await.unwrap_err(), &["lite topics"]);
    consumer.shutdown().await.unwrap();
    let _successor = reader(&stage, address, &["a", "b", "c"]).started().await;
    assert_eq!(stage.seen.await_texts(151).await[150..], ["a50"]);
}

async fn a_failing_lite_topic_holds_only_itself_until_its_dead_letter(cluster: Cluster, address: &str) {
    let stage = lite_stage(&cluster, &[]).await;
    let letters = format!("%DLQ%{}", stage.group);
    cluster.put_topic(&letters, &[BROKER_A, BROKER_B], 1).await;
    let builder = reader(&stage, address, &["a", "b"]).max_retries(2).retry_delay(A_WHILE);
    let fails = |message: Received| {
        std::future::ready(if matches!(message.body(), b"a0" | b"a2") {
            Err(Reject::retry())
        } else {
            Ok(())
        })
    };
    let _consumer = builder.handler(stage.seen.then(fails)).started().await;
    // A lite topic's first message takes another way to the dead letters than the rest.
    send(&stage, address, ["a0", "b0"]).await;
    cluster.await_stored(&letters, 1).await;
    send(&stage, address, ["a1", "a2", "a3"]).await;
    assert_eq!(stage.seen.await_texts(9).await.last().unwrap(), "a3");
    assert_eq!(of(&stage.seen, "a"), ["a0", "a0", "a0", "a1", "a2", "a2", "a2", "a3"]);
    let mut found = Vec::from_iter(cluster.await_stored(&letters, 2).await.iter().map(Stored::text));
    found.sort();
    assert_eq!(found, ["a0", "a2"]);
    stays("no dead letter comes", A_WHILE, async || stage.seen.count() == 9).await;
}

async fn without_a_dead_letter_topic_a_first_message_stays_and_nothing_is_lost(cluster: Cluster) {
    let (stage, address) = (lite_stage(&cluster, &[]).await, &cluster.grpc_address());
    let builder = reader(&stage, address, &["a"]).max_retries(0);
    let _consumer = builder.handler(stage.seen.failing("a0", u32::MAX)).started().await;
    send(&stage, address, ["a0"]).await;
    let letters = format!("%DLQ%{}", stage.group);
    stage.await_report(&format!("needs topic {letters}")).await;
    send(&stage, address, ["a1"]).await;
    cluster.put_topic(&letters, &[BROKER_A], 1).await;
    stage.seen.await_body("a1").await;
    assert_eq!(cluster.await_stored(&letters, 1).await[0].text(), "a0");
}

/// By itself, the broker would take 10 s or more for each 100.
async fn a_backlog_in_more_lite_topics_than_a_broker_keeps_ready_is_found(cluster: Cluster) {
    let (stage, names) =
        (lite_stage(&cluster, &[]).await, || (0..1200).map(|number| format!("user-{number}-x")));
    send(&stage, cluster.name_server(), names()).await;
    let _consumer =
        reader(&stage, cluster.name_server(), &NONE).subscribe_lite(&stage.topic, names()).started().await;
    stage.seen.await_distinct(1200).await;
}

async fn one_consumer_reads_ten_thousand(cluster: Cluster, address: &str) {
    let stage = lite_stage(&cluster, &[("lite.sub.client.quota", "10000")]).await;
    let consumer = reader(&stage, address, &NONE).started().await;
    let name = |number| format!("user-{number}-x");
    consumer.subscribe_lite((0..10_000).map(name)).await.unwrap();
    // A broker makes a file for each lite topic that gets a message.
    send(&stage, address, (0..10_000).step_by(50).map(name)).await;
    stage.seen.await_distinct(200).await;
    let error = consumer.subscribe_lite((10_000..50_001).map(name)).await.unwrap_err();
    assert_mentions(&error, &["at most 50000"]);
    let beyond_quota = consumer.subscribe_lite(["one-more"]).await;
    assert_eq!(beyond_quota.is_err(), address.starts_with("grpc"), "only a proxy has a quota");
    consumer.shutdown().await.unwrap();
}

async fn an_exclusive_group_hands_a_lite_topic_over(cluster: Cluster, address: &str) {
    let (stage, second) = (lite_stage(&cluster, &[("lite.sub.model", "Exclusive")]).await, Seen::default());
    let _first = reader(&stage, address, &["a", "b"]).started().await;
    let _second = reader(&stage, address, &["a"]).handler(second.accepting()).started().await;
    stage.await_report("has taken lite topic a").await;
    send(&stage, address, ["a1", "b1", "a2"]).await;
    assert_eq!(
        (second.await_texts(2).await, stage.seen.await_texts(1).await),
        (vec!["a1".into(), "a2".into()], vec!["b1".into()])
    );
}

async fn what_is_received_and_not_acknowledged_comes_again(cluster: Cluster, address: &str) {
    let stage = lite_stage(&cluster, &[]).await;
    let builder = grpc_pop(&stage.group, address).subscribe_lite(&stage.topic, ["a"]);
    let consumer = builder.invisible_time(2 * INVISIBLE).started().await;
    send(&stage, address, ["a1"]).await;
    let next = async || {
        eventually_some("one comes", async || consumer.receive(1, A_WHILE).await.unwrap().pop()).await
    };
    next().await.postpone(A_WHILE).await.unwrap();
    send(&stage, address, ["a2"]).await;
    let again = next().await;
    assert_eq!((text(&again).as_str(), again.reconsume_times()), ("a1", 1));
    again.ack().await.unwrap();
    assert_eq!(text(&*next().await), "a2");
}

async fn a_group_that_is_not_bound_to_the_topic_is_told_so(cluster: Cluster, address: &str) {
    let stage = stage_of(&cluster, "LITE").await;
    // The start waits only a second for the refusal. One that comes later is reported.
    match reader(&stage, address, &["a"]).try_started().await {
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}"),
        Ok(_consumer) => stage.await_report("bind topic not match").await,
    }
}

async fn an_old_broker_has_no_lite_topics(cluster: Cluster) {
    let stage = Stage::new(&cluster, &[BROKER_A], 1).await;
    let error = reader(&stage, cluster.name_server(), &["a"]).try_started().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}

#[test]
fn settings_that_lite_topics_cannot_honour_fail_the_build() {
    let builder = || {
        let builder =
            PushConsumer::builder("chat").name_server("127.0.0.1:1").handler(Seen::default().accepting());
        builder.subscribe_lite("rooms", ["a"])
    };
    for (builder, phrase) in [
        (builder().broadcast(), "`broadcast` does not work with lite topics"),
        (builder().subscribe("orders", "*"), "no other topic"),
        (builder().subscribe("rooms", liftmq::Filter::sql("a > 1")), "no SQL92"),
        (builder().subscribe_lite("rooms", [""]), "is not valid"),
    ] {
        assert_mentions(&builder.build().unwrap_err(), &[phrase]);
    }
}
