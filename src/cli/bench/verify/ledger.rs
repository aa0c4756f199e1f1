//! What was sent, acknowledged and read, and how that compares with what the cluster holds in the
//! end. It does no I/O.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::client::producer::Receipt;
use crate::ids::Offset;

/// Makes this run's values, and knows them again. Each partition's are numbered from 0.
pub struct Stamp {
    run: u64,
    value_bytes: usize,
}

impl Stamp {
    /// The number, and enough of what follows from it to tell the value from any other.
    pub const BYTES: usize = 2 * size_of::<u64>();

    pub fn new(value_bytes: usize) -> Self {
        Self { run: fastrand::u64(..), value_bytes }
    }

    pub fn value(&self, place: usize, number: u64) -> Vec<u8> {
        let mut value = vec![0; self.value_bytes];
        let (head, rest) = value.split_at_mut(size_of::<u64>());
        head.copy_from_slice(&number.to_be_bytes());
        fastrand::Rng::with_seed(self.run ^ number ^ ((place as u64) << 40)).fill(rest);
        value
    }

    /// None unless `value` is whole, of this run, and in its own partition.
    pub fn number(&self, place: usize, value: &[u8]) -> Option<u64> {
        let number = u64::from_be_bytes(*value.first_chunk()?);
        (value == self.value(place, number)).then_some(number)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Sighting {
    pub offset: Offset,
    pub number: Option<u64>,
}

pub struct Ledger {
    /// By the partitions' places in the topic.
    pub accounts: Vec<Account>,
    pub silence: Silence,
    pub acknowledged: u64,
    /// Given up without an acknowledgement. They may be stored or not, but not twice.
    pub failed: u64,
    unsettled: u64,
}

#[derive(Clone, Default)]
pub struct Account {
    /// The numbers that have been sent, and neither acknowledged nor given up.
    unsettled: Range<u64>,
    /// Each acknowledged batch's numbers, and the offset that the broker gave its first.
    receipts: Vec<(Range<u64>, Option<Offset>)>,
    pub seen: Vec<Sighting>,
    pub silence: Silence,
}

/// Times the waits for an acknowledgement. While no record waits, no time counts.
#[derive(Clone, Default)]
pub struct Silence {
    since: Option<Instant>,
    pub longest: Duration,
}

impl Silence {
    fn begin(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    fn end(&mut self, now: Instant, others_wait: bool) {
        self.longest = self.longest.max(now - self.since.unwrap_or(now));
        self.since = others_wait.then_some(now);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Findings {
    /// Acknowledged, and not there.
    pub lost: u64,
    /// Copies beyond the first.
    pub doubled: u64,
    /// Acknowledged, and stored behind one that was sent later and acknowledged too.
    pub reordered: u64,
    /// There, but not at the offset that was acknowledged.
    pub misplaced: u64,
    /// Offsets at which a reader saw something that they no longer hold.
    pub changed: u64,
}

impl Findings {
    pub fn is_violation(&self) -> bool {
        *self != Self::default()
    }
}

impl Ledger {
    pub fn new(partitions: usize) -> Self {
        let accounts = vec![Account::default(); partitions];
        Self { accounts, silence: Silence::default(), acknowledged: 0, failed: 0, unsettled: 0 }
    }

    /// Returns the number of the record that is about to be sent.
    pub fn send(&mut self, place: usize, now: Instant) -> u64 {
        let account = &mut self.accounts[place];
        account.silence.begin(now);
        self.silence.begin(now);
        self.unsettled += 1;
        account.unsettled.end += 1;
        account.unsettled.end - 1
    }

    pub fn acknowledge(&mut self, receipt: Receipt, now: Instant) {
        let (account, count) = (&mut self.accounts[receipt.place], receipt.records as u64);
        let first = account.unsettled.start;
        account.receipts.push((first..first + count, receipt.offset));
        account.unsettled.start += count;
        account.silence.end(now, !account.unsettled.is_empty());
        self.acknowledged += count;
        self.unsettled -= count;
        self.silence.end(now, self.unsettled > 0);
    }

    /// Counts all unacknowledged records as failed, and returns how many they are.
    pub fn give_up(&mut self) -> u64 {
        self.accounts.iter_mut().for_each(|it| it.unsettled.start = it.unsettled.end);
        self.failed += self.unsettled;
        std::mem::take(&mut self.unsettled)
    }

    /// Counts the waits that no acknowledgement has ended.
    pub fn close(&mut self, now: Instant) {
        self.accounts.iter_mut().for_each(|account| account.silence.end(now, false));
        self.silence.end(now, false);
    }
}

impl Account {
    /// Where the last acknowledged record ends.
    pub fn known_end(&self) -> Offset {
        let end = |(numbers, base): &(Range<u64>, Option<Offset>)| {
            Some((*base)? + (numbers.end - numbers.start) as i64)
        };
        self.receipts.iter().rev().find_map(end).unwrap_or_default()
    }

    /// Adds to `findings` what is wrong with `log`, which is in order of offset.
    pub fn audit(&self, log: &[Sighting], findings: &mut Findings) {
        let at = |offset| log.binary_search_by_key(&offset, |it| it.offset).ok().map(|at| log[at]);
        let mut first_copies = vec![None; self.unsettled.end as usize];
        for sighting in log {
            match sighting.number.and_then(|number| first_copies.get_mut(number as usize)) {
                Some(Some(_)) => findings.doubled += 1,
                Some(first) => *first = Some(sighting.offset),
                None => {}
            }
        }
        let mut earliest_later = Offset(i64::MAX);
        for (numbers, base) in self.receipts.iter().rev() {
            for number in numbers.clone().rev() {
                let Some(offset) = first_copies[number as usize] else {
                    findings.lost += 1;
                    continue;
                };
                findings.reordered += u64::from(offset > earliest_later);
                earliest_later = earliest_later.min(offset);
                if let Some(base) = base {
                    let found = at(Offset(base.0 + (number - numbers.start) as i64));
                    findings.misplaced += u64::from(found.and_then(|it| it.number) != Some(number));
                }
            }
        }
        let changed = self.seen.iter().filter(|&&seen| at(seen.offset) != Some(seen));
        let mut changed: Vec<_> = changed.map(|seen| seen.offset).collect();
        changed.sort();
        changed.dedup();
        findings.changed += changed.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: Findings =
        Findings { lost: 0, doubled: 0, reordered: 0, misplaced: 0, changed: 0 };

    fn log(numbers: &[u64]) -> Vec<Sighting> {
        let sighting = |(&number, at)| Sighting { offset: Offset(at), number: Some(number) };
        numbers.iter().zip(0..).map(sighting).collect()
    }

    /// The numbers 0 to 2 were acknowledged at those offsets, and 3 and 4 failed.
    fn audit(seen: &[u64], stored: &[u64]) -> Findings {
        let (mut ledger, now, mut findings) = (Ledger::new(1), Instant::now(), CLEAN);
        assert_eq!([(); 5].map(|()| ledger.send(0, now)), [0, 1, 2, 3, 4]);
        ledger.acknowledge(Receipt { place: 0, records: 3, offset: Some(Offset(0)) }, now);
        assert_eq!((ledger.give_up(), ledger.acknowledged), (2, 3));
        ledger.accounts[0].seen = log(seen);
        ledger.accounts[0].audit(&log(stored), &mut findings);
        findings
    }

    #[test]
    fn a_failed_record_may_be_absent_or_late() {
        assert_eq!(audit(&[0, 1], &[0, 1, 2]), CLEAN);
        assert_eq!(audit(&[], &[0, 1, 2, 4, 3]), CLEAN);
    }

    #[test]
    fn each_violation_is_counted() {
        assert_eq!(audit(&[], &[0]), Findings { lost: 2, ..CLEAN });
        assert_eq!(audit(&[], &[0, 1, 2, 1, 3, 3]), Findings { doubled: 2, ..CLEAN });
        assert_eq!(audit(&[], &[0, 2, 1]), Findings { reordered: 1, misplaced: 2, ..CLEAN });
        assert_eq!(audit(&[], &[0, 1, 3, 2]), Findings { misplaced: 1, ..CLEAN });
        assert_eq!(audit(&[0, 1, 2, 3, 4], &[0, 1, 2, 4]), Findings { changed: 2, ..CLEAN });
    }

    #[test]
    fn a_value_counts_only_whole_in_its_run_and_in_its_partition() {
        let (stamp, other) = (Stamp { run: 1, value_bytes: 16 }, Stamp { run: 2, value_bytes: 16 });
        let mut value = stamp.value(3, 7);
        assert_eq!(stamp.number(3, &value), Some(7));
        assert_eq!((stamp.number(2, &value), other.number(3, &value)), (None, None));
        value[15] ^= 1;
        assert_eq!((stamp.number(3, &value), stamp.number(3, b"")), (None, None));
    }

    #[test]
    fn silence_counts_only_while_a_record_waits() {
        let (mut ledger, start) = (Ledger::new(2), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let receipt = |place| Receipt { place, records: 1, offset: None };
        ledger.send(0, at(0));
        ledger.acknowledge(receipt(0), at(1));
        ledger.send(0, at(50));
        ledger.send(1, at(50));
        ledger.acknowledge(receipt(0), at(52));
        ledger.give_up();
        ledger.close(at(55));
        let seconds = |silence: &Silence| silence.longest.as_secs();
        assert_eq!(
            ledger.accounts.iter().map(|it| seconds(&it.silence)).collect::<Vec<_>>(),
            [2, 5]
        );
        assert_eq!(seconds(&ledger.silence), 3);
    }
}
