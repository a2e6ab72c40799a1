package liftmq.peer;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Arrays;

/** What a history's nodes send and how they handle it, by the rules of the harness's workload.rs. */
record Workload(
        String plainTopic,
        String orderedTopic,
        int rate,
        int keys,
        int transactionEvery,
        int flakyEvery,
        int sendTimeoutMillis,
        int lockLeaseMillis) {
    private static final int DIGITS = 12;
    /** Printed unsigned, it is the harness's number for a corrupt body. */
    private static final long CORRUPT = -1;

    static Workload parse(Fields fields) {
        return new Workload(
                fields.string("plain_topic"),
                fields.string("ordered_topic"),
                fields.integer("rate"),
                fields.integer("keys"),
                fields.integer("transaction_every"),
                fields.integer("flaky_every"),
                fields.integer("send_timeout_ms"),
                fields.integer("lock_lease_ms"));
    }

    static byte[] body(long number) {
        String digits = Long.toString(number);
        return ("0".repeat(DIGITS - digits.length()) + digits).repeat(number % 211 == 7 ? 400 : 8).getBytes(US_ASCII);
    }

    static long numberOf(byte[] body) {
        try {
            long number = Long.parseLong(new String(body, 0, Math.min(DIGITS, body.length), US_ASCII));
            return Arrays.equals(body, body(number)) ? number : CORRUPT;
        } catch (NumberFormatException e) {
            return CORRUPT;
        }
    }

    /** Microseconds since the epoch. */
    static long now() {
        return ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
    }

    boolean accepts(long number, int reconsumeTimes) {
        return reconsumeTimes > 0 || number % flakyEvery != 3;
    }
}
