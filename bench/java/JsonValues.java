import java.nio.charset.StandardCharsets;
import java.util.SplittableRandom;

/** Record values that look like JSON order events: fixed field names around varying content. */
final class JsonValues {
    private static final String[] STATES =
        {"created", "reserved", "paid", "packed", "shipped", "returned"};
    private static final String[] REGIONS =
        {"eu-west", "eu-north", "us-east", "us-west", "ap-south"};
    private static final String[] GOODS =
        {"kettle", "lamp", "monitor", "blanket", "router", "stool", "speaker"};
    private static final long FIRST_TIME_MS = 1_700_000_000_000L;

    // A fixed seed gives every run the same log.
    private final SplittableRandom random = new SplittableRandom(1);
    private final StringBuilder text = new StringBuilder();
    private final int valueBytes;
    private long sequence;

    JsonValues(int valueBytes) {
        this.valueBytes = valueBytes;
    }

    /** Returns a value of exactly the configured size, cut off wherever that falls. */
    byte[] next() {
        sequence++;
        text.setLength(0);
        text.append("{\"order\":").append(sequence)
            .append(",\"time\":").append(FIRST_TIME_MS + sequence)
            .append(",\"customer\":").append(random.nextInt(10_000_000))
            .append(",\"state\":\"").append(pick(STATES))
            .append("\",\"region\":\"").append(pick(REGIONS))
            .append("\",\"trace\":\"").append(Long.toHexString(random.nextLong()))
            .append("\",\"items\":[");
        while (text.length() < valueBytes) {
            appendItem();
        }
        text.setLength(valueBytes);
        return text.toString().getBytes(StandardCharsets.ISO_8859_1);
    }

    private void appendItem() {
        text.append("{\"product\":\"").append(pick(GOODS))
            .append("\",\"article\":").append(random.nextInt(1_000_000))
            .append(",\"quantity\":").append(1 + random.nextInt(4))
            .append(",\"price\":").append(random.nextInt(50_000))
            .append("},");
    }

    private String pick(String[] words) {
        return words[random.nextInt(words.length)];
    }
}
