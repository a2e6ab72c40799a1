package liftmq.bench;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;

/** One timed run. It ends when the last send has its answer, so every message is counted. */
record Round(long acknowledged, long failed, double seconds, double cpuSeconds, long peakRssBytes) {
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    static Round run(Sender sender, int threadCount, double seconds) throws InterruptedException, IOException {
        Tally tally = new Tally();
        // A flag, so that the senders need not read the clock for each message.
        AtomicBoolean running = new AtomicBoolean(true);
        List<Thread> threads = new ArrayList<>();
        for (int i = 0; i < threadCount; i++) {
            threads.add(new Thread(() -> sender.sendWhile(running, tally), "sender-" + i));
        }

        long startCpu = SYSTEM.getProcessCpuTime();
        long start = System.nanoTime();
        threads.forEach(Thread::start);
        TimeUnit.NANOSECONDS.sleep((long) (seconds * 1e9));
        running.set(false);
        for (Thread thread : threads) {
            thread.join();
        }
        sender.drain();
        double elapsed = (System.nanoTime() - start) / 1e9;
        double cpu = (SYSTEM.getProcessCpuTime() - startCpu) / 1e9;
        return new Round(tally.acknowledged(), tally.failed(), elapsed, cpu, readPeakRss());
    }

    private static long readPeakRss() throws IOException {
        for (String line : Files.readAllLines(Path.of("/proc/self/status"))) {
            if (line.startsWith("VmHWM:")) {
                return 1024 * Long.parseLong(line.replaceAll("\\D", ""));
            }
        }
        throw new IOException("/proc/self/status has no VmHWM");
    }

    String toJson() {
        return String.format(
                Locale.ROOT,
                "{\"acknowledged\":%d,\"failed\":%d,\"seconds\":%.6f,\"cpu_seconds\":%.3f,\"peak_rss_bytes\":%d}",
                acknowledged, failed, seconds, cpuSeconds, peakRssBytes);
    }
}
