import com.fasterxml.jackson.databind.JsonNode;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.CRC32C;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A consumer without a group that polls when it is told to, and keeps nothing. */
final class ReaderSession implements Driver.Session {
    private static final Duration POLL = Duration.ofMillis(200);

    private final KafkaConsumer<byte[], byte[]> consumer;

    record Glimpse(long offset, String key, long checksum) {
    }

    record Advance(int partition, List<Glimpse> records, long position) {
    }

    ReaderSession(Map<String, String> config) {
        config.put("auto.offset.reset", "none");
        ByteArrayDeserializer bytes = new ByteArrayDeserializer();
        consumer = new KafkaConsumer<>(new HashMap<String, Object>(config), bytes, bytes);
    }

    @Override
    public Object handle(String command, JsonNode arguments) {
        return switch (command) {
            case "assign" -> assign(arguments.get("topic").asText(), arguments.get("offsets"));
            case "poll" -> poll();
            default -> throw new IllegalArgumentException("unknown command " + command);
        };
    }

    @Override
    public void close() {
        consumer.close(CloseOptions.timeout(Duration.ZERO));
    }

    private Object assign(String topic, JsonNode offsets) {
        Map<TopicPartition, Long> starts = new HashMap<>();
        for (JsonNode offset : offsets) {
            starts.put(new TopicPartition(topic, starts.size()), offset.asLong());
        }
        consumer.assign(starts.keySet());
        starts.forEach(consumer::seek);
        return null;
    }

    private List<Advance> poll() {
        var polled = consumer.poll(POLL);
        List<Advance> advances = new ArrayList<>();
        polled.nextOffsets().forEach((partition, next) -> advances.add(new Advance(
            partition.partition(),
            polled.records(partition).stream().map(ReaderSession::glimpse).toList(),
            next.offset())));
        return advances;
    }

    private static Glimpse glimpse(ConsumerRecord<byte[], byte[]> consumed) {
        CRC32C checksum = new CRC32C();
        checksum.update(consumed.value() == null ? new byte[0] : consumed.value());
        byte[] key = consumed.key();
        String text = key == null ? null : new String(key, StandardCharsets.ISO_8859_1);
        return new Glimpse(consumed.offset(), text, checksum.getValue());
    }
}
