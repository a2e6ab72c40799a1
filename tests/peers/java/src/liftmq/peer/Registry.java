package liftmq.peer;

import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.concurrent.Callable;

/** Running clients of one kind, by the name that commands give in the field of that kind. */
final class Registry<T> {
    private final String kind;
    private final Map<String, T> running = new LinkedHashMap<>();

    Registry(String kind) {
        this.kind = kind;
    }

    T add(Fields command, Callable<T> start) throws Exception {
        String name = command.string(kind);
        if (running.containsKey(name)) {
            throw new IllegalArgumentException(kind + " " + name + " is already running");
        }
        T client = start.call();
        running.put(name, client);
        return client;
    }

    T get(Fields command) {
        T client = running.get(command.string(kind));
        if (client == null) {
            throw new IllegalArgumentException("no " + kind + " named " + command.string(kind));
        }
        return client;
    }

    T remove(Fields command) {
        T client = get(command);
        running.remove(command.string(kind));
        return client;
    }

    Collection<T> all() {
        return running.values();
    }
}
