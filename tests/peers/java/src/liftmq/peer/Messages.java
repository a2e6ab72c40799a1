package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageClientIDSetter;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/** Converts messages and queues from and to JSON. */
final class Messages {
    private Messages() {}

    static Message parse(String topic, Fields fields) {
        Message message = new Message(topic, Base64.getDecoder().decode(fields.string("body")));
        message.setFlag(fields.integer("flag", 0));
        if (fields.has("tag")) {
            message.setTags(fields.string("tag"));
        }
        if (fields.has("keys") && !fields.strings("keys").isEmpty()) {
            message.setKeys(fields.strings("keys"));
        }
        if (fields.has("properties")) {
            Fields properties = fields.object("properties");
            // Not putUserProperty, so that tests can set RocketMQ's own properties too.
            properties.names().forEach(name -> MessageAccessor.putProperty(message, name, properties.string(name)));
        }
        if (fields.has("delay_level")) {
            message.setDelayTimeLevel(fields.integer("delay_level"));
        }
        return message;
    }

    static JSONObject describe(Message message) {
        String keys = message.getKeys();
        Map<String, String> properties = message.getProperties() == null ? Map.of() : message.getProperties();
        return Output.object()
                .fluentPut("topic", message.getTopic())
                .fluentPut("tag", message.getTags())
                .fluentPut("keys", keys == null || keys.isBlank() ? List.of() : List.of(keys.trim().split(" +")))
                .fluentPut("properties", new TreeMap<>(properties))
                .fluentPut("flag", message.getFlag())
                .fluentPut("body", Base64.getEncoder().encodeToString(message.getBody()));
    }

    static JSONObject describeStored(MessageExt message) {
        String offsetId = message instanceof MessageClientExt client ? client.getOffsetMsgId() : message.getMsgId();
        return describe(message)
                .fluentPut("broker", message.getBrokerName())
                .fluentPut("queue", message.getQueueId())
                .fluentPut("offset", message.getQueueOffset())
                .fluentPut("msg_id", id(message))
                .fluentPut("offset_msg_id", offsetId)
                .fluentPut("sys_flag", message.getSysFlag())
                .fluentPut("reconsume_times", message.getReconsumeTimes())
                .fluentPut("born_at_ms", message.getBornTimestamp())
                .fluentPut("stored_at_ms", message.getStoreTimestamp())
                .fluentPut("born_host", String.valueOf(message.getBornHost()).replace("/", ""))
                .fluentPut("store_host", String.valueOf(message.getStoreHost()).replace("/", ""));
    }

    /** The id that a consumer sees. In a check-back, getMsgId gives the offset id instead. */
    static String id(MessageExt message) {
        return Objects.requireNonNullElse(MessageClientIDSetter.getUniqID(message), message.getMsgId());
    }

    static MessageQueue parseQueue(String topic, Fields fields) {
        return new MessageQueue(topic, fields.string("broker"), fields.integer("queue"));
    }

    static JSONObject describeQueue(MessageQueue queue) {
        return Output.object().fluentPut("broker", queue.getBrokerName()).fluentPut("queue", queue.getQueueId());
    }
}
