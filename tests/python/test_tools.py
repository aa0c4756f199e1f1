"""The commands topics, produce, consume, offsets and install-tools, as scripts use them."""

import json
import random
import re
import select
import signal
import subprocess
from contextlib import contextmanager

import pytest

from harness import BINARY, KAFKA_FILES, PATIENCE_S, corelog, run

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def tool(broker, command, *args, **options):
    return corelog(command, "--bootstrap-server", broker.address, *args, **options)


def properties(*pairs, flag="--property"):
    return [word for pair in pairs for word in (flag, pair)]


def create(broker, topic, *args):
    tool(broker, "topics", "--create", "--topic", topic, *args)


def produce(broker, topic, lines, *args, **options):
    text = isinstance(lines, str)
    return tool(broker, "produce", "--topic", topic, *args, input=lines, text=text, **options)


def consume(broker, topic, count, *args, **options):
    start = [] if "--offset" in args else ["--from-beginning"]
    limit = ["--max-messages", count]
    return tool(broker, "consume", "--topic", topic, *start, *limit, *args, **options).stdout


def stored(broker, topic, *args):
    """What kcat reads, as a check that does not rest on `consume`."""
    return broker.kcat("-C", "-e", "-q", "-t", topic, *args, text=False).stdout


@contextmanager
def running(broker, command, *args):
    words = [BINARY, command, "--bootstrap-server", broker.address, *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(words, bufsize=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(pipe):
    assert select.select([pipe], [], [], PATIENCE_S)[0], "timed out waiting for a line"
    return pipe.readline()


def numbered(count, width=100):
    return b"".join(b"%0*d\n" % (width - 1, number) for number in range(count))


def sample(command):
    """What Kafka's script printed for the command line that ends in this pattern."""
    samples = (KAFKA_FILES / "tool-output.txt").read_text()
    return re.search(rf"^\$ kafka-.*{command}\n(\n?(?:[^[$\n].*\n)+)", samples, re.MULTILINE)[1]


def test_links_print_the_forms_of_kafkas_scripts(new_broker, scratch):
    broker = new_broker().start()
    corelog("install-tools", scratch / "bin")

    def script(name, *args, **options):
        return run(scratch / "bin" / name, "--bootstrap-server", broker.address, *args, **options)

    def form(text):
        text = re.sub(r"(Elr: )(N/A)?", r"\1", re.sub(r"TopicId: [\w-]{22}", "TopicId: ID", text))
        return re.sub(r"(CreateTime:|Factor: |Leader: |Replicas: |Isr: )[\d,]+", r"\1N", text)

    def expected(command):
        return form(sample(command))

    topics = ["kafka-topics.sh", "--topic", "orders"]
    created = script(*topics, "--create", "--partitions", 3, "--config", "segment.bytes=32768")
    assert created.stdout == expected("--create .*32768")
    again = script(*topics, "--create", check=False)
    assert (again.returncode, again.stdout) == (1, expected("--create --topic orders"))
    assert script("kafka-topics.sh", "--list").stdout == expected("topics.sh .*--list")
    assert form(script(*topics, "--describe").stdout) == expected("--describe --topic orders")

    broker.kcat("-P", "-t", "orders", "-p", 0, input="x\n" * 1004)
    offsets = script("kafka-get-offsets.sh", "--topic", "orders")
    assert offsets.stdout == expected("get-offsets.*")

    printed = expected("--max-messages 2.*")
    lines = "".join(line.split("\t", 3)[3] for line in printed.splitlines(keepends=True))
    parsing = properties("parse.key=true", "parse.headers=true")
    script("kafka-console-producer.sh", "--topic", "copy", *parsing, input=lines)
    columns = ["timestamp", "partition", "offset", "headers", "key"]
    printing = properties(*(f"print.{column}=true" for column in columns))
    reading = ["--topic", "copy", "--from-beginning", "--max-messages", 2]
    consumed = script("kafka-console-consumer.sh", *reading, *printing)
    assert form(consumed.stdout) == printed
    assert consumed.stderr == "Processed a total of 2 messages\n"


def test_install_tools_renews_its_links_and_replaces_other_files_only_by_force(scratch):
    links = corelog("install-tools", scratch).stdout
    assert corelog("install-tools", scratch).stdout == links
    script = scratch / "kafka-topics.sh"
    script.unlink()
    script.write_text("mine")
    assert "--force" in corelog("install-tools", scratch, check=False).stderr
    assert script.read_text() == "mine"
    corelog("install-tools", "--force", scratch)
    assert script.resolve() == BINARY


def test_old_spellings_single_dashes_and_prefixes_are_accepted(broker, topic):
    corelog("produce", "-broker-list", broker.address, "-topic", topic, input="a\n")
    old = ["--whitelist", topic, "--from-beg", "-max-messages=1"]
    assert tool(broker, "consume", *old).stdout == "a\n"


def test_topics_are_chosen_by_a_pattern_that_matches_the_whole_name(broker, topic):
    for suffix in ["a", "ab", "c"]:
        create(broker, f"{topic}-{suffix}")
    tool(broker, "topics", "--delete", "--topic", f"{topic}-a,{topic}-c")
    listed = tool(broker, "topics", "--list", "--topic", f"{topic}.*", "--json")
    assert json.loads(listed.stdout) == [f"{topic}-ab"]


@pytest.mark.parametrize("action", [["--describe"], ["--delete"], ["--alter", "--partitions", 2]])
def test_a_missing_topic_is_an_error_without_if_exists(broker, topic, action):
    failed = tool(broker, "topics", *action, "--topic", topic, check=False)
    assert failed.returncode == 1 and f"Topic '{topic}' does not exist" in failed.stdout
    assert tool(broker, "topics", *action, "--topic", topic, "--if-exists").stdout == ""


def test_if_not_exists_leaves_a_topic_as_it_is(broker, topic):
    create(broker, topic, "--partitions", 2, "--config", "retention.ms=1000000")
    create(broker, topic, "--partitions", 5, "--if-not-exists")
    [found] = json.loads(tool(broker, "topics", "--describe", "--topic", topic, "--json").stdout)
    assert found["partition_count"] == len(found["partitions"]) == 2
    assert found["configs"] == {"retention.ms": "1000000"}
    by_id = ["--describe", "--topic-id", found["topic_id"]]
    overrides = tool(broker, "topics", *by_id, "--topics-with-overrides").stdout
    assert overrides.startswith(f"Topic: {topic}\t") and overrides.count("\n") == 1
    assert tool(broker, "topics", *by_id, "--under-replicated-partitions").stdout == ""


@pytest.mark.parametrize("codec", CODECS)
def test_any_bytes_come_back_as_they_went_in(broker, topic, codec):
    lines = b"\n\r\n" + random.Random(1).randbytes(2_000_000) + b"\n" + numbered(20_000)
    produce(broker, topic, lines.removesuffix(b"\n"), "--compression-codec", codec)
    assert stored(broker, topic) == lines
    assert consume(broker, topic, lines.count(b"\n"), text=False) == lines
    attributes = broker.segments(topic)[0].read_bytes()[22]
    assert CODECS[attributes & 7] == codec


@pytest.mark.parametrize(
    "flags", [["--request-required-acks", 0], ["--request-required-acks", 1], ["--sync"]]
)
def test_every_mode_delivers_all_lines_in_order(broker, topic, flags):
    produce(broker, topic, numbered(200), "--batch-size", 1000, *flags)
    assert consume(broker, topic, 200, text=False) == numbered(200)


def test_keys_go_to_the_partitions_that_java_would_choose(broker, topic):
    lines = "".join(f"{'k' * (number % 7)}{number}:v\n" for number in range(200))
    create(broker, topic, "--partitions", 7)
    create(broker, f"{topic}-kcat", "--partitions", 7)
    produce(broker, topic, lines, *properties("parse.key=true", "key.separator=:"))
    broker.kcat("-P", "-t", f"{topic}-kcat", "-K:", "-X", "partitioner=murmur2", input=lines)
    ours, theirs = (stored(broker, name, "-f", "%k %p\n") for name in (topic, f"{topic}-kcat"))
    assert sorted(ours.splitlines()) == sorted(theirs.splitlines()) and ours.count(b"\n") == 200


def test_headers_nulls_and_separators_follow_the_properties(broker, topic, scratch):
    (scratch / "reader").write_text("parse.key=true\nparse.headers=true\nnull.marker=-\n")
    lines = "a:1,b:~\tk\t~\n~\t~\t\n"
    produce(broker, topic, lines, "--reader-config", scratch / "reader", "--property=null.marker=~")
    printing = ["print.key=true", "print.headers=true", "null.literal=?", "key.separator= | "]
    printing += ["headers.separator=+", "line.separator=;"]
    assert consume(broker, topic, 2, *properties(*printing)) == "a:1+b:? | k | ?;NO_HEADERS | ? | ;"


def test_a_malformed_line_stops_the_producer_after_the_lines_before_it(broker, topic):
    failed = produce(broker, topic, "k\t1\n2\nk\t3\n", "--property=parse.key=true", check=False)
    assert failed.returncode == 1 and "line 2: no key separator" in failed.stderr
    assert stored(broker, topic) == b"1\n"


@pytest.mark.parametrize(
    ("size", "advice"), [(30_000, b"max.message.bytes"), (3_000_000, b"max.request.size")]
)
def test_an_oversized_record_fails_the_producer_and_the_others_arrive(broker, topic, size, advice):
    create(broker, topic, "--config", "max.message.bytes=20000")
    lines = numbered(5_000)
    failed = produce(broker, topic, lines + b"x" * size + b"\n" + lines, check=False)
    assert failed.returncode == 1 and failed.stderr.count(advice) == 1
    assert stored(broker, topic) == lines + lines


def test_a_typed_line_is_printed_at_once_and_ctrl_c_ends_cleanly(broker, topic):
    with (
        running(broker, "consume", "--topic", topic, "--from-beginning") as consumer,
        running(broker, "produce", "--topic", topic, "--timeout", 3_600_000) as producer,
    ):
        for line in [b"one\n", b"two\n"]:
            producer.stdin.write(line)
            assert next_line(consumer.stdout) == line
        consumer.send_signal(signal.SIGINT)
        assert consumer.wait(PATIENCE_S) == 0
        assert consumer.stderr.read() == b"Processed a total of 2 messages\n"


def test_ctrl_c_ends_a_consumer_whose_reader_is_stuck(broker, topic):
    produce(broker, topic, numbered(20_000))
    with running(broker, "consume", "--topic", topic, "--from-beginning") as consumer:
        next_line(consumer.stdout)
        consumer.send_signal(signal.SIGINT)
        assert consumer.wait(PATIENCE_S) == 0


def test_a_closed_pipe_ends_the_consumer_quietly(broker, topic):
    produce(broker, topic, numbered(20_000))
    with running(broker, "consume", "--topic", topic, "--from-beginning") as consumer:
        next_line(consumer.stdout)
        consumer.stdout.close()
        assert consumer.wait(PATIENCE_S) == 0 and consumer.stderr.read() == b""


def test_a_consumer_starts_at_the_end_or_at_an_offset_inside_a_batch(broker, topic):
    produce(broker, topic, "a\nb\nc\nd\n")
    idle = tool(broker, "consume", "--topic", topic, "--timeout-ms", 500)
    assert (idle.stdout, idle.stderr) == ("", "Processed a total of 0 messages\n")
    assert consume(broker, topic, 2, "--partition", 0, "--offset", 1) == "b\nc\n"
    beyond = ["--partition", 0, "--offset", 9, "--consumer-property", "auto.offset.reset=none"]
    assert (
        "has no offset 9" in tool(broker, "consume", "--topic", topic, *beyond, check=False).stderr
    )


def test_no_partition_starves_when_a_reply_holds_only_one_batch(broker, topic):
    create(broker, topic, "--partitions", 5)
    produce(broker, topic, numbered(1_000), "--batch-size", 500)
    small = ["--consumer-property", "fetch.max.bytes=1", "--property", "print.partition=true"]
    lines = consume(broker, topic, 1_000, *small).splitlines()
    assert sorted(int(line.split("\t")[1]) for line in lines) == list(range(1_000))
    assert len({line.split("\t")[0] for line in lines[:750]}) == 5


def test_numbers_are_decoded_and_a_record_that_is_none_can_be_skipped(broker, topic):
    produce(broker, topic, b"\xff\xfe\nabc\n\x01\x00\n")
    short = ["--value-deserializer", "org.apache.kafka.common.serialization.ShortDeserializer"]
    assert consume(broker, topic, 3, *short, "--skip-message-on-error") == "-2\n256\n"
    failed = tool(broker, "consume", "--topic", topic, "--from-beginning", *short, check=False)
    assert (failed.returncode, failed.stdout) == (1, "-2\n") and "at offset 1" in failed.stderr


def test_offsets_are_found_by_position_and_by_time(broker, topic):
    create(broker, topic, "--partitions", 11)
    broker.kcat("-P", "-t", topic, "-p", 2, input="a\nb\n")

    def offsets(*args):
        return tool(broker, "offsets", *args).stdout.replace(topic, "t").split()

    some = ["--topic", topic, "--partitions", "2,10"]
    assert offsets(*some) == ["t:10:0", "t:2:2"]
    assert offsets(*some, "--time", -2) == ["t:10:0", "t:2:0"]
    assert offsets(*some, "--time", 1) == ["t:2:0"]
    assert offsets("--topic-partitions", f"{topic}:1-3") == ["t:1:0", "t:2:2"]
    listed = tool(broker, "offsets", "--topic-partitions", f"{topic}:2", "--json")
    assert json.loads(listed.stdout) == [{"topic": topic, "partition": 2, "offset": 2}]
    assert tool(broker, "offsets", "--topic", "no-such-topic", check=False).returncode == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("topics --list --command-property security.protocol=SSL", "TLS and SASL"),
        ("topics --list --command-config /no/such/file", "/no/such/file"),
        ("topics --list --partitions 2", "cannot be used with"),
        ("topics --list --topic (", "--topic is not valid"),
        ("topics --create --topic ../x", "../x"),
        ("produce --topic ../x", "not a valid topic name"),
        ("produce --topic t --line-reader com.example.Reader", "Java classes"),
        ("produce --topic t --producer-property partitioner.class=a.B", "Java classes"),
        ("produce --topic t --producer-property transactional.id=a", "transactions"),
        ("produce --topic t --producer-property batch.size=many", 'batch.size is "many"'),
        ("produce --topic t --request-required-acks 2", "expected all or"),
        ("consume --topic t --group g --partition 0", "leave out --partition"),
        ("consume --topic t --group=", "name is empty"),
        ("consume --topic t --group g --consumer-property group.protocol=consumer", "classic"),
        ("consume --topic t --group g --consumer-property session.timeout.ms=3001", "limits"),
        ("consume --topic t --group g --consumer-property session.timeout.ms=9", "heartbeat"),
        ("consume --topic t --formatter com.example.Formatter", "Java classes"),
        ("consume --topic t --property print.key=yes", "expected true or false"),
        ("consume --topic t --offset 3", "--partition"),
        ("offsets --time yesterday", "expected latest"),
        ("groups --describe", "--all-groups"),
        ("groups --describe --group g --state stable", "only with --list"),
        ("groups --describe --group g --members --state", "cannot be used with"),
        ("groups --list --state sleepy", "expected one of"),
        ("groups --delete --group g --topic t", "cannot be used with"),
        ("groups --reset-offsets --group g --topic t", "--to-earliest"),
        ("groups --reset-offsets --group g --to-latest", "--all-topics"),
        ("groups --reset-offsets --group g --topic t:x --to-latest", "after the colon"),
        ("groups --reset-offsets --group g --topic t --by-duration 5", "ISO 8601"),
        ("groups --reset-offsets --group g --topic no-such --to-latest", "does not exist"),
        ("configs --describe --entity-type users", "topics and brokers only"),
        ("configs --describe --client billing", "topics and brokers only"),
        ("configs --describe --user-defaults", "topics and brokers only"),
        ("configs --describe --entity-type topics --entity-default", "from the brokers"),
        ("configs --describe --topic no-such", "does not exist"),
        ("configs --describe --broker one", "not a broker's id"),
        ("configs --describe --broker 99", "no live broker 99"),
        ("configs --alter --topic t", "--add-config"),
        ("configs --alter --entity-type topics --add-config a=1", "--entity-name"),
        ("configs --alter --topic t --add-config a=x,y", "in brackets"),
        ("configs --alter --topic t --add-config a=1 --delete-config a", "both added and deleted"),
    ],
)
def test_what_cannot_be_honoured_is_refused(broker, words, message):
    refused = tool(broker, *words.split(), check=False)
    assert refused.returncode != 0 and message in refused.stderr + refused.stdout


def test_a_property_without_effect_is_named_and_its_value_is_not(broker):
    warned = tool(broker, "topics", "--list", "--command-property", "ssl.key.password=secret")
    assert "ssl.key.password" in warned.stderr and "secret" not in warned.stderr
