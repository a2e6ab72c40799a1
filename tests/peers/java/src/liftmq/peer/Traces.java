package liftmq.peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSONObject;
import java.util.ArrayList;
import java.util.List;
import org.apache.rocketmq.client.trace.TraceBean;
import org.apache.rocketmq.client.trace.TraceContext;
import org.apache.rocketmq.client.trace.TraceDataEncoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.topic.TopicValidator;

/** Reads a message's trace records the way Apache's tools do: by key, then through their decoder. */
final class Traces {
    private Traces() {}

    static List<JSONObject> read(Producer producer, Fields command) throws Exception {
        String id = command.string("msg_id");
        List<JSONObject> records = new ArrayList<>();
        for (MessageExt carrier : Queries.find(producer, TopicValidator.RMQ_SYS_TRACE_TOPIC, id)) {
            String text = new String(carrier.getBody(), UTF_8);
            for (TraceContext context : TraceDataEncoder.decoderFromTraceDataString(text)) {
                // One trace message carries the records of many messages.
                context.getTraceBeans().stream()
                        .filter(bean -> id.equals(bean.getMsgId()))
                        .forEach(bean -> records.add(describe(context, bean)));
            }
        }
        return records;
    }

    private static JSONObject describe(TraceContext context, TraceBean bean) {
        return Output.object()
                .fluentPut("type", context.getTraceType().name())
                .fluentPut("at_ms", context.getTimeStamp())
                .fluentPut("region", context.getRegionId())
                .fluentPut("group", context.getGroupName())
                .fluentPut("cost_ms", context.getCostTime())
                .fluentPut("success", context.isSuccess())
                .fluentPut("request_id", context.getRequestId())
                .fluentPut("context_code", context.getContextCode())
                .fluentPut("topic", bean.getTopic())
                .fluentPut("msg_id", bean.getMsgId())
                .fluentPut("offset_msg_id", bean.getOffsetMsgId())
                .fluentPut("tag", bean.getTags())
                .fluentPut("keys", bean.getKeys())
                .fluentPut("store_host", bean.getStoreHost())
                .fluentPut("body_length", bean.getBodyLength())
                .fluentPut("retry_times", bean.getRetryTimes())
                .fluentPut("msg_type", bean.getMsgType() == null ? null : bean.getMsgType().name())
                .fluentPut("transaction_id", bean.getTransactionId())
                .fluentPut(
                        "transaction_state",
                        bean.getTransactionState() == null ? null : Transactions.name(bean.getTransactionState()))
                .fluentPut("from_check", bean.isFromTransactionCheck());
    }
}
