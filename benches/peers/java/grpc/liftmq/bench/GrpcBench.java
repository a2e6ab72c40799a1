package liftmq.bench;

import java.time.Duration;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;

/** The driver of Apache's Java client for gRPC. */
public final class GrpcBench {
    static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    /** Its least warm-up is long already. */
    private static final int LONGEST_WARMUP = 2;

    private GrpcBench() {}

    public static void main(String[] args) {
        Rounds.run(args, LONGEST_WARMUP, options -> switch (options.work) {
            case "send" -> new GrpcSendWork(options);
            case "consume" -> new GrpcConsumeWork(options);
            default -> throw new IllegalArgumentException("unknown work '" + options.work + "'");
        });
    }

    /** In plain text, as liftmq's driver is. */
    static ClientConfiguration configuration(Options options) {
        return ClientConfiguration.newBuilder()
                .setEndpoints(options.nameServer.replace("grpc://", ""))
                .enableSsl(false)
                .setRequestTimeout(Duration.ofSeconds(10))
                .build();
    }
}
