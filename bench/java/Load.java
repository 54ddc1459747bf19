import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Fills a topic. Arguments: address, topic, records, bytes a value, codec, bytes a batch. */
public final class Load {
    private Load() {
    }

    public static void main(String[] args) throws Exception {
        String topic = args[1];
        long records = Long.parseLong(args[2]);
        JsonValues values = new JsonValues(Integer.parseInt(args[3]));
        Map<String, Object> config = new HashMap<>();
        config.put(ProducerConfig.BOOTSTRAP_SERVERS_CONFIG, args[0]);
        config.put(ProducerConfig.COMPRESSION_TYPE_CONFIG, args[4]);
        config.put(ProducerConfig.BATCH_SIZE_CONFIG, args[5]);
        // Batches then leave when full, so their size does not depend on the machine's speed.
        config.put(ProducerConfig.LINGER_MS_CONFIG, "1000");

        AtomicReference<Exception> failure = new AtomicReference<>();
        Callback noteFailure = (metadata, error) -> failure.compareAndSet(null, error);
        ByteArraySerializer bytes = new ByteArraySerializer();
        try (KafkaProducer<byte[], byte[]> producer = new KafkaProducer<>(config, bytes, bytes)) {
            int partitions = producer.partitionsFor(topic).size();
            for (long i = 0; i < records && failure.get() == null; i++) {
                int partition = (int) (i % partitions);
                byte[] value = values.next();
                producer.send(new ProducerRecord<>(topic, partition, null, value), noteFailure);
            }
        }
        if (failure.get() != null) {
            throw failure.get();
        }
    }
}
