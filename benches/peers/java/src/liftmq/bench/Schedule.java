package liftmq.bench;

import java.util.concurrent.locks.LockSupport;

/** Due times at a fixed rate. A late sender catches up, so a stall shows in every message that it delays. */
record Schedule(int rate, int messages) {
    private static final int MAX_MESSAGES = 10_000_000;

    interface Send {
        void send(int index, long dueNanos);
    }

    static Schedule of(int rate, double seconds) {
        if (rate * seconds > MAX_MESSAGES) {
            throw new IllegalArgumentException("a round at --rate holds at most " + MAX_MESSAGES + " messages");
        }
        return new Schedule(rate, (int) Math.max(1, Math.round(rate * seconds)));
    }

    /** Sends the messages {@code first}, {@code first + step} and so on, each once it is due. */
    void follow(long startNanos, int first, int step, Send send) {
        for (int index = first; index < messages; index += step) {
            long due = startNanos + index * 1_000_000_000L / rate;
            for (long wait = due - System.nanoTime(); wait > 0; wait = due - System.nanoTime()) {
                LockSupport.parkNanos(wait);
            }
            send.send(index, due);
        }
    }
}
