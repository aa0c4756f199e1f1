//! ListGroups.

use kafka_protocol::ResponseError::CoordinatorLoadInProgress;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: ListGroupsRequest,
) -> Result<Reply, Hangup> {
    let _turn = call.survey().await;
    let lists = call
        .shard()
        .call_all(async |shard| shard.ask_coordinators_here(|it, _| it.list_groups()).await);
    let mut response = ListGroupsResponse::default();
    for list in lists.await.into_iter().flatten() {
        match list {
            Ok(groups) => response.groups.extend(groups.into_iter().filter(|group| {
                passes(&request.states_filter, &group.group_state)
                    && passes(&request.types_filter, &group.group_type)
            })),
            Err(error @ CoordinatorLoadInProgress) => response.error_code = error.code(),
            // This broker does not coordinate the groups of a partition that is offline.
            Err(_) => {}
        }
    }
    call.reply(&response)
}

fn passes(filter: &[StrBytes], value: &str) -> bool {
    filter.is_empty() || filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(value))
}
