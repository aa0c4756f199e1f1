//! `corelog delete-records`: moves the start of partitions forward, as kafka-delete-records.sh does.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kafka_protocol::ResponseError;
use serde::Deserialize;

use super::exit_code;
use super::flags::{ClientFlags, topic_name};
use crate::client::{self, Cluster, TopicPartition};
use crate::ids::Offset;

#[derive(clap::Args)]
pub struct Args {
    /// The first offset to keep of each partition, or -1 to keep nothing, as in
    /// {"partitions": [{"topic": "orders", "partition": 0, "offset": 42}], "version": 1}
    #[arg(long, value_name = "FILE")]
    offset_json_file: PathBuf,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Deserialize)]
struct Plan {
    version: Option<i64>,
    partitions: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    topic: String,
    partition: i32,
    offset: Offset,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let path = &args.offset_json_file;
    let before = read(path).with_context(|| format!("cannot use {path:?}"))?;
    let mut out = io::stdout();
    let starts = client::block_on(async {
        let cluster = Cluster::connect(args.client.options()?).await?;
        // Passing a closed pipe up from here would report success with nothing deleted.
        let _ = writeln!(out, "Executing records delete operation");
        Ok(cluster.delete_records(&before).await?)
    })?;
    writeln!(out, "Records delete operation completed:")?;
    for (partition @ (topic, index), start) in &starts {
        write!(out, "partition: {}-{index}\t", topic.as_str())?;
        match start {
            Ok(start) => writeln!(out, "low_watermark: {start}")?,
            Err(error) if error.code() == Some(ResponseError::OffsetOutOfRange) => {
                writeln!(out, "error: offset {} is out of range", before[partition])?;
            }
            Err(error) => writeln!(out, "error: {error}")?,
        }
    }
    Ok(exit_code(starts.values().all(Result::is_ok)))
}

fn read(path: &Path) -> Result<BTreeMap<TopicPartition, Offset>> {
    let plan: Plan = serde_json::from_slice(&fs::read(path)?)?;
    ensure!(plan.version.is_none_or(|version| version == 1), "the only known version is 1");
    let mut before = BTreeMap::new();
    for Entry { topic, partition, offset } in plan.partitions {
        let earlier = before.insert((topic_name(&topic)?, partition), offset);
        ensure!(earlier.is_none(), "it lists partition {partition} of topic {topic:?} twice");
    }
    Ok(before)
}
