//! ACL 1.0 on 4.9, and 2.0 on 5.x.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use liftmq::{
    Admin, Call, Credentials, Error, ErrorKind, Hook, Message, Outcome, PopConsumer, StartFrom, Verdict,
};
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{DecodeError, Frame, names};
use liftmq_tests::acl::*;
use liftmq_tests::consuming::patient_push;
use liftmq_tests::inbox::*;
use liftmq_tests::producing::*;
use liftmq_tests::*;
use parking_lot::Mutex;
use serde_json::json;

behaviour!([mock, apache] within 400: a_broker_with_acl);
behaviour!([apache] within 400: a_denied_subscription_fails_only_its_consumer);
behaviour!([apache5] within 400: a_user_who_may_only_subscribe_can_pop);

const SECOND: Duration = Duration::from_secs(1);

pub fn credentials((key, secret): (&str, &str)) -> Credentials {
    Credentials::new(key, secret)
}

/// A request of ACL 2.0's own: one field and a JSON body.
struct AuthRequest<const CODE: i32>(&'static str, &'static str, serde_json::Value);

impl<const CODE: i32> Wire for AuthRequest<CODE> {
    fn write(&self, frame: &mut Frame) {
        frame.header.fields.push(self.0, self.1);
        frame.body = self.2.to_string().into();
    }

    fn read(_: &Frame) -> Result<Self, DecodeError> {
        unreachable!("it is only sent")
    }
}

impl<const CODE: i32> Command for AuthRequest<CODE> {
    const CODE: i32 = CODE;
    type Reply = ();
}

async fn a_broker_with_acl(setup: Setup) {
    let cluster = with_acl(setup).start().await;
    cluster.put_topic(OPEN, &[BROKER_A], 1).await;
    if !cluster.target().is_mock() && !cluster.target().is_v4() {
        let user = json!({ "username": LIMITED.0, "password": LIMITED.1, "userType": "Normal" });
        cluster.call(BROKER_A, &AuthRequest::<3001>("username", LIMITED.0, user)).await.unwrap();
        let entry = json!({ "resource": "Topic:Open", "actions": ["Pub"], "decision": "Allow" });
        let policy = json!({ "subject": "User:limited", "policies": [{ "entries": [entry] }] });
        cluster.call(BROKER_A, &AuthRequest::<3006>("subject", "User:limited", policy)).await.unwrap();
    }
    for json_headers in [false, true] {
        every_kind_of_request_passes(&cluster, json_headers).await;
    }
    wrong_credentials_fail_at_once_with_the_brokers_remark(&cluster).await;
    credentials_rotate_on_a_running_producer(&cluster).await;
    if !cluster.target().is_mock() {
        a_limited_user_is_denied_only_what_it_lacks(&cluster).await;
        java_is_at_the_other_end(&cluster).await;
    }
}

/// Makes the user [`READER`] under ACL 2.0.
pub async fn add_reader(cluster: &Cluster) {
    let user = json!({ "username": READER.0, "password": READER.1, "userType": "Normal" });
    cluster.call(BROKER_A, &AuthRequest::<3001>("username", READER.0, user)).await.unwrap();
    let entries = json!([
        { "resource": "Topic:Open", "actions": ["Pub", "Sub"], "decision": "Allow" },
        { "resource": "Group:*", "actions": ["Sub"], "decision": "Allow" },
    ]);
    let policy = json!({ "subject": "User:subscriber", "policies": [{ "entries": entries }] });
    cluster.call(BROKER_A, &AuthRequest::<3006>("subject", "User:subscriber", policy)).await.unwrap();
}

