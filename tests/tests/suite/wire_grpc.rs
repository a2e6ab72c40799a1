//! A proxy's exact answers on the gRPC wire, which the mock's proxy has to share.

use std::time::Duration;

use liftmq_remoting::grpc::status::*;
use liftmq_remoting::grpc::*;
use liftmq_remoting::protocol::{java, names, sys_flag};
use liftmq_tests::grpc::*;
use liftmq_tests::*;

behaviour!(
    [mock, apache5]
    routes_name_the_proxy_at_its_own_port,
    settings_come_back_with_limits_and_the_groups_policy,
    a_client_is_known_from_its_settings_until_it_terminates,
    calls_that_are_not_messages_end_with_grpcs_own_codes,
    sends_are_refused_with_the_cause,
    a_message_keeps_its_fields,
    several_messages_become_one_batch,
    a_message_group_is_placed_by_jump_hash,
    a_transaction_ends_once_and_is_otherwise_checked_back,
    a_timer_is_recalled,
    receives_are_refused_with_the_cause,
    one_poll_reads_up_to_32_from_all_of_a_brokers_queues,
    each_renewal_gives_a_new_handle,
    messages_past_the_groups_limit_are_dead_lettered,
    a_fifo_group_waits_for_each_acknowledgement,
    a_message_for_a_cancelled_poll_comes_again_uncounted,
    a_namespace_counts_only_within_a_name,
);

const SECOND: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(120);

async fn connect(cluster: &Cluster) -> BareClient {
    BareClient::connect(&cluster.grpc_address()).await
}

fn plain(topic: &str, body: &str) -> Message {
    message(topic, body, |_| {})
}

fn one(message: Message) -> SendMessage {
    SendMessage { messages: vec![message] }
}

/// A simple consumer of a topic on one broker.
struct Reader {
    client: BareClient,
    group: String,
    topic: String,
    _telemetry: Stream,
}

impl Reader {
    async fn new(cluster: &Cluster, group: String, topic: String) -> Self {
        let client = connect(cluster).await;
        let (_telemetry, _) =
            client.announce(consumer_settings(ClientType::SimpleConsumer, &group, &topic)).await;
        Self { client, group, topic, _telemetry }
    }

    async fn of_new_topic(cluster: &Cluster, queues: i32) -> Self {
        Self::new(cluster, cluster.group(), cluster.topic_on(&[BROKER_A], queues).await).await
    }

    fn poll(&self, invisible_time: Duration) -> Receive {
        poll(&self.group, &self.topic, BROKER_A, invisible_time)
    }

    async fn next(&self, invisible_time: Duration) -> Message {
        self.client.receive_all(&Receive { batch_size: 1, ..self.poll(invisible_time) }, 1).await.remove(0)
    }

    fn hide(&self, message: &Message, time: Duration) -> ChangeInvisible {
        ChangeInvisible {
            group: resource(&self.group),
            topic: resource(&self.topic),
            receipt_handle: system(message).receipt_handle().into(),
            invisible_time: duration(time),
            ..Default::default()
        }
    }
}

async fn routes_name_the_proxy_at_its_own_port(cluster: Cluster) {
    let (topic, relay) = (cluster.topic_of("FIFO", 2).await, cluster.grpc_relay());
    let client = BareClient::connect(&relay.address()).await;
    let at = |port| {
        let addresses = vec![Address { host: "gateway.test".into(), port }];
        Some(Endpoints { scheme: AddressScheme::DomainName as i32, addresses })
    };
    let query = |topic: &str| QueryRoute { topic: resource(topic), endpoints: at(1) };
    let own_port = cluster.grpc_address().rsplit(':').next().unwrap().parse().unwrap();

    let mut queues = Vec::new();
    for queue in client.ok(&query(&topic)).await.queues {
        assert_eq!(
            (queue.permission(), &*queue.accepted_types),
            (Permission::ReadWrite, &[MessageType::Fifo as i32][..])
        );
        let broker = queue.broker.unwrap();
        assert_eq!(broker.endpoints, at(own_port));
        queues.push((broker.name, queue.id));
    }
    queues.sort();
    assert_eq!(
        queues,
        [(BROKER_A, 0), (BROKER_A, 1), (BROKER_B, 0), (BROKER_B, 1)].map(|(at, id)| (at.into(), id))
    );
    for (topic, code) in [
        (&*cluster.unique("t"), TOPIC_NOT_FOUND),
        ("a b", ILLEGAL_TOPIC),
        (names::TRACE_TOPIC, ILLEGAL_TOPIC),
    ] {
        assert_eq!(client.status(&query(topic)).await, code, "{topic}");
    }

    for (fifo, expected) in [(false, &[-1, -1][..]), (true, &[0, 1, 0, 1])] {
        let group = resource(&cluster.group_with_retries(fifo, 1, SECOND).await);
        let reply = client.ok(&QueryAssignment { topic: resource(&topic), group, endpoints: at(1) }).await;
        assert_eq!(Vec::from_iter(reply.assignments.into_iter().map(|own| own.queue.unwrap().id)), expected);
    }
}

