package liftmq.peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStreamReader;
import java.time.Duration;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientConfigurationBuilder;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;

/** Runs the commands on stdin, in order, on Apache's Java client for gRPC. */
public final class GrpcPeer {
    static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();

    private final String endpoints;
    private final Registry<GrpcProducer> producers = new Registry<>("producer");
    private final Registry<Closeable> consumers = new Registry<>("consumer");

    private GrpcPeer(String endpoints) {
        this.endpoints = endpoints;
    }

    public static void main(String[] args) {
        GrpcPeer peer = new GrpcPeer(args[0].replace("grpc://", ""));
        Commands.serve(new BufferedReader(new InputStreamReader(System.in, UTF_8)), peer::run, peer::stop);
    }

    private Object run(Fields command) throws Exception {
        String op = command.string("op");
        switch (op) {
            case "start_producer" -> producers.add(command, () -> new GrpcProducer(configuration(command), command));
            case "start_consumer" -> consumers.add(command, () -> GrpcConsumers.start(configuration(command), command));
            case "stop_producer" -> producers.remove(command).close();
            case "stop_consumer" -> consumers.remove(command).close();
            case "send" -> {
                return producers.get(command).send(command);
            }
            case "send_transaction" -> {
                return producers.get(command).sendTransaction(command);
            }
            default -> throw new IllegalArgumentException("unknown op " + op);
        }
        return true;
    }

    /** TLS stays on, as it is by default. The client then trusts any certificate. */
    private ClientConfiguration configuration(Fields options) {
        ClientConfigurationBuilder builder =
                ClientConfiguration.newBuilder().setEndpoints(endpoints).setRequestTimeout(Duration.ofSeconds(30));
        if (options.has("access_key")) {
            builder.setCredentialProvider(
                    new StaticSessionCredentialsProvider(options.string("access_key"), options.string("secret_key")));
        }
        return builder.build();
    }

    private void stop() throws IOException {
        for (Closeable consumer : consumers.all()) {
            consumer.close();
        }
        for (GrpcProducer producer : producers.all()) {
            producer.close();
        }
    }
}
