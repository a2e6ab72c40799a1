package liftmq.bench;

import java.util.Locale;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.stream.IntStream;
import java.util.stream.LongStream;

/** One slot for each message of a schedule, so that a repeated delivery counts once. */
final class Latencies {
    private final AtomicLongArray nanos;

    Latencies(int messages) {
        nanos = new AtomicLongArray(messages);
    }

    /** Returns whether this was the message's first arrival. */
    boolean arrived(int index, long dueNanos) {
        return nanos.compareAndSet(index, 0, Math.max(1, System.nanoTime() - dueNanos));
    }

    /** Returns whether the message was still awaited. */
    boolean giveUp(int index) {
        return nanos.compareAndSet(index, 0, -1);
    }

    LongStream arrivals() {
        return IntStream.range(0, nanos.length()).mapToLong(nanos::get).filter(n -> n > 0);
    }

    String toJsonFields() {
        long[] sorted = arrivals().sorted().toArray();
        if (sorted.length == 0) {
            return "";
        }
        return String.format(
                Locale.ROOT,
                ",\"p50_us\":%d,\"p99_us\":%d,\"p999_us\":%d",
                micros(sorted, 0.5), micros(sorted, 0.99), micros(sorted, 0.999));
    }

    private static long micros(long[] sorted, double quantile) {
        return sorted[(int) Math.ceil(quantile * sorted.length) - 1] / 1000;
    }
}