async fn settings_come_back_with_limits_and_the_groups_policy(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.topic(1).await);
    let (_, settings) = client.announce(producer_settings(&topic)).await;
    let publishing = settings.publishing.unwrap();
    assert_eq!((publishing.max_body_size, publishing.validate_message_type), (4 << 20, true));
    assert_eq!(settings.backoff_policy.unwrap().max_attempts, 3);

    let announced = async |group: &str| {
        let (_, settings) =
            client.another().announce(consumer_settings(ClientType::PushConsumer, group, &topic)).await;
        (settings.subscription.unwrap(), settings.backoff_policy.unwrap())
    };
    let (subscription, policy) = announced(&cluster.group()).await;
    let Subscription { fifo, receive_batch_size, long_polling_timeout, lite_subscription_quota, .. } =
        subscription;
    assert_eq!((fifo, receive_batch_size, lite_subscription_quota), (Some(false), Some(32), Some(2000)));
    assert_eq!(long_polling_timeout, duration(20 * SECOND));
    let delays = policy.customized.unwrap().next;
    assert_eq!((policy.max_attempts, delays.len(), delays[2].millis()), (17, 18, 10_000));

    let (subscription, policy) = announced(&cluster.group_with_retries(true, 2, 3 * SECOND).await).await;
    assert_eq!((subscription.fifo, policy.max_attempts), (Some(true), 3));
    assert_eq!(policy.customized.unwrap().next, [Time::from_millis(3000)]);

    let group = cluster.group();
    let exponential =
        serde_json::json!({ "type": "EXPONENTIAL", "exponentialRetryPolicy": { "initial": 70 } });
    cluster
        .put_group_with(&group, |config| drop(config.others.insert("groupRetryPolicy".into(), exponential)))
        .await;
    let (_, policy) = announced(&group).await;
    let ExponentialBackoff { initial, max, multiplier } = policy.exponential.unwrap();
    assert_eq!(
        (initial.unwrap().millis(), max.unwrap().seconds, multiplier, policy.customized),
        (70, 7200, 2.0, None)
    );
}

async fn a_client_is_known_from_its_settings_until_it_terminates(cluster: Cluster) {
    let (client, topic, group) = (connect(&cluster).await, cluster.topic(1).await, cluster.group());
    let (beat, notice) =
        (Heartbeat { group: resource(&group), client_type: 0 }, Terminate { group: resource(&group) });
    assert_eq!(client.with(header::CLIENT_ID, "").status(&beat).await, CLIENT_ID_REQUIRED);
    assert_eq!(client.status(&beat).await, UNKNOWN_CLIENT);

    let settings = consumer_settings(ClientType::SimpleConsumer, &group, &topic);
    let (mut telemetry, _) = client.announce(settings.clone()).await;
    assert_eq!(client.another().status(&beat).await, UNKNOWN_CLIENT);
    // The settings outlast their stream, and count on any connection.
    telemetry.finish();
    assert_eq!(telemetry.next::<TelemetryCommand>().await, Err(Some(0)));
    assert_eq!(client.status(&beat).await, OK);
    assert_eq!(client.status(&notice).await, OK);
    assert_eq!(client.status(&beat).await, UNKNOWN_CLIENT);

    let (invalid_argument, internal) = (Some(3), Some(13));
    for (client, settings, ending) in [
        (client.another(), Settings::default(), invalid_argument),
        (client.another(), producer_settings("a b"), invalid_argument),
        (client.another(), consumer_settings(ClientType::PushConsumer, "a b", &topic), invalid_argument),
        (client.another(), consumer_settings(ClientType::LitePushConsumer, &group, &topic), invalid_argument),
        (client.another(), consumer_settings(ClientType::PullConsumer, &group, &topic), internal),
        (client.another().with(header::LANGUAGE, "Rust"), settings, internal),
    ] {
        assert_eq!(client.try_announce(settings.clone()).await.err(), Some(ending), "{settings:?}");
    }
}

