//! `corelog dump-log`, on the files that Kafka wrote and on damaged copies of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use corelog::record::{BatchBuilder, Codec};
use serde_json::{Value, json};
use tempfile::TempDir;

const SAMPLES: &str = "tests/kafka-files";
const LOG: &str = "00000000000000000380.log";
const INDEX: &str = "00000000000000000380.index";
const TIME_INDEX: &str = "00000000000000000380.timeindex";

struct Dump {
    code: i32,
    stdout: String,
    stderr: String,
}

fn dump_in(directory: &Path, arguments: &str) -> Dump {
    let output = Command::new(env!("CARGO_BIN_EXE_corelog"))
        .current_dir(directory)
        .arg("dump-log")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    Dump {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// A copy of Kafka's partition that a test may damage.
struct Partition(TempDir);

impl Partition {
    fn new() -> Self {
        let copy = TempDir::new().unwrap();
        for file in fs::read_dir(Path::new(SAMPLES).join("orders-0")).unwrap().map(Result::unwrap) {
            fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        Self(copy)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(file)
    }

    fn with(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(file)).unwrap();
        change(&mut bytes);
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    fn dump(&self, file: &str, flags: &str) -> Dump {
        dump_in(self.0.path(), format!("--files {file} {flags}").trim_end())
    }

    /// The output of a dump that finds nothing wrong.
    fn lines(&self, file: &str, flags: &str) -> Vec<String> {
        let dump = self.dump(file, flags);
        assert_eq!((dump.code, dump.stderr.as_str()), (0, ""));
        dump.stdout.lines().map(str::to_owned).collect()
    }
}

#[test]
fn the_output_is_that_of_kafkas_tool() {
    let transcript = fs::read_to_string(Path::new(SAMPLES).join("tool-output.txt")).unwrap();
    let runs: Vec<_> = transcript.split("$ kafka-dump-log.sh ").skip(1).collect();
    assert_eq!(runs.len(), 3);
    for run in runs {
        let (arguments, expected) = run.split_once('\n').unwrap();
        let dump = dump_in(Path::new(SAMPLES), arguments);
        let mut lines: Vec<_> = dump.stdout.lines().collect();
        if arguments.ends_with(".log") {
            lines.splice(4..4 + 29, ["[29 more batches]"]);
        }
        assert_eq!(lines.join("\n"), expected.trim_end());
        assert_eq!((dump.code, dump.stderr.as_str()), (0, ""));
    }
}

#[test]
fn records_of_every_codec_are_printed_with_their_data() {
    let lines =
        Partition::new().lines(&format!("00000000000000000000.log,{LOG}"), "--print-data-log");
    let records: Vec<_> = lines.iter().filter(|line| line.starts_with('|')).collect();
    assert_eq!(records.len(), 1004);
    let value = format!("order 1 {}", "996ad8602a9a504f8861aeafd0b2ae29".repeat(3));
    assert_eq!(
        *records[1],
        format!(
            "| offset: 1 CreateTime: 1798876520878 keySize: 2 valueSize: 104 sequence: 1 \
             headerKeys: [codec] key: k1 payload: {value}"
        )
    );
    let marker = "keySize: 4 valueSize: 6 sequence: -1 headerKeys: [] endTxnMarker:";
    assert!(records[1001].ends_with(&format!("{marker} ABORT coordinatorEpoch: 0")));
    assert!(records[1003].ends_with(&format!("{marker} COMMIT coordinatorEpoch: 0")));
}

#[test]
fn flags_choose_what_is_shown_of_a_record() {
    let mut batch = BatchBuilder::new(Codec::None);
    batch.push(5, Some(b"abcd"), None, &[]);
    let partition = Partition::new().with(LOG, |log| *log = batch.finish().into());
    let record = |flags| partition.lines(LOG, flags).remove(3);
    assert_eq!(
        record("--deep-iteration"),
        "| offset: 0 CreateTime: 5 keySize: 4 valueSize: -1 sequence: -1 headerKeys: []"
    );
    assert_eq!(record("--print-data-log --skip-record-metadata"), "| key: abcd");
    assert!(record("--key-decoder-class kafka.serializer.IntegerDecoder").ends_with(" 1633837924"));
    let unfit = partition.dump(LOG, "--key-decoder-class LongDecoder");
    assert!(unfit.code == 1 && unfit.stderr.contains("offset 0: 4 bytes"), "{}", unfit.stderr);
}

#[test]
fn max_bytes_stops_before_the_batch_that_crosses_it() {
    let partition = Partition::new();
    assert_eq!(partition.lines(LOG, "--max-bytes 1792").len(), 2 + 2);
    assert_eq!(partition.lines(LOG, "--max-bytes 1791").len(), 2 + 1);
}

#[test]
fn aborted_transactions_are_printed() {
    assert_eq!(
        Partition::new().lines("00000000000000000380.txnindex", "")[1..],
        ["version: 0 producerId: 4 firstOffset: 1000 lastOffset: 1001 lastStableOffset: 1002"]
    );
}

#[test]
fn the_padding_of_a_live_segment_is_its_end() {
    for (file, zeros) in [(LOG, 7), (LOG, 100_000), (INDEX, 800), (TIME_INDEX, 1200)] {
        let padded = Partition::new().with(file, |bytes| bytes.resize(bytes.len() + zeros, 0));
        assert_eq!(padded.lines(file, ""), Partition::new().lines(file, ""));
    }
}

#[test]
fn a_torn_tail_or_data_behind_padding_is_reported() {
    let torn = Partition::new().with(LOG, |log| log.truncate(log.len() - 8));
    let holed = Partition::new().with(LOG, |log| log.extend([&[0; 20_000][..], &[1]].concat()));
    for (partition, bytes) in [(torn, 70), (holed, 20_001)] {
        let dump = partition.dump(LOG, "");
        assert!(
            dump.stdout.ends_with(&format!("Found {bytes} invalid bytes at the end of {LOG}\n"))
        );
        assert_eq!(dump.code, 1);
    }
}

#[test]
fn a_corrupt_batch_is_marked_and_the_dump_goes_on() {
    let dump = Partition::new().with(LOG, |log| log[200] ^= 0xff).dump(LOG, "--deep-iteration");
    assert_eq!(dump.stdout.matches("isvalid: false").count(), 1);
    assert!(dump.stdout.contains("| offset: 1003 "));
    assert!(dump.stderr.contains("At position 0, the batch's records are not valid gzip"));
    assert_eq!(dump.code, 1);
}

#[test]
fn a_gap_in_the_offsets_is_mentioned_but_is_no_damage() {
    let partition = Partition::new().with(LOG, |log| drop(log.drain(717..1792)));
    let dump = partition.dump(LOG, "--deep-iteration");
    let file = partition.path(LOG);
    let expected =
        format!("Non-consecutive offsets in {}\n  399 is followed by 420\n", file.display());
    assert_eq!((dump.code, dump.stderr), (0, expected));
}

#[test]
fn sound_indexes_pass_both_checks() {
    let partition = Partition::new();
    for file in [INDEX, TIME_INDEX] {
        assert_eq!(partition.lines(file, "--verify-index-only"), [format!("Dumping {file}")]);
        let passed = format!("{file} passed sanity check.");
        assert_eq!(partition.lines(file, "--index-sanity-check")[1..], [passed]);
    }
}

#[test]
fn an_index_that_disagrees_with_its_log_is_reported() {
    for (file, byte, complaint) in [
        (INDEX, 3, "Mismatches in :"),
        (INDEX, 4, "log offset: -1"),
        (TIME_INDEX, 7, "Found timestamp mismatch in :"),
        (TIME_INDEX, 1, "Found out of order timestamp in :"),
        (TIME_INDEX, 11, "The following indexed offsets are not found in the log."),
    ] {
        let partition = Partition::new().with(file, |index| index[byte] ^= 1);
        let dump = partition.dump(file, "--verify-index-only");
        assert!(dump.code == 1 && dump.stderr.contains(complaint), "{}", dump.stderr);
    }
}

#[test]
fn a_cut_or_unordered_index_fails_the_sanity_check() {
    for file in [INDEX, TIME_INDEX] {
        let cut = Partition::new().with(file, |index| index.truncate(13));
        let unordered = Partition::new().with(file, |index| index.rotate_left(24));
        for partition in [cut, unordered] {
            let dump = partition.dump(file, "--index-sanity-check");
            assert!(dump.code == 1 && dump.stderr.contains("is corrupt"), "{}", dump.stderr);
        }
    }
}

#[test]
fn json_is_one_object_a_line() {
    let lines = Partition::new().lines(&format!("{LOG},{INDEX}"), "--json --print-data-log");
    let objects: Vec<Value> = lines.iter().map(|line| line.parse().unwrap()).collect();
    let count = |kind: &str| objects.iter().filter(|object| object["type"] == kind).count();
    assert_eq!((count("batch"), count("record"), count("offsetEntry")), (35, 624, 6));
    assert_eq!((&objects[0]["crc"], &objects[0]["file"]), (&json!(172950698), &json!(LOG)));
    assert_eq!(
        (&objects[1]["offset"], &objects[1]["headerKeys"]),
        (&json!(380), &json!(["codec"]))
    );
    assert!(objects[1]["payload"].as_str().unwrap().starts_with("order "));
}

#[test]
fn a_file_that_cannot_be_dumped_is_named() {
    let partition = Partition::new();
    fs::rename(partition.path(LOG), partition.path("copy.log")).unwrap();
    for (file, code, complaint) in [
        (LOG, 1, format!("{LOG}: No such file")),
        (INDEX, 1, format!("{INDEX}: cannot check it with {LOG}")),
        ("copy.log", 1, "copy.log: the name must be the segment's base offset".to_owned()),
        ("partition.metadata", 0, "Ignoring unknown file partition.metadata".to_owned()),
    ] {
        let dump = partition.dump(file, "");
        assert!(dump.code == code && dump.stderr.contains(&complaint), "{}", dump.stderr);
    }
}
