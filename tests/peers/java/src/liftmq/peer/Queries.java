package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.util.List;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.common.message.MessageExt;

/** Look-ups in the brokers' key index. */
@SuppressWarnings("deprecation") // 5.x deprecates namespace v1.
final class Queries {
    /** The most that a stock broker returns. */
    private static final int MAX_RESULTS = 64;
    /** The response code, whose class is in a different package in each version. */
    private static final int NO_MESSAGE = 208;

    private Queries() {}

    static List<JSONObject> byKey(Producer producer, Fields command) throws Exception {
        return find(producer, topic(producer, command), command.string("key")).stream()
                .map(Messages::describeStored)
                .toList();
    }

    static List<JSONObject> byId(Producer producer, Fields command) throws Exception {
        try {
            MessageExt message = producer.instance()
                    .getMQAdminImpl()
                    .queryMessageByUniqKey(topic(producer, command), command.string("msg_id"));
            return message == null ? List.of() : List.of(Messages.describeStored(message));
        } catch (MQClientException e) {
            return emptyIfNotFound(e);
        }
    }

    static List<MessageExt> find(Producer producer, String fullTopic, String key) throws Exception {
        try {
            return producer.instance()
                    .getMQAdminImpl()
                    .queryMessage(fullTopic, key, MAX_RESULTS, 0, Long.MAX_VALUE)
                    .getMessageList();
        } catch (MQClientException e) {
            return emptyIfNotFound(e);
        }
    }

    private static String topic(Producer producer, Fields command) {
        return producer.client().withNamespace(command.string("topic"));
    }

    private static <T> List<T> emptyIfNotFound(MQClientException e) throws MQClientException {
        if (e.getResponseCode() != NO_MESSAGE) {
            throw e;
        }
        return List.of();
    }
}
