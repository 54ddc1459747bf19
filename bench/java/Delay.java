import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.ConsumerConfig;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Sends at a fixed rate and prints each record's delay to a consumer, in microseconds, one a line.
 * Arguments: address to write to, address to read from, topic, records a second, records.
 *
 * <p>Both clients share one JVM so that they share a clock. A delay counts from when the record was
 * due, so a stalled producer shows up in the figures instead of thinning them out.
 */
public final class Delay {
    private static final int VALUE_BYTES = 200;
    // Enough calls for the optimising compiler, which a low rate would take minutes to reach.
    private static final int WARM_UP_RECORDS = 30_000;
    private static final int WARM_UP_RATE = 3_000;
    private static final long SECOND_NS = TimeUnit.SECONDS.toNanos(1);
    private static final long SILENCE_MAX_NS = 30 * SECOND_NS;

    private final KafkaProducer<byte[], byte[]> producer;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final List<TopicPartition> partitions;

    private Delay(KafkaProducer<byte[], byte[]> producer, KafkaConsumer<byte[], byte[]> consumer,
                  String topic) {
        this.producer = producer;
        this.consumer = consumer;
        partitions = producer.partitionsFor(topic).stream()
            .map(info -> new TopicPartition(topic, info.partition())).toList();
        consumer.assign(partitions);
        consumer.endOffsets(partitions).forEach(consumer::seek);
    }

    public static void main(String[] args) throws TimeoutException {
        Map<String, Object> writeConfig = Map.of(
            ProducerConfig.BOOTSTRAP_SERVERS_CONFIG, args[0], ProducerConfig.LINGER_MS_CONFIG, "0");
        Map<String, Object> readConfig = Map.of(ConsumerConfig.BOOTSTRAP_SERVERS_CONFIG, args[1]);
        ByteArraySerializer out = new ByteArraySerializer();
        ByteArrayDeserializer in = new ByteArrayDeserializer();
        try (KafkaProducer<byte[], byte[]> producer = new KafkaProducer<>(writeConfig, out, out);
             KafkaConsumer<byte[], byte[]> consumer = new KafkaConsumer<>(readConfig, in, in)) {
            Delay delay = new Delay(producer, consumer, args[2]);
            delay.measure(WARM_UP_RATE, WARM_UP_RECORDS);
            long[] delaysUs = delay.measure(Integer.parseInt(args[3]), Integer.parseInt(args[4]));
            System.out.println(
                Arrays.stream(delaysUs).mapToObj(Long::toString).collect(Collectors.joining("\n")));
        }
    }

    private long[] measure(int rate, int records) throws TimeoutException {
        CompletableFuture<Void> sender = CompletableFuture.runAsync(() -> send(rate, records));
        long[] delaysUs = new long[records];
        int received = 0;
        long lastArrivalNs = System.nanoTime();
        while (received < records && !sender.isCompletedExceptionally()) {
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofSeconds(1))) {
                lastArrivalNs = System.nanoTime();
                long dueNs = ByteBuffer.wrap(record.value()).getLong();
                delaysUs[received++] = TimeUnit.NANOSECONDS.toMicros(lastArrivalNs - dueNs);
            }
            if (System.nanoTime() - lastArrivalNs > SILENCE_MAX_NS) {
                throw new TimeoutException(received + " of " + records + " records arrived");
            }
        }
        sender.join();
        return delaysUs;
    }

    private void send(int rate, int records) {
        // The pause lets the tail of the warm-up settle.
        long startNs = System.nanoTime() + SECOND_NS;
        for (int i = 0; i < records; i++) {
            long dueNs = startNs + i * SECOND_NS / rate;
            byte[] value = ByteBuffer.allocate(VALUE_BYTES).putLong(dueNs).array();
            TopicPartition target = partitions.get(i % partitions.size());
            while (dueNs - System.nanoTime() > 0) {
                LockSupport.parkNanos(dueNs - System.nanoTime());
            }
            producer.send(new ProducerRecord<>(target.topic(), target.partition(), null, value));
        }
    }
}
