package liftmq.peer;

import java.io.Closeable;
import java.time.Duration;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.LitePushConsumer;
import org.apache.rocketmq.client.apis.consumer.MessageListener;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;

/** Starts push, simple and lite consumers. Each reports a delivery, and then fails or accepts it. */
final class GrpcConsumers {
    private GrpcConsumers() {}

    static Closeable start(ClientConfiguration configuration, Fields options) throws ClientException {
        String group = options.string("group");
        String topic = options.string("topic");
        Map<String, FilterExpression> subscriptions = Map.of(topic, new FilterExpression(options.string("tags", "*")));
        MessageListener listener = message -> report(options, message);
        if (options.has("lite_topics")) {
            LitePushConsumer consumer = GrpcPeer.PROVIDER.newLitePushConsumerBuilder()
                    .setClientConfiguration(configuration)
                    .setConsumerGroup(group)
                    .bindTopic(topic)
                    .setMessageListener(listener)
                    .build();
            for (String liteTopic : options.strings("lite_topics")) {
                consumer.subscribeLite(liteTopic);
            }
            return consumer;
        }
        if (options.flag("simple")) {
            return keepReceiving(listener, GrpcPeer.PROVIDER.newSimpleConsumerBuilder()
                    .setClientConfiguration(configuration)
                    .setConsumerGroup(group)
                    .setSubscriptionExpressions(subscriptions)
                    .setAwaitDuration(Duration.ofSeconds(1))
                    .build());
        }
        return GrpcPeer.PROVIDER.newPushConsumerBuilder()
                .setClientConfiguration(configuration)
                .setConsumerGroup(group)
                .setSubscriptionExpressions(subscriptions)
                .setMessageListener(listener)
                .build();
    }

    private static ConsumeResult report(Fields options, MessageView message) {
        boolean failed = message.getDeliveryAttempt() <= options.integer("fail_first", 0);
        Output.write(Output.event("received")
                .fluentPut("consumer", options.string("consumer"))
                .fluentPut("failed", failed)
                .fluentPut("received_at_ms", System.currentTimeMillis())
                .fluentPutAll(GrpcMessages.describe(message)));
        return failed ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    }

    private static Closeable keepReceiving(MessageListener listener, SimpleConsumer consumer) {
        AtomicBoolean isStopped = new AtomicBoolean();
        new Thread(() -> {
            while (!isStopped.get()) {
                try {
                    for (MessageView message : consumer.receive(32, Duration.ofSeconds(60))) {
                        if (listener.consume(message).equals(ConsumeResult.SUCCESS)) {
                            consumer.ack(message);
                        } else {
                            consumer.changeInvisibleDuration(message, Duration.ofSeconds(1));
                        }
                    }
                } catch (ClientException e) {
                    System.err.println("the simple consumer goes on after: " + Output.describe(e));
                }
            }
        }).start();
        return () -> {
            isStopped.set(true);
            consumer.close();
        };
    }
}
