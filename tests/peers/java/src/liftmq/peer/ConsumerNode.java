package liftmq.peer;

import java.io.BufferedReader;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** A history's consumers of both topics, on the client's own settings but for the lock lease. */
final class ConsumerNode {
    private ConsumerNode() {}

    /** Returns at the end of the input. */
    static void run(String nameServer, Workload workload, BufferedReader input) throws Exception {
        int lease = workload.lockLeaseMillis();
        System.setProperty("rocketmq.client.rebalance.lockMaxLiveTime", Integer.toString(lease));
        System.setProperty("rocketmq.client.rebalance.lockInterval", Integer.toString(lease / 3));

        MessageListenerConcurrently concurrently =
                (messages, context) -> handle(workload, messages, context.getMessageQueue())
                        ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS
                        : ConsumeConcurrentlyStatus.RECONSUME_LATER;
        MessageListenerOrderly orderly = (messages, context) -> handle(workload, messages, context.getMessageQueue())
                ? ConsumeOrderlyStatus.SUCCESS
                : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
        DefaultMQPushConsumer plain =
                start(nameServer, workload.plainTopic(), client -> client.registerMessageListener(concurrently));
        DefaultMQPushConsumer ordered =
                start(nameServer, workload.orderedTopic(), client -> client.registerMessageListener(orderly));
        Output.line("ready");
        input.skip(Long.MAX_VALUE);
        plain.shutdown();
        ordered.shutdown();
    }

    /** Builds and starts a consumer until that works, as an application's supervisor would. */
    private static DefaultMQPushConsumer start(
            String nameServer, String topic, java.util.function.Consumer<DefaultMQPushConsumer> listen)
            throws MQClientException, InterruptedException {
        while (true) {
            DefaultMQPushConsumer client = new DefaultMQPushConsumer(topic);
            client.setNamesrvAddr(nameServer);
            client.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            client.setSuspendCurrentQueueTimeMillis(10);
            client.subscribe(topic, "*");
            listen.accept(client);
            try {
                client.start();
                return client;
            } catch (MQClientException | IllegalStateException e) {
                Output.line("note " + Output.describe(e).replace('\n', ' '));
                client.shutdown();
                Thread.sleep(100);
            }
        }
    }

    private static boolean handle(Workload workload, List<MessageExt> messages, MessageQueue queue) {
        // The client's batch size is left at 1.
        MessageExt message = messages.get(0);
        long number = Workload.numberOf(message.getBody());
        boolean accepts = workload.accepts(number, message.getReconsumeTimes());
        Output.line("got " + Long.toUnsignedString(number) + " " + queue.getBrokerName() + "/" + queue.getQueueId()
                + (accepts ? " handled " : " failed ") + Workload.now());
        return accepts;
    }
}
