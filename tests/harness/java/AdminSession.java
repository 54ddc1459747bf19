import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.TreeSet;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.ListOffsetsOptions;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.IsolationLevel;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;

/** An admin client, and consumers that last for one read. */
final class AdminSession implements Driver.Session {
    private final Map<String, String> config;
    private final Admin admin;

    record Placement(Integer leader, List<Integer> replicas, List<Integer> isr) {
    }

    record ListedOffset(long offset, long timestamp, Integer leaderEpoch) {
    }

    record Commit(long offset, String metadata, Integer leaderEpoch) {
    }

    AdminSession(Map<String, String> config) {
        this.config = config;
        this.admin = Admin.create(new HashMap<String, Object>(config));
    }

    @Override
    public Object handle(String command, JsonNode arguments) throws Exception {
        TopicPartition partition = Driver.partition(arguments);
        String topic = partition.topic();
        return switch (command) {
            case "read" -> PartitionReader.read(config, arguments);
            case "liveBrokers" -> ids(List.copyOf(admin.describeCluster().nodes().get()));
            case "clusterId" -> admin.describeCluster().clusterId().get();
            case "listTopics" -> new TreeSet<>(admin.listTopics().names().get());
            case "createTopic" -> createTopic(topic, arguments).get();
            case "growTopic" -> admin.createPartitions(
                Map.of(topic, NewPartitions.increaseTo(arguments.get("total").asInt())))
                .all().get();
            case "deleteTopic" -> admin.deleteTopics(List.of(topic)).all().get();
            case "describeTopic" -> describeTopic(topic);
            case "probeLeaders" -> probeLeaders(topic, arguments.get("partitions").asInt());
            case "topicConfig" -> topicConfig(topic, arguments.get("key").asText());
            case "setTopicConfig" -> setTopicConfig(topic, arguments).get();
            case "deleteRecords" -> admin.deleteRecords(
                Map.of(partition, RecordsToDelete.beforeOffset(arguments.get("offset").asLong())))
                .all().get();
            case "setTopicDenied" -> setTopicDenied(topic, arguments.get("denied").asBoolean());
            case "setFetchQuota" -> setFetchQuota(arguments).get();
            case "reassign" -> admin.alterPartitionReassignments(Map.of(partition,
                Optional.of(new NewPartitionReassignment(integers(arguments.get("replicas"))))))
                .all().get();
            case "electPreferredLeader" ->
                admin.electLeaders(ElectionType.PREFERRED, Set.of(partition)).all().get();
            case "listOffset" -> listOffset(partition, arguments);
            case "commit" -> commit(partition, arguments);
            case "lastCommit" -> lastCommit(partition, arguments.get("group").asText());
            default -> throw new IllegalArgumentException("unknown command " + command);
        };
    }

    @Override
    public void close() {
        admin.close(Duration.ZERO);
    }

    private KafkaFuture<Void> createTopic(String topic, JsonNode arguments) {
        Map<Integer, List<Integer>> assignment = new HashMap<>();
        for (JsonNode replicas : arguments.path("replicas")) {
            assignment.put(assignment.size(), integers(replicas));
        }
        Map<String, String> overrides = Driver.settings(arguments.get("config"));
        short factor = arguments.path("factor").shortValue();
        NewTopic description = assignment.isEmpty()
            ? new NewTopic(topic, arguments.get("partitions").asInt(), factor)
            : new NewTopic(topic, assignment);
        return admin.createTopics(List.of(description.configs(overrides))).all();
    }

    private Object setTopicDenied(String topic, boolean denied) throws Exception {
        AclBinding denial = new AclBinding(
            new ResourcePattern(ResourceType.TOPIC, topic, PatternType.LITERAL),
            new AccessControlEntry("User:*", "*", AclOperation.ALL, AclPermissionType.DENY));
        if (denied) {
            admin.createAcls(List.of(denial)).all().get();
        } else {
            admin.deleteAcls(List.of(denial.toFilter())).all().get();
        }
        return null;
    }