async fn calls_that_are_not_messages_end_with_grpcs_own_codes(cluster: Cluster) {
    let client = connect(&cluster).await;
    let (too_large, unimplemented, internal) = (8, 12, 13);
    let cases: [(_, &[u8], _); 4] = [
        ("/apache.rocketmq.v2.MessagingService/PullMessage", &[0; 5], unimplemented),
        ("/other.Service/Method", &[0; 5], unimplemented),
        (QueryRoute::PATH, &[], internal),
        (QueryRoute::PATH, &[0, 0x7f, 0, 0, 0], too_large),
    ];
    for (path, bytes, code) in cases {
        let ending = client.open(path, bytes.into(), true).await.next::<StatusReply>().await;
        // grpc-java may reset the stream for a size before it has written its status.
        assert!(
            ending == Err(Some(code)) || code == too_large && ending == Err(None),
            "{path} {bytes:?}: {ending:?}"
        );
    }
}

async fn sends_are_refused_with_the_cause(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.topic(1).await);
    let with = |amend: fn(&mut SystemProperties)| message(&topic, "body", amend);
    let with_properties = |count, name: &str, value: &str| {
        let names = (0..count).map(|index| if index == 0 { name.into() } else { format!("{name}{index}") });
        Message { user_properties: names.map(|name| (name, value.into())).collect(), ..plain(&topic, "body") }
    };
    let cases = [
        ("empty body", plain(&topic, ""), BODY_EMPTY),
        ("large body", plain(&topic, &"x".repeat((4 << 20) + 1)), BODY_TOO_LARGE),
        ("bad topic", plain("a b", "body"), ILLEGAL_TOPIC),
        ("missing topic", plain(&cluster.unique("t"), "body"), WRONG_MESSAGE_TYPE),
        ("129 properties", with_properties(129, "p", "v"), PROPERTIES_TOO_LARGE),
        ("long property", with_properties(1, "p", &"v".repeat(16 << 10)), PROPERTIES_TOO_LARGE),
        ("system property", with_properties(1, "DELAY", "1"), ILLEGAL_PROPERTY),
        ("line in a property", with_properties(1, "p", "a\nb"), ILLEGAL_PROPERTY),
        ("bar in a tag", with(|own| own.tag = Some("a|b".into())), ILLEGAL_TAG),
        ("blank key", with(|own| own.keys = vec![" ".into()]), ILLEGAL_KEY),
        ("no id", with(|own| own.message_id.clear()), ILLEGAL_MESSAGE_ID),
        ("long group", with(|own| own.message_group = Some("g".repeat(64))), ILLEGAL_MESSAGE_GROUP),
        ("dot in a lite topic", with(|own| own.lite_topic = Some("a.b".into())), ILLEGAL_LITE_TOPIC),
        ("far timer", with(|own| own.deliver_at = Some(Time::from_millis(1 << 42))), ILLEGAL_DELIVERY_TIME),
        ("negative priority", with(|own| own.priority = Some(-1)), INTERNAL_SERVER_ERROR),
        ("group", with(|own| own.message_group = Some("g".repeat(63))), WRONG_MESSAGE_TYPE),
        ("timer", with(|own| own.deliver_at = own.born_at.clone()), WRONG_MESSAGE_TYPE),
        ("priority", with(|own| own.priority = Some(1)), WRONG_MESSAGE_TYPE),
        ("transaction", with(|own| own.set_message_type(MessageType::Transaction)), WRONG_MESSAGE_TYPE),
    ];
    for (case, message, code) in cases {
        assert_eq!(client.status(&one(message)).await, code, "{case}");
    }
    assert_eq!(client.status(&SendMessage::default()).await, MESSAGE_CORRUPTED);
    let two_topics = SendMessage { messages: vec![plain(&topic, "a"), plain("other", "b")] };
    assert_eq!(client.status(&two_topics).await, MESSAGE_CORRUPTED);
    // The broker refuses this one, with a code that has no status.
    let halves = ["a", "b"].map(|letter| plain(&topic, &letter.repeat(3 << 20)));
    assert_eq!(client.status(&SendMessage { messages: halves.into() }).await, INTERNAL_SERVER_ERROR);
    assert!(cluster.stored(&topic).await.is_empty());

    let read_only = cluster.unique("t");
    cluster.put_topic_with(&read_only, &[BROKER_A], 1, |put| put.perm = 4).await;
    assert_eq!(client.status(&one(plain(&read_only, "body"))).await, FORBIDDEN);
}

