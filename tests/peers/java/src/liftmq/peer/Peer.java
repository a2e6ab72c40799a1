package liftmq.peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSONObject;
import java.io.BufferedReader;
import java.io.InputStreamReader;

/** Runs the commands on stdin, in order, on Apache's Java client. */
public final class Peer {
    private final String nameServer;
    private final BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    private final Registry<Producer> producers = new Registry<>("producer");
    private final Registry<Consumer> consumers = new Registry<>("consumer");

    private Peer(String nameServer) {
        this.nameServer = nameServer;
    }

    public static void main(String[] args) {
        if (args.length != 1 || args[0].isBlank()) {
            System.err.println("usage: Peer NAMESRV");
            System.exit(2);
        }
        Peer peer = new Peer(args[0]);
        Commands.serve(peer.input, peer::run, () -> {
            peer.consumers.all().forEach(Consumer::stop);
            peer.producers.all().forEach(Producer::stop);
        });
    }

    private Object run(Fields command) throws Exception {
        String op = command.string("op");
        return switch (op) {
            case "start_producer" -> started(
                    producers.add(command, () -> new Producer(nameServer, command)).clientId());
            case "start_consumer" -> started(
                    consumers.add(command, () -> new Consumer(nameServer, command)).clientId());
            case "stop_producer" -> {
                producers.remove(command).stop();
                yield true;
            }
            case "stop_consumer" -> {
                consumers.remove(command).stop();
                yield true;
            }
            case "send" -> Sends.send(producers.get(command).client(), command);
            case "hash_select" -> Sends.hashSelect(producers.get(command).client(), command);
            case "request" -> producers.get(command).request(command);
            case "send_transaction" -> producers.get(command).sendTransaction(command);
            case "assigned" -> consumers.get(command).assigned();
            case "allocate" -> Allocation.allocate(command);
            case "query_by_key" -> Queries.byKey(producers.get(command), command);
            case "query_by_id" -> Queries.byId(producers.get(command), command);
            case "trace" -> Traces.read(producers.get(command), command);
            case "lite_pull" -> LitePull.poll(nameServer, command);
            case "run_node" -> runNode(command);
            default -> throw new IllegalArgumentException("unknown op " + op);
        };
    }

    /** A node takes over the input and the output, and ends the process unless it fails. */
    private Object runNode(Fields command) throws Exception {
        Workload workload = Workload.parse(command.object("workload"));
        if (command.string("role").equals("producer")) {
            ProducerNode.run(nameServer, workload, input);
        } else {
            ConsumerNode.run(nameServer, workload, input);
        }
        Runtime.getRuntime().halt(0);
        return null;
    }

    private static JSONObject started(String clientId) {
        return Output.object().fluentPut("client_id", clientId);
    }
}
