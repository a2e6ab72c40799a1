package liftmq.peer;

import java.io.BufferedReader;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.MessageQueueSelector;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** A history's producer, on the client's own settings. A failed send's outcome is unknown, as Java does not say. */
@SuppressWarnings("deprecation") // The alternative to maxOffset is a whole admin client.
final class ProducerNode implements TransactionListener {
    private static final int TICK_MILLIS = 20;
    private static final MessageQueueSelector BY_HASH = new SelectMessageQueueByHash();

    private final Workload workload;
    private final TransactionMQProducer client;
    /** Java keeps a key's order only if each send waits for the one before. */
    private final Map<Integer, ExecutorService> keyThreads = new ConcurrentHashMap<>();

    private final ExecutorService transactionThreads = Executors.newCachedThreadPool();
    private final Map<Long, Boolean> decisions = new ConcurrentHashMap<>();
    private final AtomicInteger queueCount = new AtomicInteger();

    private ProducerNode(Workload workload) {
        this.workload = workload;
        client = new TransactionMQProducer(workload.plainTopic());
    }

    /** Sends until there is a line of input, and returns at the end of the input. */
    static void run(String nameServer, Workload workload, BufferedReader input) throws Exception {
        ProducerNode node = new ProducerNode(workload);
        node.start(nameServer);
        Output.line("ready");
        long start = System.nanoTime();
        long number = 0;
        while (!input.ready()) {
            for (long due = (System.nanoTime() - start) / 1_000_000 * workload.rate() / 1000; number < due; number++) {
                node.send(number);
            }
            Thread.sleep(TICK_MILLIS);
        }
        Output.line("issued " + number);
        input.skip(Long.MAX_VALUE);
        node.client.shutdown();
    }

    private void start(String nameServer) throws Exception {
        client.setNamesrvAddr(nameServer);
        client.setSendMsgTimeout(workload.sendTimeoutMillis());
        client.setTransactionListener(this);
        client.start();
        // So that the first sends do not pay for a cold JVM's connections.
        while (true) {
            try {
                for (MessageQueue queue : client.fetchPublishMessageQueues(workload.plainTopic())) {
                    client.maxOffset(queue);
                }
                return;
            } catch (MQClientException | IllegalStateException e) {
                Thread.sleep(100);
            }
        }
    }

    private void send(long number) {
        long began = Workload.now();
        if (number % workload.transactionEvery() == 0) {
            transactionThreads.execute(() -> transact(number, began));
        } else if (number % 4 == 1) {
            int key = (int) (number / 4 % workload.keys());
            keyThreads
                    .computeIfAbsent(key, unused -> Executors.newSingleThreadExecutor())
                    .execute(() -> report(number, Integer.toString(key), sendOrdered(number, key, began), began));
        } else {
            sendPlain(number, began);
        }
    }

    private void sendPlain(long number, long began) {
        try {
            client.send(new Message(workload.plainTopic(), Workload.body(number)), new SendCallback() {
                @Override
                public void onSuccess(SendResult result) {
                    report(number, "plain", outcome(result), began);
                }

                @Override
                public void onException(Throwable error) {
                    report(number, "plain", "unknown", began);
                }
            });
        } catch (Exception e) {
            report(number, "plain", "unknown", began);
        }
    }

    /** As with liftmq, the time behind earlier sends of the key counts towards the time-out. */
    private String sendOrdered(long number, int key, long began) {
        long millisLeft = workload.sendTimeoutMillis() - (Workload.now() - began) / 1000;
        if (millisLeft <= 0) {
            return "not_stored";
        }
        MessageQueueSelector selector = (queues, message, argument) -> {
            int before = queueCount.getAndSet(queues.size());
            if (before != 0 && before != queues.size()) {
                Output.line("rerouted");
            }
            return BY_HASH.select(queues, message, argument);
        };
        try {
            return outcome(
                    client.send(new Message(workload.orderedTopic(), Workload.body(number)), selector, key, millisLeft));
        } catch (Exception e) {
            return "unknown";
        }
    }

    private void transact(long number, long began) {
        String outcome;
        try {
            outcome = outcome(
                    client.sendMessageInTransaction(new Message(workload.plainTopic(), Workload.body(number)), number));
        } catch (Exception e) {
            outcome = "unknown";
        }
        report(number, decisions.computeIfAbsent(number, unused -> false) ? "commit" : "rollback", outcome, began);
    }

    @Override
    public LocalTransactionState executeLocalTransaction(Message message, Object number) {
        long turn = (Long) number / workload.transactionEvery();
        decisions.put((Long) number, turn % 2 == 0);
        return turn % 4 >= 2 ? LocalTransactionState.UNKNOW : decision((Long) number);
    }

    @Override
    public LocalTransactionState checkLocalTransaction(MessageExt message) {
        return decision(Workload.numberOf(message.getBody()));
    }

    private LocalTransactionState decision(long number) {
        Boolean commits = decisions.get(number);
        if (commits == null) {
            return LocalTransactionState.UNKNOW;
        }
        return commits ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.ROLLBACK_MESSAGE;
    }

    private static String outcome(SendResult result) {
        return result.getSendStatus() == SendStatus.SEND_OK ? "stored" : "unconfirmed";
    }

    private static void report(long number, String kind, String outcome, long began) {
        Output.line("sent " + number + " " + kind + " " + outcome + " " + began + " " + Workload.now());
    }
}
