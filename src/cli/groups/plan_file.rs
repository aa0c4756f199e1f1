//! The CSV that `--export` writes and `--from-file` reads. A line is `topic,partition,offset` for
//! a lone `--group`, and otherwise has the group in front.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use kafka_protocol::messages::GroupId;

use crate::cli::flags::{group_id, topic_name};
use crate::client::group::Offsets;
use crate::ids::Offset;

/// Where each group is to go on reading.
pub type Plan = BTreeMap<GroupId, Offsets>;

pub fn read(path: &Path, lone_group: Option<&GroupId>) -> Result<Plan> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_path(path)?;
    let mut plan = Plan::new();
    for record in reader.records() {
        let record = record?;
        let fields: Vec<&str> = record.iter().collect();
        let parse = || {
            let (group, topic, index, offset) = match (fields.as_slice(), lone_group) {
                (&[group, topic, index, offset], _) => (group_id(group)?, topic, index, offset),
                (&[topic, index, offset], Some(group)) => (group.clone(), topic, index, offset),
                _ => bail!("expected group,topic,partition,offset; a lone --group may be left out"),
            };
            let index = index.trim().parse().context("the partition is not a number")?;
            let offset = offset.trim().parse().context("the offset is not a number")?;
            Ok((group, (topic_name(topic.trim())?, index), Offset(offset)))
        };
        let line = record.position().map_or(0, csv::Position::line);
        let (group, partition, offset) = parse().with_context(|| format!("line {line}"))?;
        plan.entry(group).or_default().insert(partition, offset);
    }
    Ok(plan)
}

pub fn write(plan: &Plan, with_groups: bool) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (group, offsets) in plan {
        for ((topic, index), offset) in offsets {
            let fields = [group.as_str(), topic, &index.to_string(), &offset.to_string()];
            writer.write_record(&fields[usize::from(!with_groups)..])?;
        }
    }
    Ok(io::stdout().write_all(&writer.into_inner()?)?)
}
