package liftmq.bench;

import java.util.List;
import java.util.function.BiFunction;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.common.message.Message;

/** The 5.x form of the calls that differ between client versions. */
final class Compat {
    /** The most that the client accepts. */
    private static final long MAX_BATCH_BYTES = 2 * 1024 * 1024;

    private Compat() {}

    static void startAutoBatching(DefaultMQProducer producer, long batchBytes) throws MQClientException {
        producer.setAutoBatch(true);
        producer.batchMaxBytes(Math.min(batchBytes, MAX_BATCH_BYTES));
        // Past this total the client stops batching; the driver's window bounds memory instead.
        producer.totalBatchMaxBytes(Long.MAX_VALUE);
        producer.start();
    }

    /** The broker's default mode has to be POP. */
    static void pop(DefaultMQPushConsumer consumer) {
        consumer.setClientRebalance(false);
        consumer.setPopThresholdForQueue(4096);
    }

    static BiFunction<List<Message>, SendCallback, SendCallback> telemetry(int sampleOneIn) {
        return new Telemetry(sampleOneIn)::watch;
    }

    /** The default of 256 KiB would hold back a broker that is set to give more. */
    static void liftPullByteLimit(DefaultMQPushConsumer consumer) {
        consumer.setPullBatchSizeInBytes(4 * 1024 * 1024);
    }
}
