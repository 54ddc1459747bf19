import java.time.Duration;
import java.util.Map;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.consumer.ConsumerConfig;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Reads a topic from its start with a stock consumer. Arguments: address, topic, records. */
public final class Drain {
    private static final Duration SILENCE_MAX = Duration.ofSeconds(60);

    private Drain() {
    }

    public static void main(String[] args) throws TimeoutException {
        Map<String, Object> config = Map.of(
            ConsumerConfig.BOOTSTRAP_SERVERS_CONFIG, args[0],
            ConsumerConfig.AUTO_OFFSET_RESET_CONFIG, "earliest",
            ConsumerConfig.RECEIVE_BUFFER_CONFIG, "-1");
        ByteArrayDeserializer bytes = new ByteArrayDeserializer();
        try (KafkaConsumer<byte[], byte[]> consumer = new KafkaConsumer<>(config, bytes, bytes)) {
            consumer.assign(consumer.partitionsFor(args[1]).stream()
                .map(info -> new TopicPartition(info.topic(), info.partition())).toList());
            for (long left = Long.parseLong(args[2]); left > 0;) {
                int count = consumer.poll(SILENCE_MAX).count();
                if (count == 0) {
                    throw new TimeoutException(left + " records did not arrive");
                }
                left -= count;
            }
        }
    }
}
