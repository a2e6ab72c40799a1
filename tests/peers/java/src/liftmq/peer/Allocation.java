package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import java.util.Set;
import org.apache.rocketmq.client.consumer.AllocateMessageQueueStrategy;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMachineRoomNearby;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragelyByCircle;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueByMachineRoom;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueConsistentHash;
import org.apache.rocketmq.common.message.MessageQueue;

/** Apache's queue allocation strategies. */
final class Allocation {
    private Allocation() {}

    static List<List<JSONObject>> allocate(Fields command) {
        return command.objects("cases").stream().map(Allocation::share).toList();
    }

    private static List<JSONObject> share(Fields fields) {
        String topic = fields.string("topic");
        // The strategies count on the sorting that a rebalance does first.
        List<MessageQueue> queues = fields.objects("queues").stream()
                .map(queue -> Messages.parseQueue(topic, queue))
                .sorted()
                .toList();
        List<String> clientIds = fields.strings("client_ids").stream().sorted().toList();
        return strategy(fields).allocate("group", fields.string("client_id"), queues, clientIds).stream()
                .map(Messages::describeQueue)
                .toList();
    }

    static AllocateMessageQueueStrategy strategy(Fields options) {
        String name = options.string("strategy", "average");
        return name.equals("nearby")
                ? new AllocateMachineRoomNearby(basic(options.string("inner", "average"), options), new RoomPrefix())
                : basic(name, options);
    }

    private static AllocateMessageQueueStrategy basic(String name, Fields options) {
        return switch (name) {
            case "average" -> new AllocateMessageQueueAveragely();
            case "circle" -> new AllocateMessageQueueAveragelyByCircle();
            case "consistent_hash" -> options.has("virtual_nodes")
                    ? new AllocateMessageQueueConsistentHash(options.integer("virtual_nodes"))
                    : new AllocateMessageQueueConsistentHash();
            case "machine_room" -> {
                AllocateMessageQueueByMachineRoom strategy = new AllocateMessageQueueByMachineRoom();
                strategy.setConsumeridcs(Set.copyOf(options.strings("rooms")));
                yield strategy;
            }
            default -> throw new IllegalArgumentException("unknown strategy " + name);
        };
    }

    private static final class RoomPrefix implements AllocateMachineRoomNearby.MachineRoomResolver {
        @Override
        public String brokerDeployIn(MessageQueue queue) {
            return room(queue.getBrokerName());
        }

        @Override
        public String consumerDeployIn(String clientId) {
            return room(clientId);
        }

        private static String room(String name) {
            return name.split("@", 2)[0];
        }
    }
}
