import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.CloseOptions.GroupMembershipOperation;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A member of a group. It polls between commands, so that it takes part in every rebalance. */
final class ConsumerSession implements Driver.Session, ConsumerRebalanceListener {
    private static final Duration POLL = Duration.ofMillis(10);

    private final KafkaConsumer<byte[], byte[]> consumer;
    // A consumer may be used by one thread only.
    private final ScheduledExecutorService thread = Executors.newSingleThreadScheduledExecutor();
    private final List<List<Long>> received = new ArrayList<>();
    private final List<Integer> revoked = new ArrayList<>();
    private String error;

    record State(int generation, List<Integer> assigned, List<Integer> revoked,
        List<List<Long>> received, String error) {
    }

    ConsumerSession(Map<String, String> config) {
        ByteArrayDeserializer bytes = new ByteArrayDeserializer();
        consumer = new KafkaConsumer<>(new HashMap<String, Object>(config), bytes, bytes);
    }

    @Override
    public Object handle(String command, JsonNode arguments) throws Exception {
        return thread.submit(() -> run(command, arguments)).get();
    }

    @Override
    public void close() {
        thread.execute(() -> end(GroupMembershipOperation.REMAIN_IN_GROUP));
        thread.shutdown();
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        revoked.addAll(numbers(partitions));
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
    }

    private Object run(String command, JsonNode arguments) {
        Object result = null;
        switch (command) {
            case "subscribe" -> {
                consumer.subscribe(List.of(arguments.get("topic").asText()), this);
                thread.scheduleWithFixedDelay(this::poll, 0, 1, TimeUnit.MILLISECONDS);
            }
            case "state" -> result = new State(consumer.groupMetadata().generationId(),
                numbers(consumer.assignment()), List.copyOf(revoked), List.copyOf(received), error);
            case "commit" -> consumer.commitSync();
            case "close" -> end(GroupMembershipOperation.DEFAULT);
            default -> throw new IllegalArgumentException("unknown command " + command);
        }
        return result;
    }

    private void poll() {
        try {
            for (var consumed : consumer.poll(POLL)) {
                received.add(List.of((long) consumed.partition(), consumed.offset()));
            }
        } catch (RuntimeException e) {
            error = Driver.explain(e);
            // This ends the polling, as it would end an application.
            throw e;
        }
    }

    private void end(GroupMembershipOperation operation) {
        consumer.close(CloseOptions.groupMembershipOperation(operation));
    }

    private static List<Integer> numbers(Collection<TopicPartition> partitions) {
        return partitions.stream().map(TopicPartition::partition).sorted().toList();
    }
}
