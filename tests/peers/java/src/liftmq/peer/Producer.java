package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.client.producer.TransactionSendResult;
import org.apache.rocketmq.common.message.Message;

/** A running producer. It is Apache's transactional kind, which sends ordinary messages as any other. */
@SuppressWarnings("deprecation") // 5.x deprecates namespace v1, and both deprecate access to the implementation.
final class Producer {
    /** A starved broker answers this, and 4.9 does not retry it. */
    private static final int SYSTEM_BUSY = 2;

    private final TransactionMQProducer client;

    Producer(String nameServer, Fields options) throws MQClientException {
        String name = options.string("producer");
        client = new TransactionMQProducer(
                options.string("namespace", null),
                options.string("group", name),
                ClientOptions.signer(options),
                options.flag("trace"),
                null);
        ClientOptions.apply(client, nameServer);
        // Apache's 3 s is too short for a cold JVM on a busy machine.
        client.setSendMsgTimeout(options.integer("timeout_ms", 45_000));
        client.addRetryResponseCode(SYSTEM_BUSY);
        client.setTransactionListener(new Transactions(name, Transactions.state(options.string("check", "unknown"))));
        client.start();
        instance().getMQAdminImpl().setTimeoutMillis(client.getMqClientApiTimeout());
    }

    DefaultMQProducer client() {
        return client;
    }

    MQClientInstance instance() {
        return client.getDefaultMQProducerImpl().getMqClientFactory();
    }

    String clientId() {
        return instance().getClientId();
    }

    JSONObject request(Fields command) throws Exception {
        Message message = Messages.parse(command.string("topic"), command.object("message"));
        heartbeat(command.string("topic"));
        return Messages.describe(client.request(message, command.integer("timeout_ms", 10_000)));
    }

    JSONObject sendTransaction(Fields command) throws Exception {
        Message message = Messages.parse(command.string("topic"), command.object("message"));
        TransactionSendResult result = client.sendMessageInTransaction(message, Transactions.Plan.parse(command));
        heartbeat(command.string("topic"));
        return Sends.receipt(result).fluentPut("local", Transactions.name(result.getLocalTransactionState()));
    }

    /** Replies and check-backs reach only a producer that has sent a heartbeat, and the next may be 30 s off. */
    private void heartbeat(String topic) {
        instance().updateTopicRouteInfoFromNameServer(client.withNamespace(topic));
        instance().sendHeartbeatToAllBrokerWithLock();
    }

    void stop() {
        client.shutdown();
    }
}
