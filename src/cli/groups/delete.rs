//! `corelog groups --delete` and `--delete-offsets`.

use std::io::{self, Write};

use anyhow::{Result, bail};
use kafka_protocol::ResponseError;

use super::{Args, table};
use crate::client::{Cluster, Error};

/// Returns whether every group was deleted.
pub async fn groups(cluster: &Cluster, args: &Args) -> Result<bool> {
    let (mut deleted, mut failures) = (Vec::new(), Vec::new());
    for group in args.groups(cluster).await? {
        let name = group.as_str();
        match cluster.ask_coordinator(&group, async |it| it.delete().await).await {
            Ok(()) => deleted.push(format!("'{name}'")),
            Err(error) => failures
                .push(format!("* Group '{name}' could not be deleted due to: {}", reason(&error))),
        }
    }
    let (mut out, deleted) = (io::stdout(), deleted.join(", "));
    if failures.is_empty() {
        writeln!(out, "Deletion of requested consumer groups ({deleted}) was successful.")?;
        return Ok(true);
    }
    args.complain(&format!("Deletion of some consumer groups failed:\n{}", failures.join("\n")));
    if !deleted.is_empty() {
        writeln!(out, "\nThese consumer groups were deleted successfully: {deleted}")?;
    }
    Ok(false)
}

/// Returns whether every offset was deleted.
pub async fn offsets(cluster: &Cluster, args: &Args) -> Result<bool> {
    let [group] = args.group.as_slice() else { bail!("--delete-offsets takes one --group") };
    let (name, partitions) = (group.as_str(), args.partitions(cluster).await?);
    let answers = cluster.ask_coordinator(group, async |it| it.delete_offsets(&partitions).await);
    let answers = match answers.await {
        Ok(answers) => answers,
        Err(error) => {
            args.complain(&format!("Deleting offsets of '{name}' failed: {}", reason(&error)));
            return Ok(false);
        }
    };
    let (mut out, succeeded) = (io::stdout(), answers.values().all(Result::is_ok));
    if succeeded {
        let topics: Vec<_> = args.topic.iter().map(|scope| scope.topic.as_str()).collect();
        let topics = topics.join(", ");
        writeln!(out, "Request succeed for deleting offsets with topic {topics} group {name}")?;
    } else {
        args.complain("Encounter some partition level error, see the follow-up details:");
    }
    let rows = answers.iter().map(|((topic, index), answer)| {
        let status = answer.as_ref().err().map(|error| format!("Error: {}", reason(error)));
        vec![topic.to_string(), index.to_string(), status.unwrap_or("Successful".into())]
    });
    writeln!(out)?;
    table::write(&mut out, &[("TOPIC", 30), ("PARTITION", 15), ("STATUS", 0)], rows)?;
    Ok(succeeded)
}

/// These replies have a code and no message.
fn reason(error: &Error) -> String {
    match error.code() {
        Some(ResponseError::NonEmptyGroup) => "The group is not empty.".into(),
        Some(ResponseError::GroupIdNotFound) => "The group id does not exist.".into(),
        Some(ResponseError::GroupSubscribedToTopic) => "The group still reads the topic.".into(),
        Some(ResponseError::UnknownTopicOrPartition) => "The partition does not exist.".into(),
        _ => error.to_string(),
    }
}
