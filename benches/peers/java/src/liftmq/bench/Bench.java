package liftmq.bench;

/** The driver of Apache's Java client for remoting. */
public final class Bench {
    private static final int LONGEST_WARMUP = 6;

    private Bench() {}

    public static void main(String[] args) {
        Rounds.run(args, LONGEST_WARMUP, options -> switch (options.work) {
            case "send" -> new SendWork(options);
            case "consume", "consume-keyed", "pop" -> new ConsumeWork(options);
            case "latency" -> new LatencyWork(options);
            default -> throw new IllegalArgumentException("unknown work '" + options.work + "'");
        });
    }
}
