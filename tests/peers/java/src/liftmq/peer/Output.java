package liftmq.peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import com.alibaba.fastjson.serializer.SerializerFeature;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;

/** Writes answers and events to stdout, a whole line at a time, from any thread. */
final class Output {
    private static final FileOutputStream STDOUT = new FileOutputStream(FileDescriptor.out);

    private Output() {}

    static JSONObject object() {
        return new JSONObject(true);
    }

    static JSONObject event(String name) {
        return object().fluentPut("event", name);
    }

    static void write(JSONObject value) {
        line(JSON.toJSONString(
                value, SerializerFeature.WriteMapNullValue, SerializerFeature.DisableCircularReferenceDetect));
    }

    static void line(String text) {
        byte[] line = (text + "\n").getBytes(UTF_8);
        try {
            synchronized (STDOUT) {
                STDOUT.write(line);
            }
        } catch (IOException e) {
            // The test has gone; carrying on would consume messages that nobody sees.
            Runtime.getRuntime().halt(1);
        }
    }

    static String describe(Throwable error) {
        return error.getCause() == null ? error.toString() : error + "; caused by " + describe(error.getCause());
    }
}
