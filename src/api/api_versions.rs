//! ApiVersions.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use super::call::{Call, Hangup, Reply};
use super::{APIS, produce};
use crate::runtime::Runtime;

pub async fn handle<R: Runtime>(call: Call<R>, _: ApiVersionsRequest) -> Result<Reply, Hangup> {
    call.reply(&supported())
}

/// Answers in version 0, which every client can read, so that it can ask again.
pub fn refuse_version<R: Runtime>(call: Call<R>) -> Result<Reply, Hangup> {
    let response = supported().with_error_code(ResponseError::UnsupportedVersion.code());
    Call { version: 0, ..call }.reply(&response)
}

fn supported() -> ApiVersionsResponse {
    let apis = APIS.iter().map(|(key, versions)| {
        let oldest = if *key == ApiKey::Produce { &produce::LEGACY_VERSIONS } else { versions };
        ApiVersion::default()
            .with_api_key(*key as i16)
            .with_min_version(*oldest.start())
            .with_max_version(*versions.end())
    });
    ApiVersionsResponse::default().with_api_keys(apis.collect())
}
