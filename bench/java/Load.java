import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Fills the first partitions of a topic. Arguments: address, topic, partitions, records, bytes a
 * value, codec, bytes a batch, acks, number of keys to draw from (0 for no keys).
 */
public final class Load {
    private static final long BUFFER_BYTES_MIN = 4 << 20;
    private static final long BUFFER_BYTES_MAX = 256 << 20;

    private Load() {
    }

    public static void main(String[] args) throws Exception {
        String topic = args[1];
        int partitions = Integer.parseInt(args[2]);
        long records = Long.parseLong(args[3]);
        JsonValues values = new JsonValues(Integer.parseInt(args[4]));
        long keys = Long.parseLong(args[8]);
        Map<String, Object> config = new HashMap<>();
        config.put(ProducerConfig.BOOTSTRAP_SERVERS_CONFIG, args[0]);
        config.put(ProducerConfig.COMPRESSION_TYPE_CONFIG, args[5]);
        config.put(ProducerConfig.BATCH_SIZE_CONFIG, args[6]);
        config.put(ProducerConfig.ACKS_CONFIG, args[7]);
        // Batches then leave when full, so their size does not depend on the machine's speed.
        config.put(ProducerConfig.LINGER_MS_CONFIG, "1000");
        // Room for a few batches a partition. Many more tiny ones would fill the heap.
        long bufferBytes = Math.min(8 * Long.parseLong(args[6]) * partitions, BUFFER_BYTES_MAX);
        config.put(ProducerConfig.BUFFER_MEMORY_CONFIG, Math.max(bufferBytes, BUFFER_BYTES_MIN));

        AtomicReference<Exception> failure = new AtomicReference<>();
        Callback noteFailure = (metadata, error) -> failure.compareAndSet(null, error);
        SplittableRandom random = new SplittableRandom(1);
        ByteArraySerializer bytes = new ByteArraySerializer();
        try (KafkaProducer<byte[], byte[]> producer = new KafkaProducer<>(config, bytes, bytes)) {
            for (long i = 0; i < records && failure.get() == null; i++) {
                int partition = (int) (i % partitions);
                byte[] key = keys == 0 ? null
                    : ByteBuffer.allocate(Long.BYTES).putLong(random.nextLong(keys)).array();
                byte[] value = values.next();
                producer.send(new ProducerRecord<>(topic, partition, key, value), noteFailure);
            }
        }
        if (failure.get() != null) {
            throw failure.get();
        }
    }
}
