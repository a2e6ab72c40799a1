package liftmq.bench;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;

/** The 4.9 form of the calls that differ between client versions. */
final class Compat {
    private Compat() {}

    static void startAutoBatching(DefaultMQProducer producer, long batchBytes) {
        throw new UnsupportedOperationException("the 4.9 client has no auto-batching");
    }

    /** The 4.9 client sets no limit of its own. */
    static void liftPullByteLimit(DefaultMQPushConsumer consumer) {}
}
