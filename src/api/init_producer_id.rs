//! InitProducerId, for idempotent producers. Each call gets a new id, at epoch 0.

use kafka_protocol::ResponseError::{CoordinatorLoadInProgress, InvalidRequest};
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::call::{Call, Hangup, Reply};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: InitProducerIdRequest,
) -> Result<Reply, Hangup> {
    let outcome = match request.transactional_id {
        Some(_) => Err(InvalidRequest),
        // Producers give up on most other errors.
        None => call.shard().new_producer_id().await.or(Err(CoordinatorLoadInProgress)),
    };
    let response = InitProducerIdResponse::default();
    call.reply(&match outcome {
        Ok(id) => response.with_producer_id(id.0.into()).with_producer_epoch(0),
        Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
    })
}
