package liftmq.bench;

import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;

/** The command line. */
record Options(
        String nameServer,
        String topic,
        Mode mode,
        int size,
        int inFlight,
        int threads,
        int batch,
        Executors executors,
        double warmupSecs,
        double roundSecs) {

    enum Mode {
        SYNC,
        ONEWAY,
        ASYNC,
        AUTO_BATCH,
        BATCH
    }

    enum Executors {
        INLINE,
        STOCK
    }

    static final String USAGE = """
            usage: send --name-server ADDR --topic TOPIC [--mode async|sync|oneway|auto-batch|batch]
                   [--size BYTES] [--in-flight N] [--threads N] [--batch N] [--executors inline|stock]
                   [--warmup-secs S] [--round-secs S]""";

    static Options parse(String[] args) {
        if (args.length % 2 == 0 || !args[0].equals("send")) {
            throw new IllegalArgumentException("expected 'send', then options with a value each");
        }
        Map<String, String> given = new HashMap<>();
        for (int i = 1; i < args.length; i += 2) {
            given.put(args[i], args[i + 1]);
        }
        Mode mode = Mode.valueOf(take(given, "--mode", "async").toUpperCase(Locale.ROOT).replace('-', '_'));
        int inFlight = switch (mode) {
            case AUTO_BATCH -> 8192;
            case BATCH -> 16;
            default -> 256;
        };
        Options options = new Options(
                required(given, "--name-server"),
                required(given, "--topic"),
                mode,
                count(given, "--size", 128),
                count(given, "--in-flight", inFlight),
                count(given, "--threads", 1),
                count(given, "--batch", 256),
                Executors.valueOf(take(given, "--executors", "inline").toUpperCase(Locale.ROOT)),
                Double.parseDouble(take(given, "--warmup-secs", "12")),
                Double.parseDouble(take(given, "--round-secs", "3")));
        if (!given.isEmpty()) {
            throw new IllegalArgumentException("unknown options " + given.keySet());
        }
        return options;
    }

    private static String take(Map<String, String> given, String name, String fallback) {
        return Objects.requireNonNullElse(given.remove(name), fallback);
    }

    private static String required(Map<String, String> given, String name) {
        String value = take(given, name, "");
        if (value.isBlank()) {
            throw new IllegalArgumentException(name + " is required");
        }
        return value;
    }

    private static int count(Map<String, String> given, String name, int fallback) {
        int value = Integer.parseInt(take(given, name, Integer.toString(fallback)));
        if (value < 1) {
            throw new IllegalArgumentException(name + " must be at least 1");
        }
        return value;
    }
}