async fn a_message_keeps_its_fields(cluster: Cluster) {
    let reader = Reader::of_new_topic(&cluster, 1).await;
    let mut sent = message(&reader.topic, "not inflated", |own| {
        (own.tag, own.keys) = (Some("eu".into()), vec!["k1".into(), "k2".into()]);
        (own.born_host, own.trace_context, own.queue_id) = ("till-7".into(), Some("00-ab".into()), 9);
        own.set_body_encoding(BodyEncoding::Gzip);
    });
    sent.user_properties.insert("région".into(), "süd".into());
    let entry = reader.client.send([sent.clone()]).await;
    assert_eq!((&entry.message_id, entry.offset), (&system(&sent).message_id, 0));
    // No codec is named, which remoting's consumers take for zlib.
    let stored = cluster.await_stored(&reader.topic, 1).await;
    assert_eq!(
        stored[0].record.sys_flag() & (sys_flag::COMPRESSED | sys_flag::CODEC_MASK),
        sys_flag::COMPRESSED
    );

    let got = reader.next(LONG).await;
    sent.user_properties.insert("TRACE_CONTEXT".into(), "00-ab".into());
    assert_eq!(
        (&got.topic, &got.body, &got.user_properties),
        (&sent.topic, &sent.body, &sent.user_properties)
    );
    let SystemProperties { stored_at, store_host, receipt_handle, .. } = system(&got).clone();
    assert_eq!(store_host, cluster.broker_address(BROKER_A).await);
    let expected = SystemProperties {
        body_digest: Some(Digest {
            digest_type: DigestType::Md5 as i32,
            checksum: "34B0944D5891D4F605AC4432DB5A222F".into(),
        }),
        message_type: MessageType::Normal as i32,
        queue_id: 0,
        queue_offset: Some(0),
        delivery_attempt: Some(1),
        stored_at,
        store_host,
        receipt_handle,
        ..system(&sent).clone()
    };
    assert_eq!(*system(&got), expected);
}

async fn several_messages_become_one_batch(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.topic_of("MIXED", 4).await);
    let keyed = |number: i32| message(&topic, "keyed", |own| own.message_group = Some(number.to_string()));
    let messages =
        Vec::from_iter((0..20).map(keyed).chain([message(&topic, "urgent", |own| own.priority = Some(3))]));
    let ids = Vec::from_iter(messages.iter().map(|message| system(message).message_id.clone()));
    let reply = client.ok(&SendMessage { messages }).await;
    assert_eq!(Vec::from_iter(reply.entries.iter().map(|entry| &*entry.message_id)), [ids.join(",")]);
    // Neither the groups nor the priority have chosen a queue.
    let stored = cluster.await_stored(&topic, 21).await;
    assert!(stored.iter().all(|message| message.queue == stored[0].queue));
    assert_eq!(
        Vec::from_iter(stored.iter().map(|message| message.record.property("UNIQ_KEY").unwrap())),
        ids
    );

    let timer = message(&topic, "timer", |own| own.deliver_at = own.born_at.clone());
    let half = message(&topic, "half", |own| own.set_message_type(MessageType::Transaction));
    for messages in [vec![plain(&topic, "plain"), timer], vec![half, plain(&topic, "plain")]] {
        assert_eq!(client.status(&SendMessage { messages }).await, INTERNAL_SERVER_ERROR);
    }
}

