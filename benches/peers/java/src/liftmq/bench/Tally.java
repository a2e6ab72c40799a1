package liftmq.bench;

import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.LongAdder;

/** Counts a round's outcomes without making its threads contend. */
final class Tally {
    private final LongAdder acknowledged = new LongAdder();
    private final LongAdder failed = new LongAdder();
    private final AtomicBoolean explained = new AtomicBoolean();

    void succeeded(int messages) {
        acknowledged.add(messages);
    }

    void fail(Object reason, int messages) {
        failed.add(messages);
        if (explained.compareAndSet(false, true)) {
            System.err.println("first failure of the round: " + reason);
        }
    }

    long acknowledged() {
        return acknowledged.sum();
    }

    long failed() {
        return failed.sum();
    }
}
