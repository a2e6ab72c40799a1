//! Lite and priority topics, on both wires.

use std::collections::BTreeSet;
use std::time::Duration;

use liftmq_remoting::grpc::{self, ClientType, LiteAction, SyncLite, status};
use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::lite_action::{ADD, REMOVE, REMOVE_ALL, REPLACE};
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::pop::{Checkpoint, lite_leases};
use liftmq_remoting::protocol::properties::key;
use liftmq_remoting::protocol::{Record, java, names};
use liftmq_remoting::transport::parse_reply;
use liftmq_tests::grpc::{BareClient, ack, consumer_settings, message, poll, resource, system, text};
use liftmq_tests::*;

use crate::wire::*;

behaviour!([mock, apache5]
    a_priority_chooses_the_queue_and_the_highest_is_popped_first,
    a_lite_topic_is_an_ordered_queue_for_its_subscribers,
    lite_requests_are_refused_with_the_cause,
    lite_messages_are_retried_in_place_and_dead_lettered_on_request,
    a_lite_topics_first_message_can_be_dead_lettered_only_as_a_copy,
    a_broker_keeps_only_the_subscriptions_that_hash_to_it,
    events_beyond_a_clients_limit_wait_for_a_search,
    an_exclusive_group_moves_a_lite_topic_to_its_latest_subscriber,
    lite_topics_work_through_a_proxy,
    priorities_work_through_a_proxy,
);

const LONG: i64 = 600_000;
const EXCLUSIVE: (&str, &str) = ("lite.sub.model", "Exclusive");

/// A client of a lite group, on [`BROKER_A`].
struct Subscriber {
    line: Line,
    id: String,
}

/// A message, its checkpoint, and how often it came before.
type Leased = (Record, Checkpoint, i32);

fn bodies(leases: &[Leased]) -> Vec<&str> {
    leases.iter().map(|(record, ..)| str::from_utf8(record.body()).unwrap()).collect()
}

impl Subscriber {
    async fn new(cluster: &Cluster, brokers: &[&str], attributes: &[(&str, &str)]) -> Self {
        let mut line = Line::open(cluster).await;
        line.topic = cluster.unique("t");
        cluster
            .put_topic_with(&line.topic, brokers, 2, |put| put.attributes = "+message.type=LITE".into())
            .await;
        line.group = cluster.lite_group(&line.topic, attributes).await;
        Self { line, id: cluster.unique("client") }
    }

    fn another(&self) -> Self {
        Self { line: self.line.another(), id: self.line.cluster.unique("client") }
    }

    fn change(&self, action: &str, lite_topics: &[impl ToString]) -> SyncLiteTopics {
        let ((topic, group), client_id) = (self.line.names(), self.id.clone());
        let lite_topic_set = lite_topics.iter().map(ToString::to_string).collect();
        let subscription_set = vec![LiteChange {
            action: action.into(),
            client_id,
            group,
            topic,
            lite_topic_set,
            offset_option: None,
        }];
        SyncLiteTopics { changes: LiteChanges { subscription_set }, ..Default::default() }
    }

    async fn sync(&self, action: &str, lite_topics: &[impl ToString]) {
        self.line.ok(self.change(action, lite_topics)).await;
    }

    /// Returns once the lite topic has it.
    async fn send(&self, lite_topic: &str, body: &str) {
        let topic = names::lite_queue(&self.line.topic, lite_topic);
        let end =
            async || self.line.ok(GetMaxOffset { topic: topic.clone(), ..Default::default() }).await.offset;
        let (before, mut send) =
            (end().await, self.line.message(body.to_owned(), &[(key::LITE_TOPIC, lite_topic)]));
        send.queue_id = Some(1);
        self.line.ok(send).await;
        eventually_eq("the lite topic's end", before + 1, end).await;
    }

    fn pop(&self, max_messages: i32) -> PopLite {
        let ((topic, group), client_id) = (self.line.names(), self.id.clone());
        PopLite {
            client_id,
            group,
            topic,
            max_messages,
            invisible_time: LONG,
            poll_time: 300,
            ..Default::default()
        }
    }

    async fn try_pop(&self, request: &PopLite) -> Vec<Leased> {
        match parse_reply::<PopLite>(&self.line.exchange(request.to_request()).await) {
            Err(error) if error.code() == Some(POLLING_TIMEOUT) => Vec::new(),
            reply => lite_leases(&reply.unwrap(), BROKER_A).unwrap(),
        }
    }