async fn a_user_who_may_only_subscribe_can_pop(setup: Setup) {
    let cluster = with_acl(setup).start().await;
    cluster.put_topic(OPEN, &[BROKER_A], 1).await;
    add_reader(&cluster).await;
    let (group, responses) = (cluster.group(), Arc::new(Responses::default()));
    let popping = |topic: &str| {
        let builder = PopConsumer::builder(&group).name_server(cluster.name_server()).subscribe(topic, "*");
        builder.credentials(credentials(READER)).request_timeout(PATIENCE).start_from(StartFrom::First)
    };
    let closed = popping(&cluster.topic(1).await).build().unwrap();
    assert_eq!(closed.start().await.unwrap_err().kind(), ErrorKind::PermissionDenied);

    cluster.fill(&queue(OPEN, BROKER_A, 0), ["a", "b", "c", "fails"]).await;
    let reader = liftmq::PullConsumer::builder(&group).name_server(cluster.name_server()).local_offsets();
    let reader = reader.credentials(credentials(READER)).request_timeout(PATIENCE).build().unwrap();
    let first = liftmq::Queue::new(OPEN, BROKER_A, 0);
    reader.start().await.unwrap();
    reader.assign([first.clone()], "*").await.unwrap();
    eventually_eq("the queue's range", 0..4, async || reader.range(&first).await.unwrap()).await;
    assert_eq!(reader.seek(&first, liftmq::SeekTo::Last).await.unwrap(), 4);
    reader.shutdown().await.unwrap();

    let consumer = popping(OPEN).max_retries(1).retry_delay(SECOND).hook(responses.clone()).build().unwrap();
    consumer.start().await.unwrap();
    let receive = async |count| {
        let mut messages = Vec::new();
        eventually_eq("the count of popped messages", count, async || {
            messages.extend(consumer.receive(count - messages.len(), SECOND).await.unwrap());
            messages.len()
        })
        .await;
        messages
    };
    let mut messages = receive(4).await;
    messages.pop().unwrap().reject(liftmq::Reject::retry()).await.unwrap();
    messages.pop().unwrap().ack().await.unwrap();
    consumer.ack_all(messages).await.unwrap();
    // From here on the requests name the group's POP retry topic, which no policy lists.
    let again = receive(1).await.remove(0);
    assert_eq!((text(&again).as_str(), again.reconsume_times()), ("fails", 1));
    again.reject(liftmq::Reject::retry()).await.unwrap();
    let letters = queue(&names::dead_letter_topic(&group), BROKER_A, 0);
    eventually("it is a dead letter", async || {
        assert!(consumer.receive(1, SECOND).await.unwrap().is_empty());
        cluster.max_offset(&letters).await == 1
    })
    .await;
    consumer.shutdown().await.unwrap();

    let responses = responses.0.lock();
    for code in [Ack::CODE, BatchAck::CODE, ChangeInvisibleTime::CODE] {
        assert_eq!(responses.get(&code), Some(&[0].into()), "request {code}");
    }
}

async fn a_denied_subscription_fails_only_its_consumer(setup: Setup) {
    let cluster = with_acl(setup).start().await;
    cluster.put_topic(OPEN, &[BROKER_A], 1).await;
    if !cluster.target().is_v4() {
        add_reader(&cluster).await;
    }
    let reading = |topic: &str| {
        let builder = patient_push(&cluster.group(), cluster.name_server());
        builder.credentials(credentials(READER)).subscribe(topic, "*")
    };
    let denied = Denied::start(reading(&cluster.unique("t"))).await;
    denied.assert_fails_alone(reading(OPEN), cluster.producer().credentials(credentials(READER)), OPEN).await;
}

/// The response codes that each request code has had.
#[derive(Default)]
struct Responses(Mutex<BTreeMap<i32, BTreeSet<i32>>>);

impl Hook for Responses {
    fn after_call(&self, call: &Call, response: Result<i32, &Error>, _: Duration) {
        self.0.lock().entry(call.code()).or_default().extend(response.ok());
    }
}

async fn every_kind_of_request_passes(cluster: &Cluster, json_headers: bool) {
    let (responses, topic, group) = (Arc::new(Responses::default()), cluster.unique("t"), cluster.group());
    let client = liftmq::Client::builder()
        .name_server(cluster.name_server())
        .credentials(credentials(ADMIN).session_token("temporary"))
        .json_headers(json_headers)
        .namespace_v2("east")
        .request_timeout(PATIENCE)
        .trace(true)
        .hook(responses.clone());
    let client = client.build().unwrap();
    let admin = Admin::builder().client(&client).build().unwrap();
    admin.start().await.unwrap();
    admin.create_topic(&topic, 1).await.unwrap();

    let producer = cluster.producer().client(&client).transaction_checker(|_| async { Ok(Verdict::Commit) });
    let producer = started(producer).await;
    let inbox = Inbox::replying(reader(&group, "", &topic).client(&client), &producer).await;
    let orderly = Inbox::start(cluster.reader(&topic).client(&client).orderly()).await;
    let message = |body: &str| Message::new(&topic, body.to_owned());
    producer.send(message("naïve").key("ключ").key("o-17").property("città", "Zürich")).await.unwrap();
    assert!(producer.send_batch(numbered(&topic, 0..3)).await.iter().all(Result::is_ok));
    producer.send(message(&"compressible ".repeat(1000))).await.unwrap();
    drop(producer.begin(message("checked")).await.unwrap());
    assert_eq!(text(&producer.request(message("ping"), PATIENCE).await.unwrap()), "re: ping");
    orderly.await_received(7).await;
    orderly.consumer.shutdown().await.unwrap();
    producer.send(message("retried").tag("flaky")).await.unwrap();
    inbox.await_received(9).await;
    inbox.consumer.shutdown().await.unwrap();

    let mut expected = vec![
        PutTopic::CODE,
        DeleteTopic::CODE,
        Heartbeat::CODE,
        Unregister::CODE,
        SendMessage::CODE,
        SendMessage::CODE_REPLY,
        EndTransaction::CODE,
        GetMembers::CODE,
        Pull::CODE,
        CommitOffset::CODE,
        SendBack::CODE,
        LockQueues::CODE,
        UnlockQueues::CODE,
    ];
    if !cluster.target().is_v4() {
        let timed = producer.send(message("timed").deliver_after(Duration::from_secs(600))).await.unwrap();
        producer.recall(timed.recall_handle().unwrap()).await.unwrap();
        expected.push(RecallMessage::CODE);
    }
    // The harness signs with the client's own code.
    let query = QueryByKey {
        topic: topic.clone(),
        key: "o-17".into(),
        max_messages: 8,
        end_timestamp: i64::MAX,
        ..<_>::default()
    };
    eventually("the key is found", async || cluster.call(BROKER_A, &query).await.is_ok()).await;
    producer.shutdown().await.unwrap();
    admin.delete_topic(&topic).await.unwrap();

    let responses = responses.0.lock();
    for code in expected {
        assert!(
            responses.get(&code).is_some_and(|codes| codes.contains(&0)),
            "request {code}: {responses:?}"
        );
    }
}

