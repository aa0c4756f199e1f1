//! The verdict, as a table or as JSON.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::ledger::{Findings, Ledger, Sighting};

/// How many of the partitions with a violation the table names.
const NAMED_PARTITIONS: usize = 20;

#[derive(Serialize)]
pub struct Report {
    topic: String,
    partitions: usize,
    seconds: f64,
    pub acknowledged: u64,
    failed: u64,
    /// While the writing went on.
    read_along: usize,
    #[serde(flatten)]
    pub findings: Findings,
    violated_partitions: Vec<usize>,
    longest_silence_ms: f64,
    longest_partition_silence_ms: f64,
}

impl Report {
    pub fn new(topic: String, seconds: f64, ledger: &Ledger, logs: &[Vec<Sighting>]) -> Self {
        let (mut findings, mut violated_partitions) = (Findings::default(), Vec::new());
        for (place, (account, log)) in ledger.accounts.iter().zip(logs).enumerate() {
            let before = findings;
            account.audit(log, &mut findings);
            violated_partitions.extend((findings != before).then_some(place));
        }
        let silences = ledger.accounts.iter().map(|account| account.silence.longest);
        let millis = |time: Duration| time.as_micros() as f64 / 1e3;
        Self {
            topic,
            partitions: logs.len(),
            seconds,
            acknowledged: ledger.acknowledged,
            failed: ledger.failed,
            read_along: ledger.accounts.iter().map(|account| account.seen.len()).sum(),
            findings,
            violated_partitions,
            longest_silence_ms: millis(ledger.silence.longest),
            longest_partition_silence_ms: millis(silences.max().unwrap_or_default()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings { lost, doubled, reordered, misplaced, changed } = self.findings;
        writeln!(f, "Topic         {}, partitions {}", self.topic, self.partitions)?;
        writeln!(f, "Acknowledged  {} in {:.1} s", self.acknowledged, self.seconds)?;
        for (title, count) in [
            ("Failed", self.failed),
            ("Lost", lost),
            ("Doubled", doubled),
            ("Reordered", reordered),
            ("Misplaced", misplaced),
            ("Changed", changed),
        ] {
            writeln!(f, "{title:<13} {count}")?;
        }
        writeln!(
            f,
            "Silence       at most {:.0} ms without acknowledgements, {:.0} ms for one partition",
            self.longest_silence_ms, self.longest_partition_silence_ms
        )?;
        match &self.violated_partitions[..] {
            [] => Ok(()),
            all if all.len() <= NAMED_PARTITIONS => writeln!(f, "Violated      partitions {all:?}"),
            all => writeln!(f, "Violated      {} partitions, which --json lists", all.len()),
        }
    }
}