    private List<Placement> describeTopic(String topic) throws Exception {
        List<Placement> placements = new ArrayList<>();
        var description = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic);
        for (var info : description.partitions()) {
            Node leader = info.leader();
            Integer leaderId = leader == null || leader.id() < 0 ? null : leader.id();
            placements.add(new Placement(leaderId, ids(info.replicas()), ids(info.isr())));
        }
        return placements;
    }

    private Object probeLeaders(String topic, int partitions) throws Exception {
        Map<TopicPartition, OffsetSpec> questions = new HashMap<>();
        for (int index = 0; index < partitions; index++) {
            questions.put(new TopicPartition(topic, index), OffsetSpec.latest());
        }
        admin.listOffsets(questions).all().get();
        return null;
    }

    private String topicConfig(String topic, String key) throws Exception {
        ConfigResource resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        var entry = admin.describeConfigs(List.of(resource)).all().get().get(resource).get(key);
        return entry == null ? null : entry.value();
    }

    private KafkaFuture<Void> setTopicConfig(String topic, JsonNode arguments) {
        String value = arguments.path("value").textValue();
        ConfigEntry entry = new ConfigEntry(arguments.get("key").asText(), value);
        var change = value == null ? AlterConfigOp.OpType.DELETE : AlterConfigOp.OpType.SET;
        return admin.incrementalAlterConfigs(Map.of(
            new ConfigResource(ConfigResource.Type.TOPIC, topic),
            List.of(new AlterConfigOp(entry, change)))).all();
    }

    private KafkaFuture<Void> setFetchQuota(JsonNode arguments) {
        Double rate = arguments.hasNonNull("rate") ? arguments.get("rate").asDouble() : null;
        List<ClientQuotaAlteration> changes = new ArrayList<>();
        for (JsonNode id : arguments.get("ids")) {
            changes.add(new ClientQuotaAlteration(
                new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, id.asText())),
                List.of(new ClientQuotaAlteration.Op("consumer_byte_rate", rate))));
        }
        return admin.alterClientQuotas(changes).all();
    }

    private ListedOffset listOffset(TopicPartition partition, JsonNode arguments) throws Exception {
        long time = arguments.get("time").asLong();
        // Negative times are the protocol's own names for these questions.
        OffsetSpec spec = Map.of(
            -1L, OffsetSpec.latest(), -2L, OffsetSpec.earliest(), -3L, OffsetSpec.maxTimestamp())
            .getOrDefault(time, OffsetSpec.forTimestamp(time));
        String level = arguments.get("isolation").asText().toUpperCase(Locale.ROOT);
        ListOffsetsOptions options = new ListOffsetsOptions(IsolationLevel.valueOf(level));
        var info = admin.listOffsets(Map.of(partition, spec), options).all().get().get(partition);
        return new ListedOffset(info.offset(), info.timestamp(), info.leaderEpoch().orElse(null));
    }

    private Object commit(TopicPartition partition, JsonNode arguments) throws Exception {
        var offsets = Map.of(partition, new OffsetAndMetadata(
            arguments.get("offset").asLong(), arguments.get("metadata").asText()));
        for (JsonNode group : arguments.get("groups")) {
            admin.alterConsumerGroupOffsets(group.asText(), offsets).all().get();
        }
        return null;
    }

    private Commit lastCommit(TopicPartition partition, String group) throws Exception {
        var found = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get()
            .get(partition);
        return found == null
            ? null
            : new Commit(found.offset(), found.metadata(), found.leaderEpoch().orElse(null));
    }

    private static List<Integer> ids(List<Node> nodes) {
        return nodes.stream().map(Node::id).toList();
    }

    private static List<Integer> integers(JsonNode array) {
        List<Integer> integers = new ArrayList<>();
        array.forEach(element -> integers.add(element.asInt()));
        return integers;
    }
}
