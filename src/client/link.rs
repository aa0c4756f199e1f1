//! A socket to one broker, and the versions agreed on it.
//!
//! The parts of a [`Link`] work apart, so that a load generator can encode its frames ahead of
//! time, write them from one future and read the replies from another.

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, Message, Request, StrBytes, VersionRange,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;

use super::error::describe;
use super::{Address, Error, Options, Result, check};

const LENGTH_BYTES: usize = size_of::<u32>();
const MIN_READ_BYTES: usize = 16 << 10;
/// Read as a length, the first bytes of an HTTP, TLS or SSH server are all far above this.
const MAX_FIRST_FRAME_BYTES: usize = 1 << 20;

pub struct Link {
    pub dialect: Dialect,
    pub writer: FrameWriter,
    pub reader: FrameReader,
}

impl Link {
    /// Connects, and asks which versions the broker speaks.
    pub async fn open(address: &Address, options: &Options) -> Result<Link> {
        let unreachable = |reason| Error::Unreachable { address: address.clone(), reason };
        let open = async {
            let socket = TcpStream::connect((address.host.as_str(), address.port)).await;
            let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
            let socket = socket.map_err(|error| unreachable(describe(&error)))?;
            let mut link = Link::new(socket, address, options);
            link.negotiate().await?;
            Ok(link)
        };
        let late = |_| unreachable(format!("no answer within {:?}", options.connect_timeout));
        timeout(options.connect_timeout, open).await.map_err(late)?
    }

    /// Sends a request and waits for its reply, for as long as that takes.
    pub async fn exchange<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        self.writer.write(&self.dialect.encode(request, version, 0)?).await?;
        self.dialect.decode::<R>(self.reader.read().await?, version, 0)
    }

    fn new(socket: TcpStream, address: &Address, options: &Options) -> Link {
        let (read_half, write_half) = socket.into_split();
        Link {
            dialect: Dialect {
                address: address.clone(),
                client_id: options.client_id.clone().into(),
                versions: HashMap::new(),
            },
            writer: FrameWriter { address: address.clone(), socket: write_half },
            reader: FrameReader {
                address: address.clone(),
                socket: read_half,
                buffer: BytesMut::new(),
                max_frame_bytes: MAX_FIRST_FRAME_BYTES,
            },
        }
    }

    async fn negotiate(&mut self) -> Result<()> {
        let mut reply = self.api_versions(ApiVersionsRequest::VERSIONS.max).await?;
        if reply.error_code == ResponseError::UnsupportedVersion.code() {
            // Before Kafka 2.4 the refusal does not say which versions would do.
            let offer = reply.api_keys.iter().find(|api| api.api_key == ApiVersionsRequest::KEY);
            reply = self.api_versions(offer.map_or(0, |api| api.max_version)).await?;
        }
        check(reply.error_code, None)?;
        for api in reply.api_keys {
            let range = VersionRange { min: api.min_version, max: api.max_version };
            self.dialect.versions.insert(api.api_key, range);
        }
        self.reader.max_frame_bytes = i32::MAX as usize;
        Ok(())
    }

    async fn api_versions(&mut self, version: i16) -> Result<ApiVersionsResponse> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(env!("CARGO_PKG_NAME").into())
            .with_client_software_version(env!("CARGO_PKG_VERSION").into());
        self.writer.write(&self.dialect.encode(&request, version, 0)?).await?;
        let frame = self.reader.read().await?;
        // The error code follows the correlation id, and a refusal is laid out as version 0.
        let refusal = ResponseError::UnsupportedVersion.code().to_be_bytes();
        let version = if frame.get(4..6) == Some(&refusal) { 0 } else { version };
        self.dialect.decode::<ApiVersionsRequest>(frame, version, 0)
    }
}

/// Puts requests into frames that one broker understands, and reads its replies.
#[derive(Clone)]
pub struct Dialect {
    address: Address,
    client_id: StrBytes,
    versions: HashMap<i16, VersionRange>,
}

