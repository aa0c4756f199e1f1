//! DeleteGroups.

use indexmap::IndexSet;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};

use super::call::{Call, Hangup, Reply};
use crate::coordinator::code;
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: DeleteGroupsRequest,
) -> Result<Reply, Hangup> {
    let mut answers = Vec::new();
    for id in request.groups_names.into_iter().collect::<IndexSet<_>>() {
        let group = id.0.clone();
        let asked =
            call.ask_group(group.clone(), move |it, context| it.delete_group(&group, context));
        answers.push((id, asked.await));
    }
    let mut response = DeleteGroupsResponse::default();
    for (id, asked) in answers {
        let result = DeletableGroupResult::default().with_group_id(id);
        response.results.push(result.with_error_code(code(&asked.reply().await.flatten())));
    }
    call.reply(&response)
}
