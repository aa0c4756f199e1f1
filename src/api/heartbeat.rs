//! Heartbeat.

use kafka_protocol::ResponseError::CoordinatorLoadInProgress;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::call::{Call, Hangup, Reply};
use crate::coordinator::code;
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(call: Call<R>, request: HeartbeatRequest) -> Result<Reply, Hangup> {
    let group = request.group_id.0.clone();
    let asked = call.ask_group(group, move |it, context| it.heartbeat(&request, context)).await;
    Ok(Reply::later(async move {
        let error_code = match asked.reply().await {
            // Clients take this error for a fatal one here, and no session runs during a load.
            Err(CoordinatorLoadInProgress) => 0,
            outcome => code(&outcome.flatten()),
        };
        call.frame(&HeartbeatResponse::default().with_error_code(error_code))
    }))
}
