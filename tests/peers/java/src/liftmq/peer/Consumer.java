package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.impl.consumer.RebalanceImpl;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.common.MixAll;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageQueue;

/** A running push consumer of one topic. */
@SuppressWarnings("deprecation") // 5.x deprecates namespace v1, and both deprecate access to the implementation.
final class Consumer {
    private static final int RETRY_ROUTE_ATTEMPTS = 20;

    private final DefaultMQPushConsumer client;
    private final Handler handler;
    private final String topic;

    Consumer(String nameServer, Fields options) throws Exception {
        topic = options.string("topic");
        client = new DefaultMQPushConsumer(
                options.string("namespace", null),
                options.string("group"),
                ClientOptions.signer(options),
                Allocation.strategy(options),
                options.flag("trace"),
                null);
        ClientOptions.apply(client, nameServer);
        configure(options);
        handler = new Handler(nameServer, options);
        try {
            handler.register(client, options.flag("orderly"));
            client.start();
            if (!options.flag("broadcast")) {
                findRetryTopic();
            }
        } catch (Exception e) {
            stop();
            throw e;
        }
    }

    private void configure(Fields options) throws Exception {
        if (options.has("sql")) {
            client.subscribe(topic, MessageSelector.bySql(options.string("sql")));
        } else {
            client.subscribe(topic, options.string("tags", "*"));
        }
        if (options.flag("broadcast")) {
            Compat.broadcast(client);
        }
        String from = options.string("from", "first");
        client.setConsumeFromWhere(switch (from) {
            case "first" -> ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET;
            case "last" -> ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET;
            default -> throw new IllegalArgumentException("unknown start position " + from);
        });
        client.setMaxReconsumeTimes(options.integer("max_reconsume_times", client.getMaxReconsumeTimes()));
        client.setConsumeThreadMin(4);
        client.setConsumeThreadMax(client.getConsumeThreadMin());
        // Lets running handlers finish, so that the last commit covers what was reported.
        client.setAwaitTerminationMillisWhenShutdown(5_000);
    }

    /** The first heartbeat creates the retry topic, which the client would notice only 30 s later. */
    private void findRetryTopic() throws InterruptedException {
        String retryTopic = MixAll.getRetryTopic(client.getConsumerGroup());
        Set<String> brokers = brokersOf(client.withNamespace(topic));
        for (int i = 0; i < RETRY_ROUTE_ATTEMPTS && !brokersOf(retryTopic).containsAll(brokers); i++) {
            Thread.sleep(50);
            instance().updateTopicRouteInfoFromNameServer(retryTopic);
        }
        instance().rebalanceImmediately();
    }

    private Set<String> brokersOf(String fullTopic) {
        return rebalance().getTopicSubscribeInfoTable().getOrDefault(fullTopic, Set.of()).stream()
                .map(MessageQueue::getBrokerName)
                .collect(Collectors.toSet());
    }

    List<JSONObject> assigned() {
        String fullTopic = client.withNamespace(topic);
        return rebalance().getProcessQueueTable().entrySet().stream()
                .filter(entry -> entry.getKey().getTopic().equals(fullTopic) && !entry.getValue().isDropped())
                .map(Map.Entry::getKey)
                .sorted()
                .map(Messages::describeQueue)
                .toList();
    }

    String clientId() {
        return instance().getClientId();
    }

    void stop() {
        client.shutdown();
        handler.stop();
    }

    private RebalanceImpl rebalance() {
        return client.getDefaultMQPushConsumerImpl().getRebalanceImpl();
    }

    private MQClientInstance instance() {
        return client.getDefaultMQPushConsumerImpl().getmQClientFactory();
    }
}
