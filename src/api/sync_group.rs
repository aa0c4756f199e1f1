//! SyncGroup.

use kafka_protocol::ResponseError::{CoordinatorLoadInProgress, RebalanceInProgress};
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(call: Call<R>, request: SyncGroupRequest) -> Result<Reply, Hangup> {
    let group = request.group_id.0.clone();
    let asked = call.ask_group(group, move |it, context| it.sync(&request, context)).await;
    Ok(Reply::later(async move {
        call.frame(&call.fulfilled(asked).await.unwrap_or_else(|error| {
            // Clients do not expect a load here, and the join that came before is lost in any case.
            let error =
                if error == CoordinatorLoadInProgress { RebalanceInProgress } else { error };
            SyncGroupResponse::default().with_error_code(error.code())
        }))
    }))
}
