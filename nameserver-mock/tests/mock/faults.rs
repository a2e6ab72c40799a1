use std::time::Duration;

use liftmq_nameserver_mock::{Fault, MockCluster, RequestKind};
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::{Frame, code as rc};
use liftmq_remoting::transport::CallError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::client::*;

#[tokio::test]
async fn a_fault_meets_only_its_broker_kind_topic_and_count() {
    let (cluster, client) = start(MockCluster::builder()).await;
    cluster.create_topic("other", 1);
    cluster
        .broker("broker-a")
        .inject(Fault::error(14, "disk full").on(RequestKind::Send).topic(TOPIC).times(2));

    Client::of(&cluster.broker("broker-b")).send("elsewhere").await.unwrap();
    client.call(pull_from(0)).await.unwrap();
    client.call(SendMessage { topic: "other".into(), ..message("a", &[]) }).await.unwrap();
    assert_eq!(client.send("refused").await.unwrap_err().to_string(), "disk full (code 14)");
    assert_eq!([code(client.send("refused").await), code(client.send("taken").await)], [14, 0]);
    assert_eq!(stored(&cluster, TOPIC), ["taken", "elsewhere"]);
}

#[tokio::test]
async fn a_hand_back_has_its_messages_topic() {
    let (cluster, client) = start(MockCluster::builder()).await;
    client.send("a").await.unwrap();
    cluster.broker("broker-a").inject(Fault::busy().on(RequestKind::SendBack).topic(TOPIC));
    let back = SendBack { group: GROUP.into(), origin_topic: TOPIC.into(), ..SendBack::default() };
    assert_eq!(code(client.call(back).await), rc::SYSTEM_BUSY);
}

#[tokio::test]
async fn faults_on_the_reply_store_the_message_and_those_on_the_request_do_not() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    for (fault, body) in [(Fault::lose_request(), "lost"), (Fault::lose_reply(), "unanswered")] {
        broker.inject(fault.times(1));
        let unanswered = client.0.exchange(message(body, &[]).to_request().into(), Instant::now() + PATIENCE);
        // Replies keep their order, so this one shows that the other is not coming.
        client.call(pull_from(0)).await.unwrap();
        assert_eq!(client.0.unanswered_calls(), 1);
        drop(unanswered);
    }
    broker.inject(Fault::flush_timeout().times(1));
    assert_eq!(client.send("unconfirmed").await.unwrap().code, rc::FLUSH_DISK_TIMEOUT);
    for (fault, body) in [(Fault::disconnect(), "dropped"), (Fault::cut_reply(), "cut")] {
        broker.inject(fault.times(1));
        assert!(matches!(Client::of(&broker).send(body).await, Err(CallError::Closed { .. })));
    }
    assert_eq!(stored(&cluster, TOPIC), ["unanswered", "unconfirmed", "cut"]);
}

#[tokio::test]
async fn latency_delays_the_work_and_a_late_reply_only_the_answer() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    let delay = Duration::from_millis(100);
    for (fault, offset) in [(Fault::latency(delay), 1), (Fault::late_reply(delay), 2)] {
        broker.inject(fault.times(1));
        let start = Instant::now();
        let slow = async { (client.send("slow").await.unwrap().queue_offset, start.elapsed() >= delay) };
        assert_eq!(tokio::join!(slow, client.send("quick")).0, (offset, true));
    }
}

#[tokio::test]
async fn a_delayed_request_dies_with_its_server() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let (broker, delay) = (cluster.broker("broker-a"), Duration::from_secs(3600));
    broker.inject(Fault::latency(delay).on(RequestKind::Send));
    client.0.oneway(message("before", &[]).to_request(), Instant::now() + PATIENCE);
    client.call(pull_from(0)).await.unwrap();
    broker.restart().unwrap();
    let client = Client::of(&broker);
    client.0.oneway(message("after", &[]).to_request(), Instant::now() + PATIENCE);
    client.call(pull_from(0)).await.unwrap();

    tokio::time::pause();
    tokio::time::sleep(2 * delay).await;
    assert_eq!(stored(&cluster, TOPIC), ["after"]);
}

/// Writes sends numbered from 0 in one piece.
async fn pipeline(cluster: &MockCluster, count: i32) -> TcpStream {
    let mut bytes = Vec::new();
    for opaque in 0..count {
        let mut request = message("a", &[]).to_request();
        request.header.opaque = opaque;
        request.encode(&mut bytes);
    }
    let mut socket = TcpStream::connect(cluster.broker("broker-a").address()).await.unwrap();
    socket.write_all(&bytes).await.unwrap();
    socket
}

async fn next_opaque(socket: &mut TcpStream) -> i32 {
    let mut frame = vec![0; socket.read_u32().await.unwrap() as usize];
    socket.read_exact(&mut frame).await.unwrap();
    Frame::decode(frame.into()).unwrap().header.opaque
}

