package liftmq.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BiFunction;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.MessageQueueSelector;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.message.Message;

/** One producer, shared by all threads. A round ends when the last send has its answer. */
final class SendWork implements Work {
    enum Mode {
        SYNC,
        ONEWAY,
        ORDERED,
        ASYNC,
        AUTO_BATCH,
        BATCH
    }

    private static final MessageQueueSelector BY_HASH = new SelectMessageQueueByHash();

    private final Options options;
    private final Mode mode;
    private final int threads;
    private final int inFlight;
    private final int batch;
    /** Zero for as fast as the window allows. */
    private final int rate;
    private final String[] keys;
    private final Clients.Executors executors;
    private final Semaphore window;
    private final AtomicLong lastKey = new AtomicLong(1_000_000_000);
    /** Starts the spans of a batch, and gives the callback that ends them. */
    private final BiFunction<List<Message>, SendCallback, SendCallback> telemetry;

    // Shared by all messages, so that the driver's own allocation stays out of the result.
    private byte[] body;

    private DefaultMQProducer producer;
    // A flag, so that the senders need not read the clock for each message.
    private volatile boolean running;

    SendWork(Options options) {
        this.options = options;
        mode = options.choice("--mode", Mode.ASYNC);
        threads = options.count("--threads", 1);
        inFlight = switch (mode) {
            case ASYNC -> options.count("--in-flight", 256);
            case AUTO_BATCH -> options.count("--in-flight", 8192);
            case BATCH -> options.count("--in-flight", 16);
            case SYNC, ONEWAY, ORDERED -> 0;
        };
        batch = mode == Mode.BATCH || mode == Mode.AUTO_BATCH ? options.count("--batch", 256) : 1;
        rate = mode == Mode.ASYNC ? options.count("--rate", 0) : 0;
        int keyCount = mode == Mode.ORDERED ? options.count("--keys", 1000) : 0;
        if (mode == Mode.ORDERED && keyCount < threads) {
            throw new IllegalArgumentException("--keys must be at least --threads");
        }
        keys = IntStream.range(0, keyCount).mapToObj(i -> "key-" + i).toArray(String[]::new);
        executors = options.choice("--executors", Clients.Executors.INLINE);
        window = new Semaphore(inFlight);
        telemetry = mode == Mode.BATCH && options.has("--sample-one-in")
                ? Compat.telemetry(options.count("--sample-one-in"))
                : (messages, callback) -> callback;
    }

    @Override
    public void start() throws Exception {
        body = Clients.body(options);
        producer = Clients.producer(options);
        if (mode == Mode.AUTO_BATCH) {
            Compat.startAutoBatching(producer, (long) batch * options.size);
        } else {
            producer.start();
        }
        executors.apply(producer);
    }

    @Override
    public Round round(double seconds) throws InterruptedException {
        Tally tally = new Tally();
        Schedule schedule = rate == 0 ? null : Schedule.of(rate, seconds);
        Latencies latencies = rate == 0 ? null : new Latencies(schedule.messages());
        running = true;

        Round.Mark start = Round.Mark.now();
        List<Thread> callers = new ArrayList<>();
        for (int i = 0; i < threads; i++) {
            int caller = i;
            Runnable sends = rate == 0
                    ? () -> sendFlatOut(caller, tally)
                    : () -> schedule.follow(start.nanos(), caller, threads, (index, due) ->
                            sendWithCallback(callback(tally, () -> latencies.arrived(index, due))));
            callers.add(new Thread(sends, "sender-" + i));
        }
        callers.forEach(Thread::start);
        TimeUnit.NANOSECONDS.sleep(start.nanos() + (long) (seconds * 1e9) - System.nanoTime());
        running = false;
        for (Thread caller : callers) {
            caller.join();
        }
        reserve(inFlight);
        window.release(inFlight);
        return new Round(tally.acknowledged(), tally.failed(), start, Round.Mark.now(), latencies);
    }

    private void sendFlatOut(int caller, Tally tally) {
        SendCallback callback = callback(tally, () -> {});
        int key = caller;
        while (running) {
            switch (mode) {
                case SYNC, ONEWAY -> sendAndReturn(null, tally);
                case ORDERED -> {
                    sendAndReturn(keys[key], tally);
                    key = key + threads < keys.length ? key + threads : caller;
                }
                case ASYNC, AUTO_BATCH, BATCH -> sendWithCallback(callback);
            }
        }
    }

    private SendCallback callback(Tally tally, Runnable onAcknowledged) {
        int messages = mode == Mode.BATCH ? batch : 1;
        return new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                if (result.getSendStatus() == SendStatus.SEND_OK) {
                    onAcknowledged.run();
                }
                count(tally, result, messages);
                window.release();
            }

            @Override
            public void onException(Throwable error) {
                tally.fail(error, messages);
                window.release();
            }
        };
    }

    private static void count(Tally tally, SendResult result, int messages) {
        if (result.getSendStatus() == SendStatus.SEND_OK) {
            tally.succeeded(messages);
        } else {
            tally.fail(result.getSendStatus(), messages);
        }
    }

    private void sendAndReturn(String key, Tally tally) {
        try {
            if (mode == Mode.ONEWAY) {
                producer.sendOneway(message());
                tally.succeeded(1);
            } else {
                count(tally, key == null ? producer.send(message()) : producer.send(message(), BY_HASH, key), 1);
            }
        } catch (Exception e) {
            tally.fail(e, 1);
        }
    }

    private void sendWithCallback(SendCallback callback) {
        reserve(1);
        try {
            if (mode == Mode.BATCH) {
                List<Message> messages = messages();
                producer.send(messages, telemetry.apply(messages, callback));
            } else {
                producer.send(message(), callback);
            }
        } catch (Exception e) {
            callback.onException(e);
        }
    }

    /** A lost callback would otherwise hang the harness. */
    private void reserve(int permits) {
        try {
            if (window.tryAcquire(permits, Clients.STALL_MILLIS, TimeUnit.MILLISECONDS)) {
                return;
            }
        } catch (InterruptedException e) {
            Thread.currentThread().interrupt();
        }
        System.err.println("sends got no callback, long after their timeout");
        Runtime.getRuntime().halt(1);
    }

    private Message message() {
        if (!options.isApp) {
            return new Message(options.topic, body);
        }
        Message message = new Message(options.topic, "paid", "order-" + lastKey.incrementAndGet(), body);
        message.putUserProperty("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01");
        message.putUserProperty("tenant", "acme-retail");
        message.putUserProperty("content-type", "application/json");
        return message;
    }

    private List<Message> messages() {
        List<Message> messages = new ArrayList<>(batch);
        for (int i = 0; i < batch; i++) {
            messages.add(message());
        }
        return messages;
    }
}