async fn a_message_group_is_placed_by_jump_hash(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.topic_of("FIFO", 5).await);
    for key in (0..40).map(|number| format!("ordér-{number}")) {
        client.send([message(&topic, &key, |own| own.message_group = Some(key.clone()))]).await;
    }
    let queues = cluster.queues(&topic).await;
    for stored in cluster.await_stored(&topic, 40).await {
        assert_eq!(stored.queue, queues[java::consistent_hash(&stored.text(), queues.len())]);
    }
}

async fn a_transaction_ends_once_and_is_otherwise_checked_back(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.topic_of("TRANSACTION", 1).await);
    let half = async |body, immunity| {
        let mark = |own: &mut SystemProperties| {
            own.set_message_type(MessageType::Transaction);
            own.check_immunity = duration(immunity);
        };
        client.send([message(&topic, body, mark)]).await.transaction_id
    };
    let end = |id: &str, resolution: Resolution, source: Decider| EndTransaction {
        topic: resource(&topic),
        message_id: id.into(),
        transaction_id: id.into(),
        resolution: resolution as i32,
        source: source as i32,
    };
    client.ok(&end(&half("undone", LONG).await, Resolution::Rollback, Decider::Client)).await;
    let commit = end(&half("committed", LONG).await, Resolution::Commit, Decider::Client);
    client.ok(&commit).await;
    assert_eq!(client.status(&commit).await, INTERNAL_SERVER_ERROR);
    assert_eq!(client.status(&end("", Resolution::Commit, Decider::Client)).await, INVALID_TRANSACTION_ID);
    assert_eq!(cluster.await_stored(&topic, 1).await[0].text(), "committed");

    let (mut telemetry, _) = client.announce(producer_settings(&topic)).await;
    let id = half("checked", 2 * SECOND).await;
    let check = telemetry.command().await.check_transaction.unwrap();
    let message = check.message.unwrap();
    assert_eq!((&check.transaction_id, text(&message), &message.topic), (&id, "checked", &resource(&topic)));
    client.ok(&end(&id, Resolution::Commit, Decider::Check)).await;
    let texts = Vec::from_iter(cluster.await_stored(&topic, 2).await.iter().map(Stored::text));
    assert!(texts.contains(&"checked".into()) && !texts.contains(&"undone".into()), "{texts:?}");
}

async fn a_timer_is_recalled(cluster: Cluster) {
    let (client, topic) = (connect(&cluster).await, cluster.unique("t"));
    cluster.put_topic_with(&topic, &[BROKER_A], 1, |put| put.attributes = "+message.type=DELAY".into()).await;
    let due_in = |body, millis| {
        message(&topic, body, |own| {
            own.deliver_at = Some(Time::from_millis(own.born_at.as_ref().unwrap().millis() + millis))
        })
    };
    let entry = client.send([due_in("recalled", 6000)]).await;
    let recall = Recall { topic: resource(&topic), handle: entry.recall_handle };
    assert_eq!(client.ok(&recall).await.message_id, entry.message_id);
    assert_eq!(
        client.status(&Recall { handle: "bad".into(), ..recall.clone() }).await,
        INTERNAL_SERVER_ERROR
    );
    let normal = resource(&cluster.topic(1).await);
    assert_eq!(client.status(&Recall { topic: normal, ..recall.clone() }).await, WRONG_MESSAGE_TYPE);

    let kept = due_in("kept", 6500);
    client.send([kept.clone()]).await;
    let got = Reader::new(&cluster, cluster.group(), topic).await.next(LONG).await;
    assert_eq!((text(&got), system(&got).message_type()), ("kept", MessageType::Delay));
    assert_eq!(system(&got).deliver_at, system(&kept).deliver_at);
    assert_eq!(client.status(&recall).await, INTERNAL_SERVER_ERROR);
}

