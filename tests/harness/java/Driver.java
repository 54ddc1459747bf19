import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.common.TopicPartition;

/**
 * Hosts stock Kafka clients for the Rust harness, so that a test run starts one JVM for them all.
 *
 * <p>Each connection is one client. A request is a line of JSON, {"command", "arguments"}, and its
 * answer is {"Ok": result} or {"Err": text}. The first request names the kind of client and
 * carries its configuration.
 */
public final class Driver {
    private static final ObjectMapper JSON = new ObjectMapper();

    /** A client that takes commands. */
    interface Session {
        Object handle(String command, JsonNode arguments) throws Exception;

        void close();
    }

    private Driver() {
    }

    /** Prints the address to connect to, then serves until killed. */
    public static void main(String[] args) throws IOException {
        try (ServerSocket server = new ServerSocket(0, 0, InetAddress.getByName("127.0.0.1"))) {
            System.out.println("driver at 127.0.0.1:" + server.getLocalPort());
            while (true) {
                Socket socket = server.accept();
                new Thread(() -> serve(socket)).start();
            }
        }
    }

    /** Copies a JSON object of strings into a new, changeable map. */
    static Map<String, String> settings(JsonNode object) {
        Map<String, String> settings = new HashMap<>();
        object.fieldNames().forEachRemaining(key -> settings.put(key, object.get(key).asText()));
        return settings;
    }

    /** The partition that a command is about. */
    static TopicPartition partition(JsonNode arguments) {
        return new TopicPartition(
            arguments.path("topic").asText(), arguments.path("partition").asInt());
    }

    private static void serve(Socket socket) {
        Session session = null;
        try (socket) {
            socket.setTcpNoDelay(true);
            BufferedReader in = new BufferedReader(
                new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8));
            OutputStream out = socket.getOutputStream();
            for (String line = in.readLine(); line != null; line = in.readLine()) {
                JsonNode request = JSON.readTree(line);
                String command = request.get("command").asText();
                JsonNode arguments = request.get("arguments");
                Map<String, Object> reply = Collections.singletonMap("Ok", null);
                try {
                    if (session == null) {
                        session = open(command, settings(arguments));
                    } else {
                        reply = Collections.singletonMap("Ok", session.handle(command, arguments));
                    }
                } catch (Exception e) {
                    reply = Map.of("Err", explain(e));
                }
                out.write((JSON.writeValueAsString(reply) + "\n").getBytes(StandardCharsets.UTF_8));
            }
        } catch (IOException e) {
            System.err.println("lost the harness: " + e);
        } finally {
            if (session != null) {
                session.close();
            }
        }
    }

    private static Session open(String kind, Map<String, String> config) {
        // Tests restart servers all the time, and should not then wait for a back-off.
        config.putIfAbsent("retry.backoff.ms", "20");
        config.putIfAbsent("retry.backoff.max.ms", "200");
        config.putIfAbsent("reconnect.backoff.max.ms", "200");
        config.putIfAbsent("enable.metrics.push", "false");
        config.putIfAbsent("metric.reporters", "");
        return switch (kind) {
            case "producer" -> new ProducerSession(config);
            case "consumer" -> new ConsumerSession(config);
            case "reader" -> new ReaderSession(config);
            default -> new AdminSession(config);
        };
    }

    /** An exception and its causes, as one line. */
    static String explain(Throwable error) {
        Throwable cause = error.getCause();
        return cause == null ? error.toString() : error + "; caused by " + explain(cause);
    }
}
