package liftmq.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.function.Function;

/** Warms a client up, then runs one measured round for each request on stdin. */
final class Rounds {
    private static final double WARMUP_ROUND_SECS = 2;
    private static final double SETTLED_JIT_SHARE = 0.03;

    private Rounds() {}

    /** The warm-up ends after {@code longestWarmup} times its least length, whatever the JIT is doing. */
    static void run(String[] args, int longestWarmup, Function<Options, Work> choose) {
        Options options;
        Work work;
        try {
            options = new Options(args);
            work = choose.apply(options);
            options.refuseTheRest();
        } catch (IllegalArgumentException e) {
            System.err.println(e.getMessage() + "\n" + Options.USAGE);
            System.exit(2);
            return;
        }
        // Libraries print now and then, and stdout belongs to the results.
        PrintStream results = System.out;
        System.setOut(System.err);
        try {
            work.start();
            warmUp(work, options.warmupSecs, options.warmupSecs * longestWarmup);
            serve(work, options, results);
        } catch (Exception | Error e) {
            e.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        // No shutdown: it would wait for replies that a minimal sink never sends.
        Runtime.getRuntime().halt(0);
    }

    /** In several rounds, so that the JIT has also seen a round's start and end. */
    private static void warmUp(Work work, double leastSecs, double mostSecs) throws Exception {
        long began = System.nanoTime();
        double secs = 0;
        double jitShare = 1;
        while (secs < leastSecs || (jitShare > SETTLED_JIT_SHARE && secs < mostSecs)) {
            jitShare = work.round(Math.min(WARMUP_ROUND_SECS, leastSecs)).jitShare();
            secs = (System.nanoTime() - began) / 1e9;
        }
    }

    private static void serve(Work work, Options options, PrintStream results) throws Exception {
        results.println("{\"ready\":true}");

        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            if (!line.strip().equals("round")) {
                throw new IllegalArgumentException("expected 'round', got '" + line + "'");
            }
            results.println(work.round(options.roundSecs).toJson());
        }
    }
}