async fn receives_are_refused_with_the_cause(cluster: Cluster) {
    let reader = Reader::of_new_topic(&cluster, 1).await;
    let (client, valid) = (&reader.client, reader.poll(LONG));
    let filtered = |filter_type: FilterType, expression: &str| {
        let filter =
            Some(FilterExpression { filter_type: filter_type as i32, expression: expression.into() });
        Receive { filter, ..valid.clone() }
    };
    let cases = [
        ("nothing there", valid.clone(), MESSAGE_NOT_FOUND),
        ("short invisible time", reader.poll(SECOND / 2), ILLEGAL_INVISIBLE_TIME),
        ("long invisible time", reader.poll(13 * 3600 * SECOND), ILLEGAL_INVISIBLE_TIME),
        ("bad group", Receive { group: resource("a b"), ..valid.clone() }, ILLEGAL_GROUP),
        ("missing topic", poll(&reader.group, &cluster.unique("t"), BROKER_A, LONG), TOPIC_NOT_FOUND),
        ("no tag", filtered(FilterType::Tag, "||"), ILLEGAL_FILTER),
        ("bad SQL", filtered(FilterType::Sql, "a >"), INTERNAL_SERVER_ERROR),
    ];
    for (case, poll, code) in cases {
        assert_eq!(client.status(&poll).await, code, "{case}");
    }
    assert_eq!(client.another().status(&valid).await, INTERNAL_SERVER_ERROR, "no settings");
    assert_eq!(client.with("grpc-timeout", "").status(&valid).await, INTERNAL_SERVER_ERROR, "no deadline");
    for (version, code) in [("5.0.3", ILLEGAL_POLL_TIME), ("0.1.0", BAD_REQUEST)] {
        let hurried = client.with("grpc-timeout", "490m").with(header::CLIENT_VERSION, version);
        let answered = async || hurried.try_call(&valid).await.ok()?.remove(0).status;
        assert_eq!(eventually_some("the proxy answers in time", answered).await.code, code);
    }
}

async fn one_poll_reads_up_to_32_from_all_of_a_brokers_queues(cluster: Cluster) {
    let reader = Reader::of_new_topic(&cluster, 4).await;
    // "Aa" and "BB" have the same hash, which is all that a broker compares.
    for tag in ["Aa"; 40].into_iter().chain(["BB", "other"]) {
        reader.client.send([message(&reader.topic, tag, |own| own.tag = Some(tag.into()))]).await;
    }
    cluster.await_stored(&reader.topic, 42).await;
    let filter = Some(FilterExpression { filter_type: FilterType::Tag as i32, expression: "Aa || x".into() });
    let greedy =
        Receive { batch_size: 100, filter, ..poll(&reader.group, &reader.topic, "no-such-broker", LONG) };
    let mut all = reader.client.receive(&greedy).await;
    assert!((31..=32).contains(&all.len()), "{}", all.len());
    all.extend(reader.client.receive_all(&greedy, 40 - all.len()).await);
    assert!(all.iter().all(|message| text(message) == "Aa"));

    let mut acks = ack(&reader.group, &reader.topic, &all);
    assert_eq!(reader.client.ok(&acks).await.entries.len(), 40);
    acks.entries.truncate(2);
    acks.entries[1].receipt_handle = "bad".into();
    let reply = reader.client.call(&acks).await;
    let codes = reply
        .entries
        .into_iter()
        .map(|entry| entry.status)
        .chain([reply.status])
        .map(|own| own.unwrap().code);
    assert_eq!(Vec::from_iter(codes), [OK, INTERNAL_SERVER_ERROR, MULTIPLE_RESULTS]);
}

async fn each_renewal_gives_a_new_handle(cluster: Cluster) {
    let reader = Reader::of_new_topic(&cluster, 1).await;
    reader.client.send([plain(&reader.topic, "slow")]).await;
    let mut first = reader.next(LONG).await;
    let handle = reader.client.ok(&reader.hide(&first, SECOND)).await.receipt_handle;
    assert_ne!(handle, system(&first).receipt_handle());
    // The old handle is taken, and acknowledges nothing.
    reader.client.ok(&ack(&reader.group, &reader.topic, [&first])).await;

    let second = reader.next(LONG).await;
    assert_eq!((&second.topic, system(&second).delivery_attempt()), (&first.topic, 2));
    assert_eq!(system(&second).message_id, system(&first).message_id);
    first.system_properties.as_mut().unwrap().receipt_handle = Some(handle);
    let late = ack(&reader.group, &reader.topic, [&first]);
    eventually_eq("the ended lease", INVALID_RECEIPT_HANDLE, async || reader.client.status(&late).await)
        .await;
    assert_eq!(reader.client.status(&reader.hide(&first, LONG)).await, INVALID_RECEIPT_HANDLE);

    reader.client.ok(&ChangeInvisible { suspend: Some(true), ..reader.hide(&second, SECOND) }).await;
    assert_eq!(system(&reader.next(LONG).await).delivery_attempt(), 2);
}