    async fn pop_some(&self, request: PopLite) -> Vec<Leased> {
        let some = async || Some(self.try_pop(&request).await).filter(|leases| !leases.is_empty());
        eventually_some("a pop finds messages", some).await
    }

    async fn assert_nothing_comes(&self) {
        assert_eq!(bodies(&self.try_pop(&self.pop(32)).await), [""; 0]);
    }

    fn ack(&self, (record, checkpoint, _): &Leased) -> Ack {
        let ((topic, group), lite_topic) =
            (self.line.names(), record.property(key::LITE_TOPIC).unwrap().into());
        Ack {
            group,
            topic,
            lite_topic,
            offset: checkpoint.offset,
            checkpoint: checkpoint.to_string(),
            ..Ack::default()
        }
    }

    fn dead_letter(&self, (record, ..): &Leased) -> SendBack {
        let ((origin_topic, group), commit_log_offset) = (self.line.names(), record.commit_log_offset());
        let max_reconsume_times = Some(0);
        SendBack {
            group,
            origin_topic,
            commit_log_offset,
            delay_level: -1,
            max_reconsume_times,
            ..SendBack::default()
        }
    }

    async fn hide(&self, lease: &Leased, invisible_time: i64, suspend: Option<bool>) {
        let Ack { group, topic, lite_topic, offset, checkpoint, .. } = self.ack(lease);
        let rest = ChangeInvisibleTime::default();
        self.line
            .ok(ChangeInvisibleTime {
                group,
                topic,
                lite_topic,
                offset,
                checkpoint,
                invisible_time,
                suspend,
                ..rest
            })
            .await;
    }
}

async fn a_priority_chooses_the_queue_and_the_highest_is_popped_first(cluster: Cluster) {
    let mut line = Line::open(&cluster).await;
    line.topic = cluster.topic_of("PRIORITY", 4).await;
    for (priority, queue_id) in [("0", 0), ("2", 2), ("9", 3), ("1", 1), ("3", 3)] {
        assert_eq!(line.ok(line.message(priority, &[(key::PRIORITY, priority)])).await.queue_id, queue_id);
    }
    // An order key comes first, and the priority is dropped.
    line.ok(line.message("keyed", &[(key::PRIORITY, "3"), (key::ORDER_KEY, "k")])).await;
    let stored = cluster.await_stored(&line.topic, 6).await;
    let keyed = stored.iter().find(|message| message.text() == "keyed").unwrap();
    assert_eq!((keyed.queue.queue_id, keyed.record.property(key::PRIORITY)), (0, None));

    let (topic, group) = line.names();
    let pop = Pop { topic, group, queue_id: -1, max_messages: 2, invisible_time: LONG, ..Pop::default() };
    for expected in [["9", "3"], ["2", "1"], ["0", "keyed"]] {
        assert_eq!(texts(&line.ok(pop.clone()).await.records), expected);
    }
}

async fn a_lite_topic_is_an_ordered_queue_for_its_subscribers(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A], &[]).await;
    for (lite_topic, body) in [("other", "unread"), ("chat", "early"), ("chat", "second"), ("chat", "third")]
    {
        client.send(lite_topic, body).await;
    }
    client.assert_nothing_comes().await;
    client.sync(ADD, &["chat", "mail"]).await;
    let first = client.pop_some(client.pop(2)).await;
    assert_eq!(bodies(&first), ["early", "second"]);
    let (record, checkpoint, _) = &first[1];
    assert_eq!((record.topic(), record.queue_id(), record.queue_offset()), (&*client.line.topic, 1, 2));
    assert_eq!((checkpoint.queue_id, checkpoint.offset), (0, 1));

    // Only the lite topic is blocked, and until all of the pop is acknowledged.
    client.line.ok(client.ack(&first[1])).await;
    client.send("mail", "letter").await;
    let letter = client.pop_some(client.pop(32)).await;
    assert_eq!(bodies(&letter), ["letter"]);
    let held = client.pop_some(PopLite { poll_time: 20_000, ..client.pop(32) });
    let (third, ()) = tokio::join!(held, client.line.ok(client.ack(&first[0])));
    assert_eq!(bodies(&third), ["third"]);
    let (topic, group) = (names::lite_queue(&client.line.topic, "chat"), client.line.group.clone());
    assert_eq!(client.line.ok(QueryOffset { group, topic, ..Default::default() }).await.offset, 2);

    client.line.ok(client.ack(&third[0])).await;
    client.line.ok(client.ack(&letter[0])).await;
    for (action, lite_topics) in [(REMOVE, &["chat"][..]), (REPLACE, &["mail"]), (REMOVE_ALL, &[])] {
        client.assert_nothing_comes().await;
        client.sync(action, lite_topics).await;
        client.send("chat", action).await;
        client.assert_nothing_comes().await;
        client.sync(REPLACE, &["chat"]).await;
        let missed = client.pop_some(client.pop(32)).await;
        assert_eq!(bodies(&missed), [action]);
        client.line.ok(client.ack(&missed[0])).await;
    }
}

