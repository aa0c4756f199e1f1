//! Why a request, or a part of one, was not carried out.

use kafka_protocol::ResponseError;

/// One of Kafka's error codes, and a sentence for the person who meets it.
#[derive(Clone, Debug, PartialEq, Eq)]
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