async fn messages_past_the_groups_limit_are_dead_lettered(cluster: Cluster) {
    let group = cluster.group_with_retries(false, 1, SECOND).await;
    let reader = Reader::new(&cluster, group, cluster.topic_on(&[BROKER_A], 1).await).await;
    let Reader { client, group, topic, .. } = &reader;
    let dead_letters = names::dead_letter_topic(group);
    client.send([plain(topic, "forwarded")]).await;
    let SystemProperties { message_id, receipt_handle, .. } = system(&reader.next(LONG).await).clone();
    let (group, topic, receipt_handle) = (resource(group), resource(topic), receipt_handle.unwrap());
    client.ok(&DeadLetter { group, topic, receipt_handle, message_id, ..Default::default() }).await;
    cluster.await_stored(&dead_letters, 1).await;

    client.send([plain(&reader.topic, "never acknowledged")]).await;
    for attempt in [1, 2] {
        assert_eq!(system(&reader.next(SECOND).await).delivery_attempt(), attempt);
    }
    eventually_eq(
        "the dead letters",
        vec!["forwarded".to_owned(), "never acknowledged".into()],
        async || {
            assert_eq!(client.receive(&reader.poll(SECOND)).await, []);
            cluster.stored_texts(&dead_letters).await
        },
    )
    .await;
}

async fn a_fifo_group_waits_for_each_acknowledgement(cluster: Cluster) {
    let group = cluster.group_with_retries(true, 5, SECOND).await;
    let reader = Reader::new(&cluster, group, cluster.topic_on(&[BROKER_A], 1).await).await;
    reader.client.send(["first", "second"].map(|body| plain(&reader.topic, body))).await;
    let attempt = |id: &str| Receive { batch_size: 1, attempt_id: Some(id.into()), ..reader.poll(LONG) };
    reader.client.receive_all(&attempt("lost"), 1).await;
    assert_eq!(reader.client.receive(&attempt("other")).await, []);
    // The same attempt id gets past the block, and is not counted.
    let again = reader.client.receive_all(&attempt("lost"), 1).await.remove(0);
    assert_eq!((text(&again), system(&again).delivery_attempt()), ("first", 1));

    reader.client.ok(&reader.hide(&again, SECOND / 10)).await;
    let retried = reader.next(LONG).await;
    assert_eq!((text(&retried), system(&retried).delivery_attempt()), ("first", 2));
    reader.client.ok(&ack(&reader.group, &reader.topic, [&retried])).await;
    assert_eq!(text(&reader.next(LONG).await), "second");
}

async fn a_message_for_a_cancelled_poll_comes_again_uncounted(cluster: Cluster) {
    let reader = Reader::of_new_topic(&cluster, 1).await;
    let long_poll = Receive { poll_time: duration(20 * SECOND), ..reader.poll(LONG) };
    let cancelled = reader.client.open(Receive::PATH, frame(&long_poll), true).await;
    // Once a later poll has ended, the first is waiting at the broker.
    assert_eq!(reader.client.receive(&reader.poll(LONG)).await, []);
    drop(cancelled);
    assert_eq!(reader.client.receive(&reader.poll(LONG)).await, []);
    reader.client.send([plain(&reader.topic, "nearly lost")]).await;
    assert_eq!(system(&reader.next(LONG).await).delivery_attempt(), 1);
}

async fn a_namespace_counts_only_within_a_name(cluster: Cluster) {
    let (name, client) = (cluster.unique("t"), connect(&cluster).await.with(header::NAMESPACE, "east"));
    let (topic, split) = (format!("east%{name}"), Some(Resource { namespace: "east".into(), name }));
    cluster.put_topic(&topic, &[BROKER_A], 1).await;
    assert_eq!(client.status(&QueryRoute { topic: split.clone(), endpoints: None }).await, TOPIC_NOT_FOUND);
    client.send([plain(&topic, "paid")]).await;
    assert_eq!(Reader::new(&cluster, cluster.group(), topic).await.next(LONG).await.topic, split);
}
