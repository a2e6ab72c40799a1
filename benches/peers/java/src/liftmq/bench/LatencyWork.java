package liftmq.bench;

import java.nio.ByteBuffer;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

/** A producer on a schedule and a push consumer, timed from when each send was due to its handler. */
final class LatencyWork implements Work {
    /** A body starts with its flight's id, its due time and its index. */
    private static final int STAMP_BYTES = 8 + 8 + 4;

    /** The messages of one round. The id tells them from whatever else the topic holds. */
    private record Flight(long id, Latencies latencies, CountDownLatch missing) {
        Flight(int messages) {
            this(ThreadLocalRandom.current().nextLong(), new Latencies(messages), new CountDownLatch(messages));
        }
    }

    private final Options options;
    private final int rate;
    private final int threads;
    private final Clients.Executors executors;
    private final byte[] body;

    private DefaultMQProducer producer;
    private volatile Flight flight = new Flight(0);

    LatencyWork(Options options) {
        this.options = options;
        rate = options.count("--rate");
        threads = options.count("--threads", 2);
        executors = options.choice("--executors", Clients.Executors.INLINE);
        if (options.size < STAMP_BYTES) {
            throw new IllegalArgumentException("--size must be at least " + STAMP_BYTES);
        }
        body = Clients.body(options.size);
    }

    @Override
    public void start() throws Exception {
        producer = Clients.producer(options);
        producer.start();
        executors.apply(producer);
        DefaultMQPushConsumer consumer =
                Clients.consumer(options, threads, 1, messages -> handle(messages.get(0).getBody()));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
        consumer.start();
        settle();
    }

    /** Sends a probe to every queue until one whole set arrives, which shows that each is being read. */
    private void settle() throws Exception {
        MessageQueue[] queues = producer.fetchPublishMessageQueues(options.topic).toArray(MessageQueue[]::new);
        long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(Clients.STALL_MILLIS);
        do {
            if (System.nanoTime() - deadline > 0) {
                throw new IllegalStateException("the consumer did not get a probe from every queue");
            }
            flight = new Flight(queues.length);
            for (int i = 0; i < queues.length; i++) {
                producer.send(stamped(i, System.nanoTime()), queues[i]);
            }
        } while (!flight.missing.await(1, TimeUnit.SECONDS));
    }

    @Override
    public Round round(double seconds) throws InterruptedException {
        Schedule schedule = Schedule.of(rate, seconds);
        flight = new Flight(schedule.messages());
        Tally sends = new Tally();

        Round.Mark start = Round.Mark.now();
        schedule.follow(start.nanos(), 0, 1, (index, due) -> send(index, due, sends));
        flight.missing.await(2L * Clients.TIMEOUT_MILLIS, TimeUnit.MILLISECONDS);
        Round.Mark end = Round.Mark.now();
        long arrived = flight.latencies.arrivals().count();
        return new Round(arrived, schedule.messages() - arrived, start, end, flight.latencies);
    }

    private void send(int index, long dueNanos, Tally sends) {
        Flight current = flight;
        SendCallback callback = new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {}

            @Override
            public void onException(Throwable error) {
                sends.fail(error, 1);
                if (current.latencies.giveUp(index)) {
                    current.missing.countDown();
                }
            }
        };
        try {
            producer.send(stamped(index, dueNanos), callback);
        } catch (Exception e) {
            callback.onException(e);
        }
    }

    private Message stamped(int index, long dueNanos) {
        return new Message(
                options.topic, ByteBuffer.wrap(body.clone()).putLong(flight.id).putLong(dueNanos).putInt(index).array());
    }

    private void handle(byte[] received) {
        Flight current = flight;
        ByteBuffer stamp = ByteBuffer.wrap(received);
        if (received.length >= STAMP_BYTES && stamp.getLong() == current.id) {
            long due = stamp.getLong();
            if (current.latencies.arrived(stamp.getInt(), due)) {
                current.missing.countDown();
            }
        }
    }
}
