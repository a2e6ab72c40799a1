package liftmq.peer;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientIDSetter;
import org.apache.rocketmq.common.message.MessageExt;

/** Ends transactions and answers check-backs as each command planned. */
final class Transactions implements TransactionListener {
    /** A null check leaves the answer to the producer's default. */
    record Plan(LocalTransactionState local, LocalTransactionState check) {
        static Plan parse(Fields command) {
            return new Plan(
                    state(command.string("local")), command.has("check") ? state(command.string("check")) : null);
        }
    }

    private final String producer;
    private final LocalTransactionState defaultCheck;
    private final Map<String, LocalTransactionState> checks = new ConcurrentHashMap<>();

    Transactions(String producer, LocalTransactionState defaultCheck) {
        this.producer = producer;
        this.defaultCheck = defaultCheck;
    }

    @Override
    public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
        Plan plan = (Plan) argument;
        if (plan.check() != null) {
            checks.put(MessageClientIDSetter.getUniqID(message), plan.check());
        }
        return plan.local();
    }

    @Override
    public LocalTransactionState checkLocalTransaction(MessageExt message) {
        LocalTransactionState answer = checks.getOrDefault(Messages.id(message), defaultCheck);
        Output.write(Output.event("checked")
                .fluentPut("producer", producer)
                .fluentPut("answer", name(answer))
                .fluentPutAll(Messages.describeStored(message)));
        return answer;
    }

    static LocalTransactionState state(String name) {
        return switch (name) {
            case "commit" -> LocalTransactionState.COMMIT_MESSAGE;
            case "rollback" -> LocalTransactionState.ROLLBACK_MESSAGE;
            case "unknown" -> LocalTransactionState.UNKNOW;
            default -> throw new IllegalArgumentException("unknown transaction state " + name);
        };
    }

    static String name(LocalTransactionState state) {
        return switch (state) {
            case COMMIT_MESSAGE -> "commit";
            case ROLLBACK_MESSAGE -> "rollback";
            case UNKNOW -> "unknown";
        };
    }
}
