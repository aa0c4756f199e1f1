//! The little that corelog needs of ZooKeeper, so that a simulation can stand in for it.

use std::io;

use futures_util::future::LocalBoxFuture;

/// Every call ends within about two seconds. A read may be stale, but is never older than what an
/// earlier call has seen. Paths are absolute: they include the chroot.
pub trait ZooKeeper {
    /// `host:port,host:port/chroot`.
    fn address(&self) -> &str;

    fn get(&self, path: String) -> LocalBoxFuture<'_, io::Result<Option<Node>>>;

    /// In any order. A node that is missing has none.
    fn children(&self, path: String) -> LocalBoxFuture<'_, io::Result<Vec<String>>>;

    /// Makes all of `writes`, or none. After an error they may have been made, or may yet be.
    fn multi(&self, writes: Vec<Write>) -> LocalBoxFuture<'_, io::Result<Result<(), Rejected>>>;

    /// Later reads see all that was written before this call.
    fn sync(&self) -> LocalBoxFuture<'_, io::Result<()>>;
}

#[derive(Clone, Debug)]
pub struct Node {
    pub data: Vec<u8>,
    /// Counts the times that it has been set.
    pub version: i32,
    /// Whether it is an ephemeral node of the caller's present session.
    pub is_ours: bool,
}

#[derive(Clone, Debug)]
pub enum Write {
    Check { path: String, version: i32 },
    Create { path: String, data: Vec<u8>, is_ephemeral: bool },
    Set { path: String, data: Vec<u8>, version: Option<i32> },
    Delete { path: String },
}

/// The index of a write whose node was missing, was there already or had another version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejected(pub usize);

/// Whether ZooKeeper was out of reach, so that another try may succeed.
pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotConnected | io::ErrorKind::TimedOut)
}

/// The servers, and the chroot, which may be empty.
pub(super) fn split_address(address: &str) -> (&str, &str) {
    address.split_at(address.find('/').unwrap_or(address.len()))
}