#[tokio::test]
async fn reordered_replies_swap_and_the_last_still_comes() {
    let (cluster, _) = start(MockCluster::builder()).await;
    cluster.broker("broker-a").inject(Fault::reorder_reply());
    let socket = &mut pipeline(&cluster, 3).await;
    assert_eq!([next_opaque(socket).await, next_opaque(socket).await, next_opaque(socket).await], [1, 0, 2]);
}

#[tokio::test]
async fn a_split_reply_arrives_whole_and_a_cut_one_does_not() {
    let (cluster, _) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    broker.inject(Fault::split_reply().times(1));
    let mut socket = pipeline(&cluster, 1).await;
    let first_piece = socket.peek(&mut [0; 1024]).await.unwrap();
    assert!(first_piece < usize::try_from(socket.read_u32().await.unwrap()).unwrap());
    broker.inject(Fault::split_reply().times(1));
    assert_eq!(next_opaque(&mut pipeline(&cluster, 1).await).await, 0);

    broker.inject(Fault::cut_reply());
    let (mut socket, mut rest) = (pipeline(&cluster, 1).await, Vec::new());
    let promised = socket.read_u32().await.unwrap() as usize;
    assert_eq!(socket.read_to_end(&mut rest).await.unwrap(), promised - 1);
}

#[tokio::test]
async fn the_reply_that_is_cut_is_the_one_that_met_the_fault() {
    let (cluster, _) = start(MockCluster::builder()).await;
    cluster.broker("broker-a").inject(Fault::cut_reply().times(1));
    let (mut socket, mut rest) = (pipeline(&cluster, 3).await, Vec::new());
    let promised = socket.read_u32().await.unwrap() as usize;
    assert_eq!(socket.read_to_end(&mut rest).await.unwrap(), promised - 1);
}

#[tokio::test]
async fn a_rebalance_notice_is_lost_only_to_a_fault_that_names_it() {
    let (cluster, other) = start(MockCluster::builder()).await;
    let (broker, notices) = (cluster.broker("broker-a"), Counter::default());
    let member = Client::with_handler(broker.address(), notices.clone());
    broker.inject(Fault::lose_rebalance_notice().times(1));
    member.call(heartbeat("first")).await.unwrap();
    assert_eq!(notices.get(), 0);

    other.call(heartbeat("second")).await.unwrap();
    broker.inject(Fault::lose_request());
    other.0.close();
    until("the member has heard of the other's coming and going", || notices.get() == 2).await;
    assert_eq!(broker.members(GROUP), ["first"]);
}

#[tokio::test]
async fn locks_are_lost_to_a_fault_or_a_restart_but_not_to_a_disconnection() {
    let (cluster, client) = start(MockCluster::builder()).await;
    let broker = cluster.broker("broker-a");
    assert!(client.lock("first").await);
    broker.disconnect_clients();
    assert!(!Client::of(&broker).lock("second").await);
    broker.expire_locks();
    assert!(Client::of(&broker).lock("second").await);
    broker.restart().unwrap();
    assert!(Client::of(&broker).lock("third").await);
}

#[tokio::test]
async fn each_name_server_can_be_stale_empty_or_shuffled() {
    let (cluster, _) = start(MockCluster::builder().name_servers(2).brokers(3)).await;
    let [faulty, sound] = cluster.name_servers() else { panic!("two were asked for") };
    let client = Client::of(faulty);
    faulty.freeze_routes();
    cluster.broker("broker-c").stop();
    assert_eq!((client.route().await.unwrap().len(), Client::of(sound).route().await.unwrap().len()), (3, 2));

    faulty.forget_routes();
    assert_eq!(code(client.route().await), rc::TOPIC_NOT_EXIST);
    faulty.refresh_routes();
    faulty.shuffle_routes();
    assert_eq!(client.route().await.unwrap(), ["broker-b", "broker-a"]);
    assert_eq!(client.route().await.unwrap(), ["broker-a", "broker-b"]);
}

#[tokio::test]
async fn the_hook_sees_requests_first_and_healing_ends_every_fault() {
    let (cluster, client) = start(MockCluster::builder()).await;
    cluster.broker("broker-a").inject(Fault::busy());
    cluster.intercept(|request| {
        let made_up = [("queueId", "3"), ("queueOffset", "17")];
        (request.server() == "broker-a" && request.body() == b"fake").then(|| Fault::answer(0, &made_up, ""))
    });
    assert_eq!(client.send("fake").await.unwrap().queue_offset, 17);
    assert_eq!(code(client.send("other").await), rc::SYSTEM_BUSY);

    cluster.broker("broker-b").stop();
    cluster.name_servers()[0].forget_routes();
    cluster.name_servers()[0].silence();
    cluster.heal().unwrap();
    assert_eq!(client.send("fake").await.unwrap().queue_offset, 0);
    assert_eq!(Client::of(&cluster.name_servers()[0]).route().await.unwrap().len(), 2);
}