async fn wrong_credentials_fail_at_once_with_the_brokers_remark(cluster: &Cluster) {
    let is_v4 = cluster.target().is_v4();
    for (wrong, remark) in [
        (Some((ADMIN.0, "wrong-secret")), "heck signature failed"),
        (Some(("nobody", "wrong-secret")), "nobody"),
        (None, if is_v4 { "No accessKey" } else { "username cannot be null" }),
    ] {
        let net = cluster.interpose().await;
        let mut client = liftmq::Client::builder().name_server(net.address()).request_timeout(PATIENCE);
        if let Some(wrong) = wrong {
            client = client.credentials(credentials(wrong));
        }
        let client = client.build().unwrap();
        let failed = started(cluster.producer().client(&client))
            .await
            .send(Message::new(OPEN, "x"))
            .await
            .unwrap_err();
        assert_eq!((failed.outcome(), net.requests(SENDS).len()), (Outcome::NotStored, 1));

        let consumer = cluster.reader(OPEN).client(&client).handler(|_| async { Ok(()) }).build().unwrap();
        let declaring = cluster.producer().client(&client).topic(OPEN).build().unwrap();
        for error in
            [failed.into(), consumer.start().await.unwrap_err(), declaring.start().await.unwrap_err()]
        {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Authentication, "{text}");
            assert!(text.contains(remark) && !text.contains("wrong-secret"), "{text}");
        }
    }
}

async fn credentials_rotate_on_a_running_producer(cluster: &Cluster) {
    let (net, current) = (cluster.interpose().await, Arc::new(Mutex::new(Some(credentials(ADMIN)))));
    let vault = current.clone();
    let provider = move || vault.lock().clone().expect("the vault is sealed");
    let producer = started(net.producer().credentials_provider(Arc::new(provider))).await;
    let send_as = async |credentials| {
        *current.lock() = credentials;
        producer.send(Message::new(OPEN, "x")).await.map(drop).map_err(|error| error.kind())
    };
    assert_eq!(send_as(Some(credentials(ADMIN))).await, Ok(()));
    assert_eq!(send_as(Some(credentials((ADMIN.0, "expired")))).await, Err(ErrorKind::Authentication));
    assert_eq!(send_as(None).await, Err(ErrorKind::Authentication));
    assert_eq!(send_as(Some(credentials(LIMITED).session_token("fresh"))).await, Ok(()));

    let fields = net.requests(SENDS).pop().unwrap().request.header.fields;
    assert_eq!((fields.get("AccessKey"), fields.get("SecurityToken")), (Some(LIMITED.0), Some("fresh")));
    assert_eq!(net.broker(BROKER_A).accepted_connections(), 1);
}

async fn a_limited_user_is_denied_only_what_it_lacks(cluster: &Cluster) {
    let (closed, net) = (cluster.topic(1).await, cluster.interpose().await);
    let producer = started(net.producer().credentials(credentials(LIMITED))).await;
    let error = producer.send(Message::new(&closed, "x")).await.unwrap_err();
    assert_eq!((error.kind(), net.requests(SENDS).len()), (ErrorKind::PermissionDenied, 1), "{error}");
    producer.send(Message::new(OPEN, "x")).await.unwrap();

    let consumer = cluster.reader(&closed).credentials(credentials(LIMITED)).handler(|_| async { Ok(()) });
    assert_eq!(consumer.build().unwrap().start().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

async fn java_is_at_the_other_end(cluster: &Cluster) {
    let topic = cluster.topic(1).await;
    let options = json!({ "access_key": ADMIN.0, "secret_key": ADMIN.1, "reply_prefix": "re: " });
    let _consumer = cluster.java().consumer(&cluster.group(), &topic, options).await;
    let producer = started(cluster.producer().credentials(credentials(ADMIN))).await;
    assert_eq!(
        text(&producer.request(Message::new(&topic, "signed"), PATIENCE).await.unwrap()),
        "re: signed"
    );
}
