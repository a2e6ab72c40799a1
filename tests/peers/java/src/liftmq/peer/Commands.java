package liftmq.peer;

import com.alibaba.fastjson.JSONObject;
import java.io.BufferedReader;

/** The loop of a peer: it answers each line of the input, stops its clients, and ends the process. */
final class Commands {
    interface Runner {
        Object run(Fields command) throws Exception;
    }

    private Commands() {}

    static void serve(BufferedReader input, Runner runner, AutoCloseable clients) {
        // Libraries print now and then, and stdout belongs to the protocol.
        System.setOut(System.err);
        try {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                if (!line.isBlank()) {
                    Output.write(answer(line, runner));
                }
            }
            clients.close();
        } catch (Exception | Error e) {
            e.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        // The client leaves non-daemon threads behind.
        Runtime.getRuntime().halt(0);
    }

    private static JSONObject answer(String line, Runner runner) {
        JSONObject answer = Output.object().fluentPut("id", null);
        try {
            Fields command = Fields.parse(line);
            answer.put("id", command.raw("id"));
            answer.put("ok", runner.run(command));
        } catch (Exception e) {
            answer.put("error", Output.describe(e));
        }
        return answer;
    }
}
