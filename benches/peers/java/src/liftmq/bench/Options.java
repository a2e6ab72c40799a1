package liftmq.bench;

import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;

/** The command line. Each work takes the options that it supports; any left over are an error. */
final class Options {
    static final String USAGE = """
            usage: WORK --name-server ADDR --topic TOPIC [--size BYTES] [--warmup-secs S] [--round-secs S] [--threads N]
              send    [--mode async|sync|oneway|auto-batch|batch|ordered] [--in-flight N] [--batch N] [--keys N]
                      [--rate R] [--executors inline|stock]
                      [--body FILE] [--shape bare|app] [--compress true] [--secure FILE] [--sample-one-in N]
              consume, consume-keyed, pop [--shape bare|app] [--batch N] [--backlog N] [--handler-millis N]
              latency --rate R [--executors inline|stock]""";

    final String work;
    final String nameServer;
    final String topic;
    final int size;
    /** Null for filler. */
    final String bodyFile;
    final boolean isApp;
    final boolean compresses;
    final boolean signs;
    final double warmupSecs;
    final double roundSecs;

    private final Map<String, String> given = new HashMap<>();

    Options(String[] args) {
        if (args.length % 2 == 0) {
            throw new IllegalArgumentException("expected the work, then options with a value each");
        }
        work = args[0];
        for (int i = 1; i < args.length; i += 2) {
            given.put(args[i], args[i + 1]);
        }
        nameServer = required("--name-server");
        topic = required("--topic");
        size = count("--size", 128);
        bodyFile = given.remove("--body");
        isApp = "app".equals(given.remove("--shape"));
        compresses = "true".equals(given.remove("--compress"));
        // TLS is a JVM flag, with which the client trusts any certificate.
        signs = given.remove("--secure") != null;
        warmupSecs = seconds("--warmup-secs", 12);
        roundSecs = seconds("--round-secs", 3);
    }

    boolean has(String name) {
        return given.containsKey(name);
    }

    int count(String name, int fallback) {
        return has(name) ? count(name) : fallback;
    }

    int count(String name) {
        String text = required(name);
        if (!text.matches("[1-9][0-9]{0,8}")) {
            throw new IllegalArgumentException(name + " must be from 1 to 999999999, not '" + text + "'");
        }
        return Integer.parseInt(text);
    }

    <E extends Enum<E>> E choice(String name, E fallback) {
        if (!has(name)) {
            return fallback;
        }
        String text = required(name);
        for (E candidate : fallback.getDeclaringClass().getEnumConstants()) {
            if (candidate.name().toLowerCase(Locale.ROOT).replace('_', '-').equals(text)) {
                return candidate;
            }
        }
        throw new IllegalArgumentException(name + " '" + text + "' is not supported");
    }

    void refuseTheRest() {
        if (!given.isEmpty()) {
            throw new IllegalArgumentException("not supported in this work or mode: " + given.keySet());
        }
    }

    private double seconds(String name, int fallback) {
        String text = has(name) ? required(name) : Integer.toString(fallback);
        if (!text.matches("[0-9]+(\\.[0-9]+)?")) {
            throw new IllegalArgumentException(name + " must be a number of seconds, not '" + text + "'");
        }
        return Double.parseDouble(text);
    }

    private String required(String name) {
        String value = Objects.requireNonNullElse(given.remove(name), "");
        if (value.isBlank()) {
            throw new IllegalArgumentException(name + " is required");
        }
        return value;
    }
}
