//! DescribeGroups.

use indexmap::IndexSet;
use kafka_protocol::ResponseError::GroupIdNotFound;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

/// A bit for each ACL operation that applies to a group: read, delete and describe.
const GROUP_OPERATIONS: i32 = 0b1_0100_1000;
const FIRST_VERSION_WITH_NOT_FOUND: i16 = 6;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DescribeGroupsRequest,
) -> Result<Reply, Hangup> {
    let _turn = call.survey().await;
    let mut answers = Vec::new();
    for id in request.groups.into_iter().collect::<IndexSet<_>>() {
        let group = id.0.clone();
        let asked = call.ask_group(group.clone(), move |it, _| it.describe_group(&group)).await;
        answers.push((id, asked));
    }
    let mut response = DescribeGroupsResponse::default();
    for (id, asked) in answers {
        let dead = DescribedGroup::default().with_group_state("Dead".into());
        let mut group = match asked.reply().await.flatten() {
            Ok(group) => group,
            Err(GroupIdNotFound) if call.version < FIRST_VERSION_WITH_NOT_FOUND => dead,
            Err(error @ GroupIdNotFound) => dead
                .with_error_code(error.code())
                .with_error_message(Some("There is no such group.".into())),
            Err(error) => DescribedGroup::default().with_error_code(error.code()),
        };
        if request.include_authorized_operations && group.error_code == 0 {
            group.authorized_operations = GROUP_OPERATIONS;
        }
        response.groups.push(group.with_group_id(id));
    }
    call.reply(&response)
}
