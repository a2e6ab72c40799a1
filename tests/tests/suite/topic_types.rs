//! Which releases have priority and lite topics, and how the others say so.

use liftmq_remoting::protocol::code::*;
use liftmq_remoting::protocol::command::*;
use liftmq_remoting::protocol::properties::key;
use liftmq_tests::*;

use crate::wire::*;

behaviour!(brokers_before_5_5_have_no_lite_topics);

async fn brokers_before_5_5_have_no_lite_topics(cluster: Cluster) {
    let (line, target) = (Line::open(&cluster).await, cluster.target());
    let (has_lite, has_priority) = (!target.is_before([5, 5, 0]), !target.is_before([5, 4, 0]));
    // Before 4.9, a request that the broker does not know gets no answer.
    if !target.is_before([4, 9, 0]) {
        let code = line.code(SyncLiteTopics::default()).await;
        assert_eq!(code, if has_lite { ILLEGAL_OPERATION } else { NOT_SUPPORTED });
    }

    cluster.put_topic(&line.topic, &[BROKER_A], 2).await;
    for (kind, is_known) in [("LITE", has_lite), ("PRIORITY", has_priority)] {
        let put = PutTopic {
            topic: cluster.unique("t"),
            default_topic: "TBW102".into(),
            filter_type: "SINGLE_TAG".into(),
            attributes: format!("+message.type={kind}"),
            ..PutTopic::default()
        };
        // 4.x takes the topic, and drops its attributes.
        assert_eq!(line.code(put).await == SUCCESS, is_known || target.is_v4(), "{kind}");
    }
    // No release refuses such messages. The older ones store them as ordinary ones.
    let urgent = line.ok(line.message("urgent", &[(key::PRIORITY, "1")])).await;
    assert_eq!(urgent.queue_id, i32::from(has_priority));
    let lite = line.store("hello", &[(key::LITE_TOPIC, "chat")]).await;
    assert_eq!(lite.property(key::LITE_OFFSET), has_lite.then_some("0"));
}
