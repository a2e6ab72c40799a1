package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.nio.ByteBuffer;
import java.util.Base64;
import java.util.List;
import java.util.TreeMap;
import org.apache.rocketmq.client.apis.message.Message;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;

/** Converts the gRPC client's messages from and to JSON. */
final class GrpcMessages {
    private GrpcMessages() {}

    static Message parse(String topic, Fields fields) {
        MessageBuilder builder = GrpcPeer.PROVIDER.newMessageBuilder().setTopic(topic);
        builder.setBody(Base64.getDecoder().decode(fields.string("body")));
        for (String name : fields.names().stream().filter(fields::has).toList()) {
            switch (name) {
                case "tag" -> builder.setTag(fields.string(name));
                case "keys" -> builder.setKeys(fields.strings(name).toArray(String[]::new));
                case "message_group" -> builder.setMessageGroup(fields.string(name));
                case "lite_topic" -> builder.setLiteTopic(fields.string(name));
                case "priority" -> builder.setPriority(fields.integer(name));
                case "delay_ms" -> builder.setDeliveryTimestamp(System.currentTimeMillis() + fields.integer(name));
                case "properties" -> {
                    Fields properties = fields.object(name);
                    properties.names().forEach(key -> builder.addProperty(key, properties.string(key)));
                }
                default -> { }
            }
        }
        return builder.build();
    }

    static JSONObject describe(MessageView message) {
        ByteBuffer buffer = message.getBody();
        byte[] body = new byte[buffer.remaining()];
        buffer.get(body);
        return Output.object()
                .fluentPut("topic", message.getTopic())
                .fluentPut("msg_id", message.getMessageId().toString())
                .fluentPut("tag", message.getTag().orElse(null))
                .fluentPut("keys", List.copyOf(message.getKeys()))
                .fluentPut("properties", new TreeMap<>(message.getProperties()))
                .fluentPut("message_group", message.getMessageGroup().orElse(null))
                .fluentPut("lite_topic", message.getLiteTopic().orElse(null))
                .fluentPut("priority", message.getPriority().orElse(null))
                .fluentPut("reconsume_times", message.getDeliveryAttempt() - 1)
                .fluentPut("born_at_ms", message.getBornTimestamp())
                .fluentPut("body", Base64.getEncoder().encodeToString(body));
    }
}
