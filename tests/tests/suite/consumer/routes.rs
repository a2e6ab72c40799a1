//! A handler for each topic and tag.

use std::future::ready;

use liftmq::{Filter, Message, Router};

use super::handlers::{Batches, send_keyed};
use super::*;

on_every_kind!(
    each_route_gets_its_own_messages_and_makes_its_subscription,
    a_message_with_no_route_is_reported_and_dead_lettered,
    a_fallback_gets_every_other_tag,
    a_key_keeps_its_order_across_routes,
);
behaviour!(a_retry_finds_its_route, a_second_handler_is_warned_of);

async fn each_route_gets_its_own_messages_and_makes_its_subscription(cluster: Cluster, kind: Kind) {
    let (stage, other) = (Stage::with(&cluster, NOTHING).await, cluster.topic_on(&[BROKER_A], 1).await);
    let ([amounts, rows, rest], batches) = (<[Seen; 3]>::default(), Batches::default());
    let (parsed, producer) = (amounts.clone(), started(cluster.producer()).await);
    for (topic, tag, body) in [
        (&stage.topic, "created", "17"),
        (&stage.topic, "unwanted", "no"),
        (&stage.topic, "paid", "paid"),
        (&stage.topic, "refunded", "refunded"),
        (&other, "click", "1"),
        (&other, "paid", "elsewhere"),
        (&other, "click", "2"),
    ] {
        producer.send(Message::new(topic, body).tag(tag)).await.unwrap();
    }
    let router = Router::new()
        .json(&stage.topic, "created", move |amount: u32, message: Received| {
            parsed.note(&message.with_reconsume_times(amount));
            ready(Ok(()))
        })
        .route(&stage.topic, "paid || refunded", stage.seen.accepting())
        .route(&other, "*", rest.accepting())
        .batch(&other, "click", 2, NEVER, batches.then(rows.accepting()));
    let _consumer = start!(stage, kind, |builder| builder.router(router));
    assert_eq!(stage.seen.await_sorted(2).await, ["paid", "refunded"]);
    assert_eq!((rows.await_sorted(2).await, batches.sizes()), (texts(1..3), vec![2]));
    assert_eq!(rest.await_texts(1).await, ["elsewhere"]);
    assert_eq!((amounts.await_texts(1).await.len(), amounts.all()[0].reconsume_times()), (1, 17));
    assert_eq!(stage.events.count(|event| matches!(event, Event::MessageFailed { .. })), 0);
}

async fn a_message_with_no_route_is_reported_and_dead_lettered(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["new1", "known1"]).await;
    let router = Router::new().route(&stage.topic, "known", stage.seen.accepting());
    let _consumer =
        start!(stage, kind, |builder| builder.subscribe(&stage.topic, "*").max_retries(0).router(router));
    stage.await_report("with tag new; add one, or a fallback").await;
    assert_eq!(stage.dead_letters(1).await[0].text(), "new1");
    assert_eq!(stage.seen.await_texts(1).await, ["known1"]);
}

async fn a_fallback_gets_every_other_tag(cluster: Cluster, kind: Kind) {
    let (stage, rest) = (Stage::with(&cluster, ["untagged"]).await, Seen::default());
    send_keyed(&stage, ["new1", "known1"]).await;
    let router =
        Router::new().route(&stage.topic, "known", stage.seen.accepting()).fallback(rest.accepting());
    let _consumer = start!(stage, kind, |builder| builder.router(router));
    assert_eq!(rest.await_sorted(2).await, ["new1", "untagged"]);
    assert_eq!(stage.seen.await_texts(1).await, ["known1"]);
}

async fn a_key_keeps_its_order_across_routes(cluster: Cluster, kind: Kind) {
    let stage = Stage::with(&cluster, NOTHING).await;
    let bodies = ["row1", "row2", "single3", "row4", "single5"];
    send_keyed(&stage, bodies).await;
    // A batch that holds up another route's message leaves without waiting.
    let router = Router::new()
        .batch(&stage.topic, "row", 100, NEVER, Batches::default().then(stage.seen.accepting()))
        .route(&stage.topic, "single", stage.seen.accepting());
    let _consumer = start!(stage, kind, |builder| builder.orderly_by(|_| Some(1)).router(router));
    assert_eq!(stage.seen.await_texts(5).await, bodies);
}

async fn a_retry_finds_its_route(cluster: Cluster) {
    let stage = Stage::with(&cluster, NOTHING).await;
    send_keyed(&stage, ["a1"]).await;
    let handler = stage.seen.then(|message| {
        ready(if message.reconsume_times() == 0 { Err(Reject::after(Duration::ZERO)) } else { Ok(()) })
    });
    let _consumer =
        start!(stage, Kind::Push, |builder| builder.router(Router::new().route(&stage.topic, "a", handler)));
    stage.seen.await_texts(2).await;
    assert!(stage.seen.all()[1].queue().topic().starts_with("%RETRY%"));
}

async fn a_second_handler_is_warned_of(cluster: Cluster) {
    let (stage, last) = (Stage::with(&cluster, ["A"]).await, Seen::default());
    let _consumer =
        stage.push().subscribe(cluster.topic(1).await, "*").handler(last.accepting()).started().await;
    stage.await_report("use a `Router`").await;
    assert_eq!((last.await_texts(1).await, stage.seen.count()), (vec!["A".to_owned()], 0));
}

#[test]
fn routes_that_clash_fail_the_build() {
    let route = |router: Router, filter: Filter| router.route("orders", filter, |_| ready(Ok(())));
    let builder = || PushConsumer::builder("billing").name_server("127.0.0.1:1");
    let with = |filters: &[Filter]| builder().router(filters.iter().cloned().fold(Router::new(), route));
    let sql = || Filter::sql("amount > 1");
    for (builder, phrase) in [
        (with(&[]), "has no route"),
        (with(&["a || b".into(), "b".into()]), "topic orders has two routes for tag b"),
        (with(&["*".into(), "".into()]), "two routes for `*`"),
        (with(&["||".into()]), "names no tag"),
        (with(&["a".into(), sql()]), "must be its only one"),
        (with(&[sql(), "a".into()]), "must be its only one"),
        (with(&[sql()]).subscribe("orders", "*"), "both an SQL92 route and a subscription"),
        (with(&["a".into()]).handler(|_| ready(Ok(()))), "not both"),
    ] {
        assert_mentions(&builder.build().unwrap_err(), &[phrase]);
    }
    with(&["a".into()]).router(route(Router::new(), "*".into())).build().unwrap();
}
