package liftmq.peer;

import com.alibaba.fastjson.JSON;
import com.alibaba.fastjson.JSONObject;
import com.alibaba.fastjson.parser.Feature;
import java.util.List;
import java.util.Set;

/** Typed access to a JSON object. A null counts as absent; a getter with no fallback needs its field. */
final class Fields {
    private final JSONObject json;

    private Fields(JSONObject json) {
        this.json = json;
    }

    static Fields parse(String line) {
        // "@type" and "$ref" are ordinary property names here.
        return new Fields(JSON.parseObject(line, Feature.DisableSpecialKeyDetect, Feature.OrderedField));
    }

    Set<String> names() {
        return json.keySet();
    }

    Object raw(String name) {
        return json.get(name);
    }

    boolean has(String name) {
        return raw(name) != null;
    }

    boolean flag(String name) {
        return has(name) && get(name, Boolean.class);
    }

    String string(String name) {
        return get(name, String.class);
    }

    String string(String name, String fallback) {
        return has(name) ? string(name) : fallback;
    }

    long longInteger(String name) {
        return Long.parseLong(get(name, Number.class).toString());
    }

    int integer(String name) {
        return Math.toIntExact(longInteger(name));
    }

    int integer(String name, int fallback) {
        return has(name) ? integer(name) : fallback;
    }

    Fields object(String name) {
        return new Fields(get(name, JSONObject.class));
    }

    List<String> strings(String name) {
        return list(name, String.class);
    }

    List<Fields> objects(String name) {
        return list(name, JSONObject.class).stream().map(Fields::new).toList();
    }

    private <T> List<T> list(String name, Class<T> type) {
        List<?> items = get(name, List.class);
        return items.stream().map(item -> cast(name, item, type)).toList();
    }

    private <T> T get(String name, Class<T> type) {
        return cast(name, raw(name), type);
    }

    private static <T> T cast(String name, Object value, Class<T> type) {
        if (!type.isInstance(value)) {
            throw new IllegalArgumentException(
                    "field " + name + ": expected " + type.getSimpleName() + ", got " + value);
        }
        return type.cast(value);
    }
}
