package liftmq.bench;

import com.google.common.util.concurrent.MoreExecutors;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Random;
import java.util.function.Consumer;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageExt;

/** The settings that all works share. */
final class Clients {
    static final int TIMEOUT_MILLIS = 10_000;
    /** Past this, something that should have happened never will. */
    static final int STALL_MILLIS = 6 * TIMEOUT_MILLIS;

    enum Executors {
        INLINE,
        STOCK;

        /** For a started producer. */
        void apply(DefaultMQProducer producer) {
            if (this == INLINE) {
                // Saves the client two hand-overs between threads for each request.
                producer.setAsyncSenderExecutor(MoreExecutors.newDirectExecutorService());
                producer.setCallbackExecutor(MoreExecutors.newDirectExecutorService());
            }
        }
    }

    private Clients() {}

    static byte[] body(int size) {
        byte[] body = new byte[size];
        new Random(0).nextBytes(body);
        return body;
    }

    static byte[] body(Options options) throws IOException {
        return options.bodyFile == null ? body(options.size) : Files.readAllBytes(Path.of(options.bodyFile));
    }

    static DefaultMQProducer producer(Options options) {
        var signer = options.signs ? new AclClientRPCHook(new SessionCredentials("bench-key", "bench-secret")) : null;
        DefaultMQProducer producer = new DefaultMQProducer("liftmq-bench-java", signer);
        producer.setNamesrvAddr(options.nameServer);
        producer.setSendMsgTimeout(TIMEOUT_MILLIS);
        if (!options.compresses) {
            producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        }
        return producer;
    }

    /** A consumer in a fresh group, not yet started. It is orderly for the work on keyed messages. */
    static DefaultMQPushConsumer consumer(Options options, int threads, int batch, Consumer<List<MessageExt>> handler)
            throws MQClientException {
        String group = "liftmq-bench-java-" + ProcessHandle.current().pid() + "-" + System.nanoTime();
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(group);
        consumer.setNamesrvAddr(options.nameServer);
        consumer.setConsumeThreadMin(threads);
        consumer.setConsumeThreadMax(threads);
        consumer.setConsumeMessageBatchMaxSize(batch);
        // The client's largest; a stock broker caps it at 32.
        consumer.setPullBatchSize(1024);
        Compat.liftPullByteLimit(consumer);
        // A queue over a threshold pauses for 50 ms, so these are as high as the heap allows.
        consumer.setConsumeConcurrentlyMaxSpan(65_535);
        consumer.setPullThresholdForQueue(4096);
        consumer.setPullThresholdSizeForQueue(4);
        if (options.work.equals("pop")) {
            Compat.pop(consumer);
        }
        consumer.subscribe(options.topic, "*");
        if (options.work.equals("consume-keyed")) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                handler.accept(messages);
                return ConsumeOrderlyStatus.SUCCESS;
            });
            return consumer;
        }
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            handler.accept(messages);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        return consumer;
    }
}
