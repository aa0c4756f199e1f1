import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The commands of README.md, with the Java client. */
public final class JavaClient {
    public static void main(String[] args) throws Exception {
        var settings = new HashMap<String, Object>();
        for (var setting : List.of(args).subList(2, args.length)) {
            var pair = setting.split("=", 2);
            settings.put(pair[0], pair[1]);
        }
        switch (args[0]) {
            case "consume" -> consume(args[1], settings);
            case "produce" -> produce(args[1], settings);
            case "inspect" -> inspect(args[1], settings);
            case "delete" -> delete(args[1], settings);
            default -> throw new IllegalArgumentException("there is no command " + args[0]);
        }
    }

    static void consume(String topic, Map<String, Object> settings) {
        var text = new StringDeserializer();
        try (var consumer = new KafkaConsumer<>(settings, text, text)) {
            var listener = new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                    System.out.println("assigned " + names(partitions));
                }

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    System.out.println("revoked " + names(partitions));
                }
            };
            if (topic.startsWith("^")) {
                consumer.subscribe(Pattern.compile(topic), listener);
            } else {
                consumer.subscribe(List.of(topic), listener);
            }
            closeOnSignal(consumer);
            while (true) {
                for (var it : consumer.poll(Duration.ofMillis(100))) {
                    System.out.println("record %s:%d %d %s %s".formatted(it.topic(), it.partition(),
                            it.offset(), it.key(), it.value() == null ? "NULL" : it.value()));
                }
            }
        } catch (WakeupException stopped) {
            // The consumer is closed by now.
        }
    }

    static void closeOnSignal(KafkaConsumer<?, ?> consumer) {
        var polling = Thread.currentThread();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            consumer.wakeup();
            try {
                polling.join();
            } catch (InterruptedException error) {
                throw new IllegalStateException(error);
            }
        }));
    }

    static void produce(String topic, Map<String, Object> settings) throws Exception {
        var text = new StringSerializer();
        try (var producer = new KafkaProducer<>(settings, text, text)) {
            var sent = new ArrayList<Future<?>>();
            new BufferedReader(new InputStreamReader(System.in)).lines().forEach(line -> {
                var pair = line.split(" ");
                sent.add(producer.send(new ProducerRecord<>(topic, pair[0], pair[1])));
            });
            for (var acknowledgement : sent) {
                acknowledgement.get();
            }
        }
    }

    static void inspect(String group, Map<String, Object> settings) throws Exception {
        try (var admin = Admin.create(settings)) {
            for (var listed : admin.listGroups().all().get()) {
                System.out.println("group " + listed.groupId());
            }
            var described = admin.describeConsumerGroups(List.of(group)).all().get().get(group);
            System.out.println("state " + described.groupState());
            for (var member : described.members()) {
                var owned = names(member.assignment().topicPartitions());
                System.out.println("member " + member.clientId() + " " + owned);
            }
            var commits = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata();
            commits.get().forEach((partition, commit) -> System.out.println(
                    "offset " + names(List.of(partition)) + " " + commit.offset()));
        }
    }

    static void delete(String group, Map<String, Object> settings) throws Exception {
        try (var admin = Admin.create(settings)) {
            admin.deleteConsumerGroups(List.of(group)).all().get();
        }
    }

    static String names(Collection<TopicPartition> partitions) {
        return partitions.stream()
                .map(it -> it.topic() + ":" + it.partition())
                .collect(Collectors.joining(" "));
    }
}
