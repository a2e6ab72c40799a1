package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.io.Closeable;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.producer.SendReceipt;
import org.apache.rocketmq.client.apis.producer.Transaction;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;

/** A producer that answers every check-back alike. */
final class GrpcProducer implements Closeable {
    private final org.apache.rocketmq.client.apis.producer.Producer client;

    GrpcProducer(ClientConfiguration configuration, Fields options) throws ClientException {
        String check = options.string("check", "unknown");
        client = GrpcPeer.PROVIDER.newProducerBuilder()
                .setClientConfiguration(configuration)
                .setTopics(options.has("topics") ? options.strings("topics").toArray(String[]::new) : new String[0])
                .setTransactionChecker(message -> {
                    Output.write(Output.event("checked")
                            .fluentPut("producer", options.string("producer"))
                            .fluentPut("answer", check)
                            .fluentPutAll(GrpcMessages.describe(message)));
                    return TransactionResolution.valueOf(check.toUpperCase(Locale.ROOT));
                })
                .build();
    }

    List<JSONObject> send(Fields command) throws ClientException {
        List<JSONObject> receipts = new ArrayList<>();
        for (Fields message : command.objects("messages")) {
            receipts.add(describe(client.send(GrpcMessages.parse(command.string("topic"), message))));
        }
        return receipts;
    }

    JSONObject sendTransaction(Fields command) throws ClientException {
        Transaction transaction = client.beginTransaction();
        SendReceipt receipt =
                client.send(GrpcMessages.parse(command.string("topic"), command.object("message")), transaction);
        switch (command.string("local")) {
            case "commit" -> transaction.commit();
            case "rollback" -> transaction.rollback();
            default -> { }
        }
        return describe(receipt);
    }

    private static JSONObject describe(SendReceipt receipt) {
        return Output.object().fluentPut("msg_id", receipt.getMessageId().toString());
    }

    @Override
    public void close() throws IOException {
        client.close();
    }
}