async fn lite_requests_are_refused_with_the_cause(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A], &[]).await;
    let (line, normal) = (&client.line, cluster.topic(1).await);
    let cases = [
        ("no subscription", client.pop(1), POLLING_TIMEOUT),
        ("too many", client.pop(33), INVALID_PARAMETER),
        ("no topic", PopLite { topic: "absent".into(), ..client.pop(1) }, TOPIC_NOT_EXIST),
        ("a normal topic", PopLite { topic: normal, ..client.pop(1) }, INVALID_PARAMETER),
        ("an unbound group", PopLite { group: cluster.group(), ..client.pop(1) }, INVALID_PARAMETER),
    ];
    assert_codes(line, cases).await;

    let unbound = Subscriber { line: line.another(), id: cluster.unique("client") };
    let mut of_group = unbound.change(ADD, &["chat"]);
    of_group.changes.subscription_set[0].group = cluster.group();
    let (mut disabled, group) = (of_group.clone(), cluster.group());
    cluster.put_group_with(&group, |config| config.consume_enable = Some(false)).await;
    disabled.changes.subscription_set[0].group = group;
    let cases = [
        ("no change", SyncLiteTopics::default(), ILLEGAL_OPERATION),
        ("a disabled group", disabled, ILLEGAL_OPERATION),
        ("an unbound group", of_group, SUCCESS),
    ];
    assert_codes(line, cases).await;
    assert_codes(
        line,
        [(
            "an unbound group",
            FindLiteBacklog { group: cluster.group(), client_id: unbound.id },
            INVALID_PARAMETER,
        )],
    )
    .await;

    client.sync(ADD, &["chat"]).await;
    client.send("chat", "hello").await;
    let valid = client.ack(&client.pop_some(client.pop(1)).await[0]);
    let cases = [
        ("an unbound group", Ack { group: cluster.group(), ..valid.clone() }, INVALID_PARAMETER),
        ("the record's queue", Ack { queue_id: 1, ..valid.clone() }, INVALID_PARAMETER),
        ("no message", Ack { offset: 2, ..valid.clone() }, NO_MESSAGE),
        ("valid", valid.clone(), SUCCESS),
        ("again", valid, SUCCESS),
    ];
    assert_codes(line, cases).await;
}

async fn lite_messages_are_retried_in_place_and_dead_lettered_on_request(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A], &[]).await;
    let counts = |leases: &[Leased]| Vec::from_iter(leases.iter().map(|(.., count)| *count));
    client.send("chat", "poison").await;
    client.sync(ADD, &["chat"]).await;
    assert_eq!(counts(&client.pop_some(PopLite { invisible_time: 300, ..client.pop(32) }).await), [0]);
    let mut leases = client.pop_some(client.pop(32)).await;
    assert_eq!(counts(&leases), [1]);
    for (suspend, count) in [(None, 2), (Some(true), 2)] {
        client.hide(&leases[0], 100, suspend).await;
        leases = client.pop_some(client.pop(32)).await;
        assert_eq!(counts(&leases), [count]);
    }
    // A new message in the same reply hides the counts of all.
    client.send("chat", "next").await;
    client.hide(&leases[0], 100, None).await;
    let leases = client.pop_some(client.pop(32)).await;
    assert_eq!((bodies(&leases), counts(&leases)), (vec!["poison", "next"], vec![0, 0]));

    client.line.ok(client.dead_letter(&leases[1])).await;
    let dead_letters = cluster.await_stored(&names::dead_letter_topic(&client.line.group), 1).await;
    assert_eq!(dead_letters[0].record.property(key::LITE_TOPIC), Some("chat"));
    for lease in &leases {
        client.line.ok(client.ack(lease)).await;
    }
    client.assert_nothing_comes().await;
}

