package liftmq.bench;

import java.util.List;
import java.util.function.BiFunction;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.common.message.Message;

/** The 4.9 form of the calls that differ between client versions. */
final class Compat {
    private Compat() {}

    static void startAutoBatching(DefaultMQProducer producer, long batchBytes) {
        throw new UnsupportedOperationException("the 4.9 client has no auto-batching");
    }

    static void pop(DefaultMQPushConsumer consumer) {
        throw new UnsupportedOperationException("the 4.9 client has no POP");
    }

    static BiFunction<List<Message>, SendCallback, SendCallback> telemetry(int sampleOneIn) {
        throw new UnsupportedOperationException("the 4.9 client does not come with OpenTelemetry");
    }

    /** The 4.9 client sets no limit of its own. */
    static void liftPullByteLimit(DefaultMQPushConsumer consumer) {}
}
