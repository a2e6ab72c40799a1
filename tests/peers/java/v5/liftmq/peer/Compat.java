package liftmq.peer;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel;

/** The 5.x form of the calls that differ between client versions. */
final class Compat {
    private Compat() {}

    static void broadcast(DefaultMQPushConsumer consumer) {
        consumer.setMessageModel(MessageModel.BROADCASTING);
    }

    @SuppressWarnings("deprecation") // The alternative is a whole admin client.
    static void createTopic(DefaultMQProducer producer, String topic, int queues) throws MQClientException {
        producer.createTopic(producer.getCreateTopicKey(), topic, queues, null);
    }

    static void setCodec(DefaultMQProducer producer, CompressionType codec) {
        producer.setCompressType(codec);
    }

    static void deliverAfter(Message message, long millis) {
        message.setDelayTimeMs(millis);
    }

    static void deliverAt(Message message, long epochMillis) {
        message.setDeliverTimeMs(epochMillis);
    }
}
