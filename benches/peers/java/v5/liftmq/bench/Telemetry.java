package liftmq.bench;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.Context;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.BatchSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;
import io.opentelemetry.sdk.trace.samplers.Sampler;
import java.util.List;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;

/** What liftmq's feature {@code otel} does, by hand: a span for each message, whose context the message carries. */
final class Telemetry {
    private final Tracer tracer;

    Telemetry(int sampleOneIn) {
        tracer = SdkTracerProvider.builder()
                .setSampler(Sampler.parentBased(Sampler.traceIdRatioBased(1.0 / sampleOneIn)))
                .addSpanProcessor(BatchSpanProcessor.builder(SpanExporter.composite()).build())
                .build()
                .get("liftmq-bench");
    }

    SendCallback watch(List<Message> messages, SendCallback callback) {
        List<Span> spans = messages.stream().map(this::start).toList();
        return new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                spans.forEach(Span::end);
                callback.onSuccess(result);
            }

            @Override
            public void onException(Throwable error) {
                spans.forEach(Span::end);
                callback.onException(error);
            }
        };
    }

    private Span start(Message message) {
        Span span = tracer.spanBuilder("send " + message.getTopic())
                .setSpanKind(SpanKind.PRODUCER)
                .setAttribute("messaging.system", "rocketmq")
                .setAttribute("messaging.operation.name", "send")
                .setAttribute("messaging.operation.type", "send")
                .setAttribute("messaging.destination.name", message.getTopic())
                .startSpan();
        if (span.isRecording()) {
            span.setAttribute("messaging.message.body.size", message.getBody().length);
            span.setAttribute("messaging.rocketmq.message.tag", message.getTags());
        }
        W3CTraceContextPropagator.getInstance().inject(Context.root().with(span), message, Message::putUserProperty);
        return span;
    }
}
