//! The lock that keeps a second broker out of a data directory. It is the kind that Kafka takes, on
//! the same file, and the kernel can say who holds it.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::FlockOperation;
use rustix::process::{Flock, FlockType, Pid};

pub const FILE_NAME: &str = ".lock";

/// Holds the lock until the file is closed. Fails with `WouldBlock` if another process has it.
pub fn acquire(directory: &Path) -> io::Result<File> {
    let path = directory.join(FILE_NAME);
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

/// The process that has the directory. The holder itself must not ask: that would release the lock.
pub fn holder(directory: &Path) -> io::Result<Option<Pid>> {
    let file = match File::open(directory.join(FILE_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let conflict = rustix::process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))?;
    Ok(conflict.and_then(|lock| lock.pid))
}
