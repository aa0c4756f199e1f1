//! Works on many logs at once, within a bound.

use std::cell::RefCell;
use std::io;

use futures_util::{StreamExt, TryStreamExt, stream};

pub const CONCURRENT_LOGS: usize = 64;

/// Runs `action` on several items at a time, until the first error.
pub async fn for_each<T>(
    items: impl IntoIterator<Item = T>,
    concurrency: usize,
    action: impl AsyncFn(T) -> io::Result<()>,
) -> io::Result<()> {
    // After an error the actions in flight still finish, since a write cannot be called off.
    let failure = RefCell::new(None);
    let items = items.into_iter().take_while(|_| failure.borrow().is_none());
    let outcomes = stream::iter(items).map(|item| action(item)).buffer_unordered(concurrency);
    let remember = |error| _ = failure.borrow_mut().get_or_insert(error);
    outcomes.map_err(remember).count().await;
    failure.into_inner().map_or(Ok(()), Err)
}
