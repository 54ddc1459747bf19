import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.locks.LockSupport;
import org.HdrHistogram.Histogram;
import org.apache.kafka.clients.CommonClientConfigs;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Sends at a fixed rate and times each record to a consumer. Arguments: address and settings file
 * to write with, the same to read with, topic, bytes a value, codec, records a second, records to
 * warm up with.
 *
 * <p>It prints "ready" once it is warm. Records count from the first line of input to the second.
 * Then it prints their number, and the median, 99th percentile and longest delay in microseconds.
 *
 * <p>Both clients share one JVM so that they share a clock. A delay counts from when the record was
 * due, so a stalled producer shows up in the figures instead of thinning them out.
 */
public final class Delay {
    // A low rate would take minutes to reach the optimising compiler.
    private static final int WARM_UP_RATE_MIN = 3_000;
    private static final long SECOND_NS = TimeUnit.SECONDS.toNanos(1);
    private static final long SILENCE_MAX_NS = 90 * SECOND_NS;
    private static final Executor OWN_THREAD = task -> {
        Thread thread = new Thread(task);
        thread.setDaemon(true);
        thread.start();
    };

    private final KafkaProducer<byte[], byte[]> producer;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final List<TopicPartition> partitions;
    private final JsonValues values;
    private final Histogram delaysUs = new Histogram(3);
    private volatile long beginNs = Long.MAX_VALUE;
    private volatile long endNs = Long.MAX_VALUE;

    private Delay(KafkaProducer<byte[], byte[]> producer, KafkaConsumer<byte[], byte[]> consumer,
                  String topic, int valueBytes) {
        this.producer = producer;
        this.consumer = consumer;
        values = new JsonValues(Math.max(valueBytes, Long.BYTES));
        partitions = producer.partitionsFor(topic).stream()
            .map(info -> new TopicPartition(topic, info.partition())).toList();
        consumer.assign(partitions);
        consumer.endOffsets(partitions).forEach(consumer::seek);
    }

    public static void main(String[] args) throws IOException, TimeoutException {
        Properties writeConfig = config(args[0], args[1]);
        writeConfig.put(ProducerConfig.LINGER_MS_CONFIG, "0");
        writeConfig.put(ProducerConfig.COMPRESSION_TYPE_CONFIG, args[6]);
        Properties readConfig = config(args[2], args[3]);
        int rate = Integer.parseInt(args[7]);
        ByteArraySerializer out = new ByteArraySerializer();
        ByteArrayDeserializer in = new ByteArrayDeserializer();
        try (KafkaProducer<byte[], byte[]> producer = new KafkaProducer<>(writeConfig, out, out);
             KafkaConsumer<byte[], byte[]> consumer = new KafkaConsumer<>(readConfig, in, in)) {
            Delay delay = new Delay(producer, consumer, args[4], Integer.parseInt(args[5]));
            // A record a partition shows that the copier is up, however long it takes to start.
            delay.exchange(WARM_UP_RATE_MIN, delay.partitions.size());
            delay.exchange(Math.max(rate, WARM_UP_RATE_MIN), Long.parseLong(args[8]));
            OWN_THREAD.execute(delay::obeyInput);
            delay.exchange(rate, Long.MAX_VALUE);
            Histogram result = delay.delaysUs;
            System.out.println(result.getTotalCount() + " " + result.getValueAtPercentile(50)
                + " " + result.getValueAtPercentile(99) + " " + result.getMaxValue());
        }
    }

    private static Properties config(String address, String file) throws IOException {
        Properties config = new Properties();
        try (InputStream text = new FileInputStream(file)) {
            config.load(text);
        }
        config.put(CommonClientConfigs.BOOTSTRAP_SERVERS_CONFIG, address);
        return config;
    }

    private void obeyInput() {
        System.out.println("ready");
        Scanner input = new Scanner(System.in);
        try {
            input.nextLine();
            beginNs = System.nanoTime();
            input.nextLine();
        } finally {
            endNs = System.nanoTime();
        }
    }

    /** Sends records until there are enough or the end has come, and waits for all of them. */
    private void exchange(int rate, long records) throws TimeoutException {
        CompletableFuture<Long> sent =
            CompletableFuture.supplyAsync(() -> send(rate, records), OWN_THREAD);
        long received = 0;
        long lastArrivalNs = System.nanoTime();
        while (received < sent.getNow(Long.MAX_VALUE)) {
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofMillis(200))) {
                lastArrivalNs = System.nanoTime();
                received++;
                long dueNs = ByteBuffer.wrap(record.value()).getLong();
                if (dueNs >= beginNs) {
                    delaysUs.recordValue(TimeUnit.NANOSECONDS.toMicros(lastArrivalNs - dueNs));
                }
            }
            if (System.nanoTime() - lastArrivalNs > SILENCE_MAX_NS) {
                throw new TimeoutException("nothing arrives after " + received + " records");
            }
        }
    }

    private long send(int rate, long records) {
        long startNs = System.nanoTime();
        for (long i = 0;; i++) {
            long dueNs = startNs + i * SECOND_NS / rate;
            if (i == records || dueNs > endNs) {
                return i;
            }
            byte[] value = ByteBuffer.wrap(values.next()).putLong(dueNs).array();
            TopicPartition target = partitions.get((int) (i % partitions.size()));
            while (dueNs - System.nanoTime() > 0) {
                LockSupport.parkNanos(dueNs - System.nanoTime());
            }
            producer.send(new ProducerRecord<>(target.topic(), target.partition(), null, value));
        }
    }
}
