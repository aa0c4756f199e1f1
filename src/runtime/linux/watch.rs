//! Has the calling core's executor report a descriptor's readiness.

use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdRegisterError};

#[allow(unsafe_code)]
pub fn watch<T: AsRawFd + Into<OwnedFd>>(
    owner: T,
    interest: Interest,
) -> Result<AsyncFd<T>, AsyncFdRegisterError<T>> {
    // SAFETY: it owns its descriptor, and the callers never replace it through `get_mut`.
    unsafe { AsyncFd::register_with_interest(owner, interest) }
}
