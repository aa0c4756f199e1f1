//! Carries records from a consumer to the printer, until the limit, a signal or a long silence.
//! Printing has its own thread, so that fetches, heartbeats and signals get through while it waits
//! for a slow reader.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use super::printer::Printer;
use crate::cli::signals::Signals;
use crate::cli::warn;
use crate::client::Error;
use crate::client::consumer::{Consumer, Subscriber};
use crate::client::group::Tenure;

/// How long an interrupted consumer waits for a reader to take the lines under way.
const STOP_GRACE: Duration = Duration::from_secs(1);

pub struct Relay {
    signals: Signals,
    /// How long to wait for a record.
    patience: Option<Duration>,
    last_record_at: Instant,
}

impl Relay {
    pub fn new(patience: Option<Duration>) -> Result<Relay> {
        Ok(Relay { signals: Signals::catch()?, patience, last_record_at: Instant::now() })
    }

    pub async fn alone(mut self, consumer: Consumer, printer: Printer) -> Result<()> {
        self.pump(consumer, printer, None).await.map(drop)
    }

    /// However it ends, it commits what has been printed and leaves the group.
    pub async fn in_group(mut self, mut subscriber: Subscriber, printer: Printer) -> Result<()> {
        let relayed = self.follow_group(&mut subscriber, printer).await;
        let left = self.signals.guard(async { Ok(subscriber.leave().await?) }).await;
        let left = left.context("some records will be read again: cannot commit");
        if let (Err(_), Err(error)) = (&relayed, &left) {
            warn(&format!("{error:#}"));
        }
        relayed.and(left)
    }

    async fn follow_group(&mut self, group: &mut Subscriber, mut printer: Printer) -> Result<()> {
        while !printer.is_done() {
            let silence = self.silence();
            let (tenure, consumer) = tokio::select! {
                biased;
                _ = self.signals.next() => break,
                joined = group.join() => joined?,
                () = silence => return timed_out(group.problem()),
            };
            let pumped = tokio::select! {
                pumped = self.pump(consumer, printer, Some(&tenure)) => pumped?,
                Err(error) = group.keep(&tenure) => {
                    tenure.end();
                    return Err(error).context("cannot stay in the group");
                }
            };
            let Some(returned) = pumped else { break };
            printer = returned;
        }
        Ok(())
    }

    /// Hands the printer back if it stops only because `tenure` has ended.
    async fn pump(
        &mut self,
        mut consumer: Consumer,
        mut printer: Printer,
        tenure: Option<&Arc<Tenure>>,
    ) -> Result<Option<Printer>> {
        while !printer.is_done() {
            let silence = self.silence();
            let fetched = tokio::select! {
                biased;
                _ = self.signals.next() => break,
                Some(()) = OptionFuture::from(tenure.map(|it| it.ended())) => return Ok(Some(printer)),
                fetched = consumer.poll() => fetched?,
                () = silence => return timed_out(consumer.problem()).map(|()| None),
            };
            let (count, held) = (printer.count(), tenure.cloned());
            let mut printing =
                spawn_blocking(move || printer.print(&fetched, held.as_deref()).map(|()| printer));
            printer = tokio::select! {
                printed = &mut printing => printed??,
                _ = self.signals.next() => {
                    tenure.inspect(|tenure| tenure.end());
                    let _ = timeout(STOP_GRACE, printing).await;
                    break;
                }
            };
            if printer.count() > count {
                self.last_record_at = Instant::now();
            }
        }
        Ok(None)
    }

    /// Ends when the patience has run out.
    fn silence(&self) -> impl Future<Output = ()> + use<> {
        let deadline = self.patience.map(|patience| self.last_record_at + patience);
        async move {
            match deadline {
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        }
    }
}

/// Silence is a failure only if there was a `problem` in the way.
fn timed_out(problem: Option<&Error>) -> Result<()> {
    problem.map_or(Ok(()), |problem| Err(problem.clone()).context("--timeout-ms has passed"))
}
