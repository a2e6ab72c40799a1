package liftmq.peer;

import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.remoting.RPCHook;

/** The options that producers and consumers have in common. */
final class ClientOptions {
    private ClientOptions() {}

    static RPCHook signer(Fields options) {
        if (!options.has("access_key")) {
            return null;
        }
        return new AclClientRPCHook(
                new SessionCredentials(options.string("access_key"), options.string("secret_key")));
    }

    static void apply(ClientConfig client, String nameServer) {
        client.setNamesrvAddr(nameServer);
        // Unique, so that each client has its own connections, as if in its own process.
        client.setInstanceName(ProcessHandle.current().pid() + "#" + System.nanoTime());
        client.setClientIP("127.0.0.1");
        // Apache's 3 s for a route is too short for a cold JVM on a busy machine.
        client.setMqClientApiTimeout(30_000);
    }
}
