//! Time slices for long-running tasks. A background task's are shorter, which is what gives it the
//! smaller share of a busy core.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// A busy core notices I/O about this often.
const FOREGROUND_TURN: Duration = Duration::from_micros(500);
const BACKGROUND_TURN: Duration = Duration::from_micros(100);

thread_local! {
    static FOREGROUND_BEGAN: Cell<Instant> = Cell::new(Instant::now());
    static BACKGROUND_BEGAN: Cell<Instant> = Cell::new(Instant::now());
    static IS_IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// For a core that has just looked at its I/O.
pub fn begin() {
    let now = Instant::now();
    FOREGROUND_BEGAN.set(now);
    BACKGROUND_BEGAN.set(now);
}

pub async fn in_background(task: impl Future<Output = ()>) {
    let mut task = pin!(task);
    poll_fn(|cx| {
        IS_IN_BACKGROUND.set(true);
        let outcome = task.as_mut().poll(cx);
        IS_IN_BACKGROUND.set(false);
        outcome
    })
    .await;
}

pub async fn yield_if_due() {
    let has_yielded = Cell::new(false);
    poll_fn(|cx| poll_turn(cx, &has_yielded)).await;
}

/// Pending once if the turn is over, until the executor has looked at its I/O.
pub fn poll_turn(cx: &mut Context<'_>, has_yielded: &Cell<bool>) -> Poll<()> {
    let (began, turn) = match IS_IN_BACKGROUND.get() {
        true => (&BACKGROUND_BEGAN, BACKGROUND_TURN),
        false => (&FOREGROUND_BEGAN, FOREGROUND_TURN),
    };
    if has_yielded.take() {
        began.set(Instant::now());
    } else if began.get().elapsed() > turn {
        has_yielded.set(true);
        return pin!(tokio::task::yield_now()).poll(cx);
    }
    Poll::Ready(())
}