async fn a_lite_topics_first_message_can_be_dead_lettered_only_as_a_copy(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A], &[]).await;
    let (line, dead_letters) = (&client.line, names::dead_letter_topic(&client.line.group));
    client.sync(ADD, &["chat"]).await;
    client.send("chat", "poison").await;
    let poison = client.pop_some(client.pop(32)).await.remove(0);
    line.ok(SendMessage { topic: dead_letters, ..line.message("poison", &[(key::LITE_TOPIC, "chat")]) })
        .await;
    line.ok(client.ack(&poison)).await;
    client.send("chat", "next").await;
    let next = client.pop_some(client.pop(32)).await;
    assert_eq!(bodies(&next), ["next"]);
    line.ok(client.ack(&next[0])).await;

    // Apache lists that dead letter in the lite topic, where it displaces the next message and cannot be acknowledged.
    let code = line.code(client.dead_letter(&poison)).await;
    if cluster.target().is_mock() {
        assert_eq!(code, MESSAGE_ILLEGAL);
    } else {
        assert_eq!(bodies(&client.pop_some(client.pop(32)).await), ["poison"]);
    }
}

async fn a_broker_keeps_only_the_subscriptions_that_hash_to_it(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A, BROKER_B], &[]).await;
    let queues = cluster.queues(&client.line.topic).await;
    let owner = |name: &String| &queues[java::consistent_hash(name, queues.len())].broker_name;
    let name_on =
        |broker| (0..).map(|number| format!("chat-{number}")).find(|name| owner(name) == broker).unwrap();
    let both = [name_on(BROKER_A), name_on(BROKER_B)];
    client.sync(ADD, &both).await;
    client.send(&both[1], "misplaced").await;
    client.send(&both[0], "placed").await;
    assert_eq!(bodies(&client.pop_some(client.pop(32)).await), ["placed"]);
    client.assert_nothing_comes().await;
    // Now that the broker has the lite topic, it takes the subscription.
    client.sync(REPLACE, &both).await;
    assert_eq!(bodies(&client.pop_some(client.pop(32)).await), ["misplaced"]);
}

async fn events_beyond_a_clients_limit_wait_for_a_search(cluster: Cluster) {
    let client = Subscriber::new(&cluster, &[BROKER_A], &[("lite.sub.client.max.event.cnt", "10")]).await;
    let lite_topics = Vec::from_iter((0..25).map(|number| format!("chat-{number}")));
    for name in &lite_topics {
        client.send(name, name).await;
    }
    client.sync(ADD, &lite_topics).await;
    let mut seen = BTreeSet::new();
    let mut take = async || {
        let leases = client.pop_some(client.pop(32)).await;
        seen.extend(bodies(&leases).into_iter().map(String::from));
        for lease in &leases {
            client.line.ok(client.ack(lease)).await;
        }
        leases.len()
    };
    assert_eq!(take().await, 10);
    // This also uses up the events that the acknowledgements raised.
    client.assert_nothing_comes().await;
    client.line.ok(FindLiteBacklog { group: client.line.group.clone(), client_id: client.id.clone() }).await;
    assert_eq!(take().await, 10);
    // The broker searches by itself too.
    let mut rest = 0;
    while rest < 5 {
        rest += take().await;
    }
    assert_eq!(seen, lite_topics.into_iter().collect());
}

async fn an_exclusive_group_moves_a_lite_topic_to_its_latest_subscriber(cluster: Cluster) {
    let first = Subscriber::new(&cluster, &[BROKER_A], &[EXCLUSIVE]).await;
    let second = first.another();
    first.sync(ADD, &["chat"]).await;
    // The second time, it is told that it has lost the lite topic to itself, and keeps it.
    for loser in [&first, &second] {
        second.sync(ADD, &["chat"]).await;
        let notice = LiteTopicTaken::read(&loser.line.next_request(LiteTopicTaken::CODE).await).unwrap();
        assert_eq!((&*notice.lite_topic, &notice.client_id), ("chat", &loser.id));
        if std::ptr::eq(loser, &first) {
            // Otherwise 5.5.0 takes the second for a client with no subscription left, and forgets it.
            second.sync(ADD, &["mail"]).await;
        }
    }
    first.send("chat", "hello").await;
    first.assert_nothing_comes().await;
    assert_eq!(bodies(&second.pop_some(second.pop(32)).await), ["hello"]);
}

