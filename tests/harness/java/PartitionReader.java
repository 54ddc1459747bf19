import com.fasterxml.jackson.databind.JsonNode;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Reads a partition from its beginning to its end, into a form that can be compared. */
final class PartitionReader {
    private static final Duration PATIENCE = Duration.ofSeconds(60);
    private static final Duration POLL = Duration.ofMillis(10);
    private static final int LITERAL_BYTES_MAX = 200;

    record Seen(long offset, long timestamp, String timestampType, String key, String value,
        List<List<String>> headers, Integer leaderEpoch) {
    }

    record View(long start, long end, List<Seen> records) {
    }

    private PartitionReader() {
    }

    static View read(Map<String, String> defaults, JsonNode arguments) throws Exception {
        Map<String, Object> config = new HashMap<>(defaults);
        // Closing waits for the fetch in flight, and a silent reset would hide a wrong offset.
        config.put("fetch.max.wait.ms", "5");
        config.put("auto.offset.reset", "none");
        config.putAll(Driver.settings(arguments.get("config")));
        TopicPartition partition = Driver.partition(arguments);
        List<TopicPartition> assignment = List.of(partition);
        ByteArrayDeserializer bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaConsumer<>(config, bytes, bytes)) {
            consumer.assign(assignment);
            long start = consumer.beginningOffsets(assignment).get(partition);
            long end = consumer.endOffsets(assignment).get(partition);
            consumer.seek(partition, start);
            List<Seen> records = new ArrayList<>();
            Instant deadline = Instant.now().plus(PATIENCE);
            while (consumer.position(partition) < end) {
                if (Instant.now().isAfter(deadline)) {
                    throw new TimeoutException(
                        partition + " is stuck at " + consumer.position(partition) + " of " + end);
                }
                for (var consumed : consumer.poll(POLL)) {
                    records.add(describe(consumed));
                }
            }
            return new View(start, end, records);
        }
    }

    private static Seen describe(ConsumerRecord<byte[], byte[]> consumed)
        throws NoSuchAlgorithmException {
        List<List<String>> headers = new ArrayList<>();
        for (Header header : consumed.headers()) {
            headers.add(Arrays.asList(header.key(), text(header.value())));
        }
        return new Seen(consumed.offset(), consumed.timestamp(), consumed.timestampType().name,
            text(consumed.key()), text(consumed.value()), headers,
            consumed.leaderEpoch().orElse(null));
    }

    private static String text(byte[] bytes) throws NoSuchAlgorithmException {
        if (bytes == null) {
            return null;
        }
        if (bytes.length <= LITERAL_BYTES_MAX) {
            return new String(bytes, StandardCharsets.ISO_8859_1);
        }
        byte[] digest = MessageDigest.getInstance("SHA-256").digest(bytes);
        return bytes.length + " bytes, SHA-256 " + HexFormat.of().formatHex(digest);
    }
}
