package liftmq.bench;

import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.stream.Stream;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.message.Message;
import org.apache.rocketmq.client.apis.producer.Producer;

/** Callers that share one producer. The client has no batches. */
final class GrpcSendWork implements Work {
    private enum Mode { ASYNC, SYNC }

    private final Options options;
    private final Mode mode;
    private final int threads;
    private final int inFlight;
    private Producer producer;
    private Message message;

    GrpcSendWork(Options options) {
        this.options = options;
        mode = options.choice("--mode", Mode.ASYNC);
        threads = options.count("--threads", 1);
        inFlight = mode == Mode.ASYNC ? options.count("--in-flight", 256) : threads;
    }

    @Override
    public void start() throws ClientException {
        byte[] body = new byte[options.size];
        Arrays.fill(body, (byte) 'x');
        // The client gives it a new id with each send.
        message = GrpcBench.PROVIDER.newMessageBuilder().setTopic(options.topic).setBody(body).build();
        // A second attempt could store a second copy, which the harness would not expect.
        producer = GrpcBench.PROVIDER.newProducerBuilder()
                .setClientConfiguration(GrpcBench.configuration(options))
                .setTopics(options.topic)
                .setMaxAttempts(1)
                .build();
    }

    @Override
    public Round round(double seconds) throws InterruptedException {
        Tally tally = new Tally();
        Semaphore room = new Semaphore(inFlight);
        Round.Mark start = Round.Mark.now();
        long until = start.nanos() + (long) (seconds * 1e9);
        Runnable call = () -> {
            while (System.nanoTime() - until < 0) {
                send(tally, room);
            }
        };
        List<Thread> callers = Stream.generate(() -> new Thread(call)).limit(threads).toList();
        callers.forEach(Thread::start);
        for (Thread caller : callers) {
            caller.join();
        }
        room.acquire(inFlight);
        return new Round(tally.acknowledged(), tally.failed(), start, Round.Mark.now(), null);
    }

    private void send(Tally tally, Semaphore room) {
        if (mode == Mode.SYNC) {
            try {
                producer.send(message);
                tally.succeeded(1);
            } catch (ClientException | RuntimeException e) {
                tally.fail(e, 1);
            }
            return;
        }
        room.acquireUninterruptibly();
        producer.sendAsync(message).whenComplete((receipt, error) -> {
            if (error == null) {
                tally.succeeded(1);
            } else {
                tally.fail(error, 1);
            }
            room.release();
        });
    }
}
