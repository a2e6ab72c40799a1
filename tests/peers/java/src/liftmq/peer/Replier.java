package liftmq.peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.MessageExt;

/** Answers requests with a prefix and their own body. */
final class Replier {
    private final String consumer;
    private final byte[] prefix;
    private final DefaultMQProducer producer;

    Replier(String nameServer, Fields options) throws MQClientException {
        consumer = options.string("consumer");
        prefix = options.string("reply_prefix").getBytes(UTF_8);
        // No namespace: the reply topic belongs to the cluster.
        producer = new DefaultMQProducer("replier-" + consumer, ClientOptions.signer(options));
        ClientOptions.apply(producer, nameServer);
        producer.setSendMsgTimeout(10_000);
        producer.start();
    }

    void answer(MessageExt request) {
        if (MessageUtil.getReplyToClient(request) == null) {
            return;
        }
        byte[] body = ByteBuffer.allocate(prefix.length + request.getBody().length)
                .put(prefix)
                .put(request.getBody())
                .array();
        try {
            producer.send(MessageUtil.createReplyMessage(request, body));
        } catch (Exception e) {
            Output.write(Output.event("reply_failed")
                    .fluentPut("consumer", consumer)
                    .fluentPut("msg_id", request.getMsgId())
                    .fluentPut("reason", Output.describe(e)));
        }
    }

    void stop() {
        producer.shutdown();
    }
}
