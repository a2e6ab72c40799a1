package liftmq.bench;

import com.google.common.util.concurrent.MoreExecutors;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;

/** One producer, shared by all threads, sending as fast as its mode and window allow. */
final class Sender {
    private static final int TIMEOUT_MILLIS = 10_000;
    private static final int STALL_MILLIS = 6 * TIMEOUT_MILLIS;

    private final Options options;
    private final DefaultMQProducer producer = new DefaultMQProducer("liftmq-bench-java");
    private final Semaphore window;
    private final int messagesPerCall;
    // Shared by all messages, so that the driver's own allocation stays out of the result.
    private final byte[] body;

    Sender(Options options) throws Exception {
        this.options = options;
        window = new Semaphore(options.inFlight());
        messagesPerCall = options.mode() == Options.Mode.BATCH ? options.batch() : 1;
        body = new byte[options.size()];
        new Random(0).nextBytes(body);

        producer.setNamesrvAddr(options.nameServer());
        producer.setSendMsgTimeout(TIMEOUT_MILLIS);
        producer.setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        if (options.mode() == Options.Mode.AUTO_BATCH) {
            Compat.startAutoBatching(producer, (long) options.batch() * options.size());
        } else {
            producer.start();
        }
        if (options.executors() == Options.Executors.INLINE) {
            // Saves the client two hand-overs between threads for each request.
            producer.setAsyncSenderExecutor(MoreExecutors.newDirectExecutorService());
            producer.setCallbackExecutor(MoreExecutors.newDirectExecutorService());
        }
    }

    void sendWhile(AtomicBoolean running, Tally tally) {
        SendCallback callback = new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                tally.answered(result, messagesPerCall);
                window.release();
            }

            @Override
            public void onException(Throwable error) {
                tally.fail(error, messagesPerCall);
                window.release();
            }
        };
        while (running.get()) {
            switch (options.mode()) {
                case SYNC, ONEWAY -> sendAndReturn(tally);
                case ASYNC, AUTO_BATCH, BATCH -> sendWithCallback(callback);
            }
        }
    }

    private void sendAndReturn(Tally tally) {
        try {
            if (options.mode() == Options.Mode.SYNC) {
                tally.answered(producer.send(message()), 1);
            } else {
                producer.sendOneway(message());
                tally.succeeded(1);
            }
        } catch (Exception e) {
            tally.fail(e, 1);
        }
    }

    private void sendWithCallback(SendCallback callback) {
        reserve(1);
        try {
            if (options.mode() == Options.Mode.BATCH) {
                producer.send(batch(), callback);
            } else {
                producer.send(message(), callback);
            }
        } catch (Exception e) {
            callback.onException(e);
        }
    }

    /** Waits until every send has its answer. */
    void drain() {
        reserve(options.inFlight());
        window.release(options.inFlight());
    }

    /** A lost callback would otherwise hang the harness. */
    private void reserve(int permits) {
        try {
            if (window.tryAcquire(permits, STALL_MILLIS, TimeUnit.MILLISECONDS)) {
                return;
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
        System.err.println("sends got no callback, long after their timeout");
        Runtime.getRuntime().halt(1);
    }

    private Message message() {
        return new Message(options.topic(), body);
    }

    private List<Message> batch() {
        List<Message> messages = new ArrayList<>(messagesPerCall);
        for (int i = 0; i < messagesPerCall; i++) {
            messages.add(message());
        }
        return messages;
    }
}
