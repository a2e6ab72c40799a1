package liftmq.bench;

import com.google.common.util.concurrent.Uninterruptibles;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;

/** Each round, a new group counts the topic's messages from the first offset. */
final class ConsumeWork implements Work {
    private final Options options;
    private final int threads;
    private final int batch;
    private final long backlog;
    private final int handlerMillis;

    ConsumeWork(Options options) {
        this.options = options;
        threads = options.count("--threads", 2);
        batch = options.count("--batch", 32);
        handlerMillis = options.count("--handler-millis", 0);
        backlog = options.has("--backlog") ? options.count("--backlog") : Long.MAX_VALUE;
    }

    private static boolean hasItsParts(MessageExt message) {
        return message.getTags() != null && message.getKeys() != null && message.getUserProperty("tenant") != null;
    }

    @Override
    public void start() {}

    @Override
    public Round round(double seconds) throws Exception {
        AtomicLong counted = new AtomicLong();
        CompletableFuture<Round.Mark> firstDelivery = new CompletableFuture<>();
        CountDownLatch backlogCounted = new CountDownLatch(1);
        DefaultMQPushConsumer consumer = Clients.consumer(options, threads, batch, messages -> {
            if (!firstDelivery.isDone()) {
                firstDelivery.complete(Round.Mark.now());
            }
            if (options.isApp && !messages.stream().allMatch(ConsumeWork::hasItsParts)) {
                firstDelivery.obtrudeException(new IllegalStateException("a message lacks its tag, key or property"));
            }
            if (handlerMillis > 0) {
                Uninterruptibles.sleepUninterruptibly((long) handlerMillis * messages.size(), TimeUnit.MILLISECONDS);
            }
            if (counted.addAndGet(messages.size()) >= backlog) {
                backlogCounted.countDown();
            }
        });
        if (handlerMillis > 0) {
            // A slow handler needs few messages ahead. A closed consumer's stay on the heap for many rounds,
            // and with thousands of them Java would spend its time collecting garbage.
            consumer.setPullThresholdForQueue(64);
        }
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        // Starting waits for the servers, and deliveries can begin before it returns.
        CompletableFuture<Void> started = CompletableFuture.runAsync(() -> {
            try {
                consumer.start();
            } catch (Exception e) {
                firstDelivery.completeExceptionally(e);
            }
        });
        try {
            Round.Mark start = firstDelivery.get(Clients.STALL_MILLIS, TimeUnit.MILLISECONDS);
            backlogCounted.await(start.nanos() + (long) (seconds * 1e9) - System.nanoTime(), TimeUnit.NANOSECONDS);
            return new Round(counted.get(), 0, start, Round.Mark.now(), null);
        } catch (TimeoutException e) {
            throw new IllegalStateException("no message was delivered from " + options.topic, e);
        } finally {
            started.join();
            consumer.shutdown();
        }
    }
}
