//! Kafka's protocol: connections, and one file for each API.
//!
//! A connection calls its requests' handlers one after another. A handler does what must happen in
//! request order, and returns; what waits for a disk or another shard goes into a `Reply::Later`,
//! so that the next request can start meanwhile.

mod affinity;
mod alter_configs;
mod api_versions;
mod applicant;
mod availability;
mod call;
mod connection;
mod create_partitions;
mod create_topics;
mod decisions;
mod decode;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_topic_partitions;
mod elect_leaders;
mod fetch;
mod find_coordinator;
mod groups;
mod heartbeat;
mod incremental_alter_configs;
mod inflation;
mod init_producer_id;
mod join_group;
mod leave_group;
mod legacy;
mod list_groups;
mod list_offsets;
mod list_offsets_v0;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod outgoing;
mod produce;
mod resource;
mod sync_group;
mod topic_ref;

use std::ops::RangeInclusive;
use std::rc::Rc;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader};

pub use applicant::accept_if_broker;
pub use connection::accept;

use crate::runtime::{Charge, Runtime};
use call::{Call, Client, Hangup, Reply, text};
use decode::{DECODED_FIELD_BYTES, Decoder};

/// One row an API: its versions, its handler, and how many fields a request may have in all.
macro_rules! apis {
    ($($key:ident $versions:expr, $handler:ident, $max_fields:expr;)*) => {
        const APIS: &[(ApiKey, RangeInclusive<i16>)] = &[$((ApiKey::$key, $versions)),*];

        #[cfg(test)]
        const MAX_FIELDS: &[usize] = &[$($max_fields),*];

        async fn handle<R: Runtime>(
            key: ApiKey,
            call: Call<R>,
            mut body: Decoder,
            charge: &mut Charge,
        ) -> Result<Reply, Hangup> {
            match key {
                ApiKey::ListOffsets if call.version == 0 => list_offsets_v0::handle(call, body, charge),
                $(ApiKey::$key if $versions.contains(&call.version) => {
                    body.allow(field_limit(&call, $max_fields));
                    let request = body.read(call.version)?;
                    if body.finish(charge) > MODEST_FIELDS {
                        call.client.room_for_reply().await;
                    }
                    // Unboxed, the largest handler's state would be a part of every idle connection.
                    Box::pin($handler::handle(call, request)).await
                })*
                ApiKey::ApiVersions => api_versions::refuse_version(call),
                ApiKey::Produce if produce::LEGACY_VERSIONS.contains(&call.version) => {
                    produce::refuse_legacy(&call, &body.into_rest())
                }
                _ => Err(Hangup(format!("{key:?} version {} is not supported", call.version))),
            }
        }
    };
}

apis! {
    Produce 3..=13, produce, 1_000_000;
    Fetch 4..=18, fetch, 2_000_000;
    ListOffsets 0..=10, list_offsets, 1_000_000;
    Metadata 0..=13, metadata, 500_000;
    OffsetCommit 2..=10, offset_commit, 1_000_000;
    OffsetFetch 1..=10, offset_fetch, 500_000;
    FindCoordinator 0..=6, find_coordinator, 100_000;
    JoinGroup 0..=9, join_group, 500;
    Heartbeat 0..=4, heartbeat, 100;
    LeaveGroup 0..=5, leave_group, 100_000;
    SyncGroup 0..=5, sync_group, 500_000;
    DescribeGroups 0..=6, describe_groups, 100_000;
    ListGroups 0..=5, list_groups, 100;
    DeleteGroups 0..=3, delete_groups, 100_000;
    OffsetDelete 0..=0, offset_delete, 500_000;
    ApiVersions 0..=4, api_versions, 100;
    CreateTopics 2..=7, create_topics, 200_000;
    DeleteTopics 1..=6, delete_topics, 200_000;
    DeleteRecords 0..=2, delete_records, 500_000;
    InitProducerId 0..=5, init_producer_id, 100;
    OffsetForLeaderEpoch 2..=4, offset_for_leader_epoch, 1_000_000;
    DescribeConfigs 1..=4, describe_configs, 50_000;
    AlterConfigs 0..=2, alter_configs, 200_000;
    DescribeLogDirs 1..=5, describe_log_dirs, 1_000_000;
    CreatePartitions 0..=3, create_partitions, 500_000;
    ElectLeaders 0..=2, elect_leaders, 500_000;
    IncrementalAlterConfigs 0..=1, incremental_alter_configs, 200_000;
    DescribeCluster 0..=2, describe_cluster, 100;
    DescribeTopicPartitions 0..=0, describe_topic_partitions, 500_000;
}

const MAX_HEADER_FIELDS: usize = 100;

/// Their replies are no larger than in proportion to the request, or wait for room by themselves.
const MODEST_APIS: &[ApiKey] = {
    use ApiKey::*;
    &[
        Produce,
        Fetch,
        ListOffsets,
        Metadata,
        OffsetCommit,
        OffsetFetch,
        FindCoordinator,
        JoinGroup,
        Heartbeat,
        LeaveGroup,
        SyncGroup,
        ApiVersions,
        InitProducerId,
    ]
};

/// With more, they too wait until there is room for replies.
const MODEST_FIELDS: usize = 1000;

/// A broker with little memory allows fewer fields than an API's `most`.
fn field_limit<R: Runtime>(call: &Call<R>, most: usize) -> usize {
    most.min(call.shard().limits.largest_bytes / DECODED_FIELD_BYTES)
}

/// Adds to `charge` what the request takes once it is decoded.
async fn dispatch<R: Runtime>(
    client: &Rc<Client<R>>,
    frame: Bytes,
    charge: &mut Charge,
) -> Result<Reply, Hangup> {
    let mut start = &frame[..];
    let (Ok(number), Ok(version)) = (start.try_get_i16(), start.try_get_i16()) else {
        return Err(Hangup("the request is too short for a header".into()));
    };
    let key = ApiKey::try_from(number).map_err(|()| Hangup(format!("there is no API {number}")))?;
    if !MODEST_APIS.contains(&key) {
        client.room_for_reply().await;
    }
    let frame_bytes = frame.len();
    let mut decoder = Decoder::new(frame, MAX_HEADER_FIELDS);
    let header: RequestHeader = decoder.read(key.request_header_version(version))?;
    let correlation_id = header.correlation_id;
    // The header shares the frame's memory, which the log can keep only if nothing else does.
    let client_id = header.client_id.as_deref().filter(|_| key == ApiKey::JoinGroup).map(text);
    drop(header);
    let call = Call { client: client.clone(), version, correlation_id, client_id, frame_bytes };
    handle(key, call, decoder, charge).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_api_with_its_versions_and_its_limit() {
        let manual = include_str!("../../docs/limits.md").replace(',', "");
        let table = manual.lines().skip_while(|line| !line.starts_with("| API |")).skip(2);
        let stated: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
        let rows = APIS.iter().zip(MAX_FIELDS).map(|((key, versions), fields)| {
            format!("| {key:?} | {} to {} | {fields} |", versions.start(), versions.end())
        });
        assert_eq!(stated, rows.collect::<Vec<_>>());
    }
}
