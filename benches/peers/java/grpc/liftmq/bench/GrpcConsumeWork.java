package liftmq.bench;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;

/** Each round, a new group counts the topic's messages. A broker starts it at the first while that is recent. */
final class GrpcConsumeWork implements Work {
    private final Options options;
    private final int threads;
    private final int cached;
    private final int backlog;

    GrpcConsumeWork(Options options) {
        this.options = options;
        threads = options.count("--threads", 2);
        cached = options.count("--in-flight", 1024);
        backlog = options.count("--backlog", Integer.MAX_VALUE);
    }

    @Override
    public void start() {}

    @Override
    public Round round(double seconds) throws Exception {
        AtomicLong counted = new AtomicLong();
        CompletableFuture<Round.Mark> first = new CompletableFuture<>();
        CountDownLatch all = new CountDownLatch(1);
        PushConsumer consumer = GrpcBench.PROVIDER.newPushConsumerBuilder()
                .setClientConfiguration(GrpcBench.configuration(options))
                .setConsumerGroup("bench" + System.nanoTime())
                .setSubscriptionExpressions(Map.of(options.topic, FilterExpression.SUB_ALL))
                .setConsumptionThreadCount(threads)
                .setMaxCacheMessageCount(cached)
                .setMessageListener(message -> {
                    long count = counted.incrementAndGet();
                    if (count == 1) {
                        first.complete(Round.Mark.now());
                    } else if (count == backlog) {
                        all.countDown();
                    }
                    return ConsumeResult.SUCCESS;
                })
                .build();
        try (consumer) {
            Round.Mark start = first.get(60, TimeUnit.SECONDS);
            all.await(start.nanos() + (long) (seconds * 1e9) - System.nanoTime(), TimeUnit.NANOSECONDS);
            return new Round(counted.get(), 0, start, Round.Mark.now(), null);
        }
    }
}
