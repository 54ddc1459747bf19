import com.fasterxml.jackson.databind.JsonNode;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A producer that writes given records, or numbered ones in bulk. */
final class ProducerSession implements Driver.Session {
    private final KafkaProducer<byte[], byte[]> producer;
    private final boolean transactional;
    private final SplittableRandom random = new SplittableRandom(1);
    private boolean inTransaction;
    private FutureTask<Long> load;
    private volatile boolean stopping;

    ProducerSession(Map<String, String> config) {
        ByteArraySerializer bytes = new ByteArraySerializer();
        producer = new KafkaProducer<>(new HashMap<String, Object>(config), bytes, bytes);
        transactional = config.containsKey("transactional.id");
        if (transactional) {
            try {
                producer.initTransactions();
            } catch (RuntimeException e) {
                // It would go on trying, and fence the next producer of its ID.
                producer.close(Duration.ZERO);
                throw e;
            }
        }
    }

    @Override
    public Object handle(String command, JsonNode arguments) throws Exception {
        Object result = null;
        switch (command) {
            case "send" -> result = send(Driver.partition(arguments), arguments.get("records"));
            case "commit" -> endTransaction(producer::commitTransaction);
            case "abort" -> endTransaction(producer::abortTransaction);
            case "fill" -> generate(arguments);
            case "startLoad" -> {
                load = new FutureTask<>(() -> generate(arguments));
                new Thread(load).start();
            }
            case "stopLoad" -> {
                stopping = true;
                result = load.get();
            }
            default -> throw new IllegalArgumentException("unknown command " + command);
        }
        return result;
    }

    @Override
    public void close() {
        stopping = true;
        producer.close(Duration.ZERO);
    }

    private void endTransaction(Runnable end) {
        end.run();
        inTransaction = false;
    }

    private List<Long> send(TopicPartition partition, JsonNode records) throws Exception {
        if (transactional && !inTransaction) {
            producer.beginTransaction();
            inTransaction = true;
        }
        List<Future<RecordMetadata>> sends = new ArrayList<>();
        for (JsonNode spec : records) {
            Long timestamp = spec.hasNonNull("timestamp") ? spec.get("timestamp").asLong() : null;
            byte[] value = pad(bytes(spec.get("value")), spec.get("padding").asInt());
            var outgoing = new ProducerRecord<>(
                partition.topic(), partition.partition(), timestamp, bytes(spec.get("key")), value);
            for (JsonNode header : spec.get("headers")) {
                outgoing.headers().add(header.get(0).asText(), bytes(header.get(1)));
            }
            sends.add(producer.send(outgoing));
        }
        producer.flush();
        List<Long> offsets = new ArrayList<>();
        for (Future<RecordMetadata> sent : sends) {
            offsets.add(sent.get().offset());
        }
        return offsets;
    }

    /** Writes to each partition in turn, until "count" or a stop, at no more than "rate". */
    private long generate(JsonNode arguments) throws Exception {
        String topic = arguments.get("topic").asText();
        long count = arguments.path("count").asLong(Long.MAX_VALUE);
        long rate = arguments.path("rate").asLong(Long.MAX_VALUE);
        long intervalNanos = TimeUnit.SECONDS.toNanos(1) / rate;
        int partitions = producer.partitionsFor(topic).size();
        AtomicReference<Exception> failure = new AtomicReference<>();
        long start = System.nanoTime();
        long sent = 0;
        for (; sent < count && !stopping; sent++) {
            TimeUnit.NANOSECONDS.sleep(start + sent * intervalNanos - System.nanoTime());
            byte[] key = Long.toString(sent).getBytes(StandardCharsets.ISO_8859_1);
            byte[] value = pad(new byte[0], arguments.get("bytes").asInt());
            producer.send(new ProducerRecord<>(topic, (int) (sent % partitions), key, value),
                (metadata, error) -> failure.compareAndSet(null, error));
        }
        producer.flush();
        if (failure.get() != null) {
            throw failure.get();
        }
        return sent;
    }

    private byte[] pad(byte[] value, int padding) {
        if (padding == 0) {
            return value;
        }
        byte[] padded = Arrays.copyOf(value, value.length + padding);
        for (int index = value.length; index < padded.length; index++) {
            padded[index] = (byte) ('a' + random.nextInt(16));
        }
        return padded;
    }

    private static byte[] bytes(JsonNode text) {
        return text.isNull() ? null : text.asText().getBytes(StandardCharsets.ISO_8859_1);
    }
}
