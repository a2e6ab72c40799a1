package liftmq.bench;

import com.sun.management.OperatingSystemMXBean;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;

/** A round's result. {@code latencies} is null where none are measured. */
record Round(long acknowledged, long failed, Mark start, Mark end, Latencies latencies) {
    /** The clock, the process's CPU time and the JIT's time at one moment. */
    record Mark(long nanos, long cpuNanos, long jitMillis) {
        private static final OperatingSystemMXBean SYSTEM =
                ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

        static Mark now() {
            long cpu = SYSTEM.getProcessCpuTime();
            return new Mark(System.nanoTime(), cpu, ManagementFactory.getCompilationMXBean().getTotalCompilationTime());
        }
    }

    /** The share of the round for which the JIT was compiling. */
    double jitShare() {
        return (end.jitMillis - start.jitMillis) * 1e6 / (end.nanos - start.nanos);
    }

    String toJson() throws IOException {
        long peakRss = readPeakRss();
        return String.format(
                Locale.ROOT,
                "{\"acknowledged\":%d,\"failed\":%d,\"seconds\":%.6f,\"cpu_seconds\":%.3f,"
                        + "\"jit_seconds\":%.3f,\"peak_rss_bytes\":%d%s}",
                acknowledged,
                failed,
                (end.nanos - start.nanos) / 1e9,
                (end.cpuNanos - start.cpuNanos) / 1e9,
                (end.jitMillis - start.jitMillis) / 1e3,
                peakRss,
                latencies == null ? "" : latencies.toJsonFields());
    }

    private static long readPeakRss() throws IOException {
        for (String line : Files.readAllLines(Path.of("/proc/self/status"))) {
            if (line.startsWith("VmHWM:")) {
                return 1024 * Long.parseLong(line.replaceAll("\\D", ""));
            }
        }
        throw new IOException("/proc/self/status has no VmHWM");
    }
}