async fn lite_topics_work_through_a_proxy(cluster: Cluster) {
    let (topic, client) =
        (cluster.topic_of("LITE", 2).await, BareClient::connect(&cluster.grpc_address()).await);
    let group = cluster.lite_group(&topic, &[EXCLUSIVE, ("lite.sub.client.quota", "5")]).await;
    let settings = |kind| consumer_settings(kind, &group, &topic);
    let invalid_argument = Some(3);
    assert_eq!(client.try_announce(settings(ClientType::PushConsumer)).await.err(), Some(invalid_argument));
    let (mut telemetry, answer) = client.announce(settings(ClientType::LitePushConsumer)).await;
    assert_eq!(answer.subscription.unwrap().lite_subscription_quota, Some(5));

    let add = |lite_topics: Vec<String>| SyncLite {
        action: LiteAction::PartialAdd as i32,
        topic: resource(&topic),
        group: resource(&group),
        lite_topics,
        ..SyncLite::default()
    };
    let many = |count| Vec::from_iter((0..count).map(|number| format!("chat-{number}")));
    assert_eq!(client.status(&add(many(306))).await, status::LITE_SUBSCRIPTION_QUOTA);
    assert_eq!(client.status(&add(vec!["a.b".into()])).await, status::ILLEGAL_LITE_TOPIC);
    let unbound = SyncLite { group: resource(&cluster.group()), ..add(many(1)) };
    assert_eq!(client.status(&unbound).await, status::ILLEGAL_TOPIC);
    client.ok(&add(many(305))).await;

    let queues = cluster.queues(&topic).await;
    let broker = &queues[java::consistent_hash("chat-7", queues.len())].broker_name;
    let one = grpc::Receive { batch_size: 1, ..poll(&group, &topic, broker, Duration::from_secs(600)) };
    for body in ["first", "second"] {
        client.send([message(&topic, body, |own| own.lite_topic = Some("chat-7".into()))]).await;
    }
    for (offset, body) in (0..).zip(["first", "second"]) {
        let got = client.receive_all(&one, 1).await;
        let own = system(&got[0]);
        assert_eq!(
            (text(&got[0]), own.lite_topic(), own.queue_offset(), own.delivery_attempt()),
            (body, "chat-7", offset, 1)
        );
        assert_eq!(Vec::from_iter(got[0].user_properties.keys()), [key::LITE_QUEUE]);
        assert_eq!(client.receive(&one).await, []);
        client.ok(&ack(&group, &topic, &got)).await;
    }

    client.another().ok(&add(vec!["chat-7".into()])).await;
    assert_eq!(telemetry.command().await.unsubscribe_lite.unwrap().lite_topic, "chat-7");
}

async fn priorities_work_through_a_proxy(cluster: Cluster) {
    let (topic, group) = (cluster.unique("t"), cluster.group());
    cluster
        .put_topic_with(&topic, &[BROKER_A], 4, |put| put.attributes = "+message.type=PRIORITY".into())
        .await;
    let client = BareClient::connect(&cluster.grpc_address()).await;
    for priority in [1, 0, 7, 2] {
        client.send([message(&topic, "job", |own| own.priority = Some(priority))]).await;
    }
    let without = grpc::SendMessage { messages: vec![message(&topic, "job", |_| {})] };
    assert_eq!(client.status(&without).await, status::WRONG_MESSAGE_TYPE);
    cluster.await_stored(&topic, 4).await;

    let _telemetry = client.announce(consumer_settings(ClientType::SimpleConsumer, &group, &topic)).await;
    let got = client.receive_all(&poll(&group, &topic, BROKER_A, Duration::from_secs(600)), 4).await;
    assert_eq!(Vec::from_iter(got.iter().map(|job| system(job).priority())), [7, 2, 1, 0]);
}
