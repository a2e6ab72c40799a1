package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.util.ArrayList;
import java.util.List;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageQueue;

/** A lite pull consumer that lives for one command. */
final class LitePull {
    private static final long PATIENCE_NANOS = 45_000_000_000L;

    private LitePull() {}

    @SuppressWarnings("deprecation") // 5.x renames commitSync.
    static List<JSONObject> poll(String nameServer, Fields command) throws Exception {
        DefaultLitePullConsumer client = new DefaultLitePullConsumer(command.string("group"));
        ClientOptions.apply(client, nameServer);
        client.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        client.setAutoCommit(false);
        String topic = command.string("topic");
        MessageQueue queue = command.has("assign") ? Messages.parseQueue(topic, command.object("assign")) : null;
        if (queue == null) {
            client.subscribe(topic, "*");
        } else {
            // Paused before any pull task exists: one that is under way can swallow the seek.
            client.assign(List.of(queue));
            client.pause(List.of(queue));
        }
        client.start();
        try {
            if (queue != null) {
                client.seek(queue, command.longInteger("seek"));
                client.resume(List.of(queue));
            }
            List<JSONObject> received = new ArrayList<>();
            long start = System.nanoTime();
            while (received.size() < command.integer("count") && System.nanoTime() - start < PATIENCE_NANOS) {
                client.poll(100).forEach(message -> received.add(Messages.describeStored(message)));
            }
            client.commitSync();
            return received;
        } finally {
            client.shutdown();
        }
    }
}
