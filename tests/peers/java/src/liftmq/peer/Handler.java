package liftmq.peer;

import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** What a consumer does with each delivery: report it, then fail it, answer it or just accept it. */
final class Handler {
    private final String consumer;
    private final int failFirst;
    private final Replier replier;

    Handler(String nameServer, Fields options) throws MQClientException {
        consumer = options.string("consumer");
        failFirst = options.integer("fail_first", 0);
        replier = options.has("reply_prefix") ? new Replier(nameServer, options) : null;
    }

    void register(DefaultMQPushConsumer client, boolean orderly) {
        if (orderly) {
            client.registerMessageListener(
                    (MessageListenerOrderly) (messages, context) -> handle(messages, context.getMessageQueue())
                            ? ConsumeOrderlyStatus.SUCCESS
                            : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT);
        } else {
            client.registerMessageListener(
                    (MessageListenerConcurrently) (messages, context) -> handle(messages, context.getMessageQueue())
                            ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS
                            : ConsumeConcurrentlyStatus.RECONSUME_LATER);
        }
    }

    private boolean handle(List<MessageExt> messages, MessageQueue queue) {
        // The client's batch size is left at 1.
        MessageExt message = messages.get(0);
        boolean failed = message.getReconsumeTimes() < failFirst;
        Output.write(Output.event("received")
                .fluentPut("consumer", consumer)
                .fluentPut("failed", failed)
                .fluentPut("received_at_ms", System.currentTimeMillis())
                .fluentPutAll(Messages.describeStored(message))
                .fluentPut("broker", queue.getBrokerName()));
        if (!failed && replier != null) {
            replier.answer(message);
        }
        return !failed;
    }

    void stop() {
        if (replier != null) {
            replier.stop();
        }
    }
}
