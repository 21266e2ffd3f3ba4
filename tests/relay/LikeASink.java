import java.util.Map;
import org.apache.kafka.connect.json.JsonConverter;

/** Converts a record's value on standard input as Kafka Connect does for a sink, and prints it. */
public class LikeASink {
    public static void main(String[] arguments) throws Exception {
        try (JsonConverter converter = new JsonConverter()) {
            converter.configure(Map.of("schemas.enable", "false"), false);
            System.out.println(converter.toConnectData("topic", System.in.readAllBytes()).value());
        }
    }
}