impl Dialect {
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The newest version of `R` that both sides know.
    pub fn version<R: Request>(&self) -> Result<i16> {
        let theirs = self.versions.get(&R::KEY);
        let theirs = theirs.ok_or_else(|| self.unsupported::<R>("the broker does not offer it"))?;
        let common = theirs.intersect(&R::VERSIONS);
        if common.is_empty() {
            let reason = format!("it has versions {theirs}, and corelog has {}", R::VERSIONS);
            return Err(self.unsupported::<R>(reason));
        }
        Ok(common.max)
    }

    /// A whole frame, with its length. Replies come in order, so frames may share a correlation id.
    pub fn encode<R: Request>(
        &self,
        request: &R,
        version: i16,
        correlation_id: i32,
    ) -> Result<BytesMut> {
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let header_version = R::header_version(version);
        let encode = || -> anyhow::Result<BytesMut> {
            let length = header.compute_size(header_version)? + request.compute_size(version)?;
            let mut frame = BytesMut::with_capacity(LENGTH_BYTES + length);
            frame.put_i32(length.try_into()?);
            header.encode(&mut frame, header_version)?;
            request.encode(&mut frame, version)?;
            Ok(frame)
        };
        encode().map_err(|error| self.unsupported::<R>(format!("in version {version}: {error:#}")))
    }

    /// The reply to an `R`, from what [`FrameReader::read`] returned. Records are not copied.
    pub fn decode<R: Request>(
        &self,
        mut frame: Bytes,
        version: i16,
        correlation_id: i32,
    ) -> Result<R::Response> {
        let mut decode = || {
            let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version))?;
            anyhow::ensure!(header.correlation_id == correlation_id, "a reply came out of turn");
            R::Response::decode(&mut frame, version)
        };
        decode().map_err(|error| Error::Malformed {
            address: self.address.clone(),
            reason: format!("{} version {version}: {error:#}", api_name::<R>()),
        })
    }

    pub(super) fn unsupported<R: Request>(&self, reason: impl Into<String>) -> Error {
        let address = self.address.clone();
        Error::Unsupported { address, api: api_name::<R>(), reason: reason.into() }
    }
}

fn api_name<R: Request>() -> String {
    ApiKey::try_from(R::KEY).map_or_else(|_| format!("API {}", R::KEY), |key| format!("{key:?}"))
}

pub struct FrameWriter {
    address: Address,
    socket: OwnedWriteHalf,
}

impl FrameWriter {
    /// Writes one or more whole frames. Dropping the future midway spoils the link.
    pub async fn write(&mut self, frames: &[u8]) -> Result<()> {
        self.socket.write_all(frames).await.map_err(|error| Error::Disconnected {
            address: self.address.clone(),
            reason: describe(&error),
        })
    }
}

pub struct FrameReader {
    address: Address,
    socket: OwnedReadHalf,
    buffer: BytesMut,
    max_frame_bytes: usize,
}

impl FrameReader {
    /// The next frame, without its length. Dropping the future loses nothing. The frame shares the
    /// read buffer, which is reused if the frame is dropped before the next call.
    pub async fn read(&mut self) -> Result<Bytes> {
        loop {
            let wanted = LENGTH_BYTES + self.next_length()?;
            if self.buffer.len() >= wanted {
                self.buffer.advance(LENGTH_BYTES);
                return Ok(self.buffer.split_to(wanted - LENGTH_BYTES).freeze());
            }
            // Room for more than a long frame's rest would cost a copy of what has been read.
            let missing = wanted - self.buffer.len();
            let is_long = wanted > MIN_READ_BYTES;
            self.buffer.reserve(if is_long { missing } else { MIN_READ_BYTES });
            let reason = match self.socket.read_buf(&mut self.buffer).await {
                Ok(0) => "the broker closed it".to_owned(),
                Ok(_) => continue,
                Err(error) => describe(&error),
            };
            return Err(Error::Disconnected { address: self.address.clone(), reason });
        }
    }

    /// The length of the frame at the front of the buffer, or 0 until that has arrived.
    fn next_length(&self) -> Result<usize> {
        let length = self.buffer.first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
        if length as usize > self.max_frame_bytes {
            let start = self.buffer[..LENGTH_BYTES].escape_ascii();
            let reason = format!("its reply begins with \"{start}\"; is it a plaintext listener?");
            return Err(Error::Malformed { address: self.address.clone(), reason });
        }
        Ok(length as usize)
    }
}
