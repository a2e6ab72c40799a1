package liftmq.peer;

import java.lang.reflect.Field;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.impl.producer.DefaultMQProducerImpl;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.compression.CompressorFactory;
import org.apache.rocketmq.common.protocol.heartbeat.MessageModel;

/** The 4.9 form of the calls that differ between client versions. */
@SuppressWarnings("deprecation") // 4.9 has no other way to the codec.
final class Compat {
    private Compat() {}

    static void broadcast(DefaultMQPushConsumer consumer) {
        consumer.setMessageModel(MessageModel.BROADCASTING);
    }

    static void setCodec(DefaultMQProducer producer, CompressionType codec) throws ReflectiveOperationException {
        DefaultMQProducerImpl implementation = producer.getDefaultMQProducerImpl();
        implementation.setCompressType(codec);
        // The setter changes only the flag on the message, and would mislabel zlib bodies.
        Field compressor = DefaultMQProducerImpl.class.getDeclaredField("compressor");
        compressor.setAccessible(true);
        compressor.set(implementation, CompressorFactory.getCompressor(codec));
    }
}
