//! Why a request, or a part of one, was not carried out.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

/// One of Kafka's error codes, and a sentence for the person who meets it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(i16, String)", into = "(i16, String)")]
pub struct Refusal {
    pub error: ResponseError,
    pub message: String,
}

impl Refusal {
    pub fn new(error: ResponseError, message: impl Into<String>) -> Self {
        Self { error, message: message.into() }
    }

    pub fn unknown_topic() -> Self {
        Self::new(ResponseError::UnknownTopicOrPartition, "There is no such topic or partition.")
    }

    pub fn unknown_topic_id() -> Self {
        Self::new(ResponseError::UnknownTopicId, "There is no topic with this id.")
    }
}

impl From<(i16, String)> for Refusal {
    fn from((code, message): (i16, String)) -> Self {
        let error = ResponseError::try_from_code(code);
        Self { error: error.unwrap_or(ResponseError::UnknownServerError), message }
    }
}

impl From<Refusal> for (i16, String) {
    fn from(refusal: Refusal) -> Self {
        (refusal.error.code(), refusal.message)
    }
}
