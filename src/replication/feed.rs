//! What a leader has sent to one follower, and what that follower has flushed.
//!
//! A round begins with a `Lead`, to which the follower aligns its log and answers where it ends.
//! Copies then follow without waiting. After any trouble a new round begins, and what is still on
//! its way from the last is ignored.

use std::collections::VecDeque;
use std::time::Duration;

use crate::ids::{BrokerId, BrokerRun, Offset};
use crate::peer::{Progress, Stance};
use crate::runtime::Charge;

/// A follower that refuses is most often a moment behind with the metadata.
const PROMPT_RETRIES: u8 = 40;
const LONG_REST: Duration = Duration::from_secs(2);

/// What a follower is told besides records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub watermark: Offset,
    pub log_start: Offset,
    /// A client waits until no replica can bring back the records below this.
    pub deleted_below: Offset,
    /// Compaction may have removed tombstones below this. Only a `Lead` tells of it.
    pub purged_below: Offset,
}

/// Leave to send the copy that begins at `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub round: u32,
    pub from: Offset,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Lead {
        round: u32,
    },
    /// Has no records if `from` is the log's end. Nothing follows until it is `sent` or `failed`.
    Copy(Ticket),
}

pub struct Feed {
    pub follower: BrokerId,
    /// Whether the controller would let it into the in-sync set.
    pub may_join: bool,
    /// By its last word, its disk would take no client's records.
    pub(super) is_full: bool,
    /// The run at the other end of the connection, while there is one.
    run: Option<BrokerRun>,
    round: u32,
    /// As it was when the round began.
    purged_below: Offset,
    setbacks: u8,
    phase: Phase,
    /// An end of the leader's log that the follower has yet to reach, and for how long.
    lag: Option<(Offset, Duration)>,
}

enum Phase {
    /// The next round begins after this long.
    Resting(Duration),
    Aligning,
    /// It has answered an inquiry, and nothing follows until the leader is sure of its log.
    Compared {
        is_ahead: bool,
    },
    Copying(Stream),
}

struct Stream {
    next: Offset,
    is_reading: bool,
    told: Marks,
    /// The end of each copy that is not yet flushed, and its share of the follower's window.
    in_flight: VecDeque<(Offset, Charge)>,
    flushed: Offset,
    deleted_below: Offset,
}

impl Feed {
    pub(super) fn new(follower: BrokerId) -> Self {
        let phase = Phase::Resting(Duration::ZERO);
        Self {
            follower,
            may_join: false,
            is_full: false,
            run: None,
            round: 0,
            purged_below: Offset(0),
            setbacks: 0,
            phase,
            lag: None,
        }
    }

    /// A connection has begun or ended. Nothing is known of the follower until it answers anew.
    pub fn connect(&mut self, run: Option<BrokerRun>) {
        self.is_full = false;
        (self.run, self.setbacks, self.phase) = (run, 0, Phase::Resting(Duration::ZERO));
    }

    /// Whether a step is due that should not wait. Marks alone ride along with the next records.
    pub fn is_urgent(&self, log_end: Offset) -> bool {
        match &self.phase {
            Phase::Resting(left) => left.is_zero() && self.run.is_some(),
            Phase::Aligning | Phase::Compared { .. } => false,
            Phase::Copying(stream) => !stream.is_reading && stream.next < log_end,
        }
    }

    pub fn has_step(&self, marks: Marks, log_end: Offset) -> bool {
        let has_news = |stream: &Stream| !stream.is_reading && stream.told != stream.fit(marks);
        self.is_urgent(log_end) || self.stream().is_some_and(has_news)
    }

    pub fn next_step(&mut self, marks: Marks, log_end: Offset) -> Option<Step> {
        if !self.has_step(marks, log_end) {
            return None;
        }
        if let Phase::Copying(stream) = &mut self.phase
            && stream.next >= marks.log_start
            && marks.purged_below <= stream.next.max(self.purged_below)
        {
            stream.is_reading = true;
            return Some(Step::Copy(Ticket { round: self.round, from: stream.next }));
        }
        (self.round, self.phase) = (self.round + 1, Phase::Aligning);
        self.purged_below = marks.purged_below;
        Some(Step::Lead { round: self.round })
    }

    /// Returns the marks to send with a copy, unless its round has ended meanwhile.
    pub fn sent(
        &mut self,
        ticket: Ticket,
        until: Offset,
        marks: Marks,
        window: Charge,
    ) -> Option<Marks> {
        if marks.purged_below > ticket.from.max(self.purged_below) {
            self.failed(ticket.round);
        }
        let Phase::Copying(stream) = &mut self.phase else { return None };
        (ticket.round == self.round).then(|| {
            (stream.next, stream.is_reading, stream.told) = (until, false, stream.fit(marks));
            if until > ticket.from {
                stream.in_flight.push_back((until, window));
            }
            stream.told
        })
    }

    /// Ends a round, on either side's word.
    pub fn failed(&mut self, round: u32) {
        if round == self.round && !matches!(self.phase, Phase::Resting(_)) {
            self.setbacks = self.setbacks.saturating_add(1);
            let next_tick = Duration::from_nanos(1);
            let is_passing = self.setbacks <= PROMPT_RETRIES && !self.is_full;
            let rest = if is_passing { next_tick } else { LONG_REST };
            self.phase = Phase::Resting(rest);
        }
    }

    pub(super) fn on_progress(&mut self, progress: &Progress) {
        let &Progress { round, stance, flushed, deleted_below, .. } = progress;
        if round != self.round {
            return;
        }
        self.is_full = progress.is_full;
        match &mut self.phase {
            _ if stance == Stance::Lost => return self.failed(round),
            Phase::Resting(_) | Phase::Compared { .. } => return,
            _ if stance != Stance::InStep => {
                (self.phase, self.lag) =
                    (Phase::Compared { is_ahead: stance == Stance::Ahead }, None);
                return;
            }
            Phase::Aligning => {
                self.phase = Phase::Copying(Stream {
                    next: flushed,
                    is_reading: false,
                    told: Marks::default(),
                    in_flight: VecDeque::new(),
                    flushed,
                    deleted_below,
                });
            }
            Phase::Copying(stream) => {
                (stream.flushed, stream.deleted_below, self.setbacks) = (flushed, deleted_below, 0);
                while stream.in_flight.pop_front_if(|(end, _)| *end <= flushed).is_some() {}
            }
        }
        self.lag.take_if(|(target, _)| flushed >= *target);
    }

    /// Returns for how long the follower has been behind.
    pub(super) fn tick(&mut self, elapsed: Duration, log_end: Offset) -> Duration {
        if let Phase::Resting(left) = &mut self.phase {
            *left = left.saturating_sub(elapsed);
        }
        if self.flushed() >= Some(log_end) || self.is_ahead().is_some() {
            return Duration::ZERO;
        }
        let (_, waited) = self.lag.get_or_insert((log_end, Duration::ZERO));
        *waited += elapsed;
        *waited
    }

    /// The follower's run, if it may join and has flushed the log up to `offset`.
    pub(super) fn joins_at(&mut self, offset: Offset) -> Option<BrokerRun> {
        let run = self.run.filter(|_| self.may_join && self.flushed() >= Some(offset));
        run.inspect(|_| self.lag = None)
    }

    /// Whether nothing is left to send or to hear. An idle partition holds no memory for that.
    pub(super) fn come_to_rest(&mut self, marks: Marks, log_end: Offset) -> bool {
        let Phase::Copying(stream) = &mut self.phase else { return false };
        let is_done = stream.flushed >= log_end && stream.told == marks;
        if is_done {
            stream.in_flight = VecDeque::new();
        }
        is_done
    }

    /// Whether it has stopped copying for lack of space.
    pub(super) fn has_declined(&self) -> bool {
        self.is_full && matches!(self.phase, Phase::Resting(_))
    }

    /// Its answer to an inquiry.
    pub(super) fn is_ahead(&self) -> Option<bool> {
        if let Phase::Compared { is_ahead } = self.phase { Some(is_ahead) } else { None }
    }

    pub(super) fn lag(&self) -> Duration {
        self.lag.map_or(Duration::ZERO, |(_, waited)| waited)
    }

    pub(super) fn begin_anew(&mut self) {
        self.connect(self.run);
        self.lag = None;
    }

    pub(super) fn is_connected(&self) -> bool {
        self.run.is_some()
    }

    pub(super) fn flushed(&self) -> Option<Offset> {
        self.stream().map(|stream| stream.flushed)
    }

    pub(super) fn deleted_below(&self) -> Option<Offset> {
        self.stream().map(|stream| stream.deleted_below)
    }

    fn stream(&self) -> Option<&Stream> {
        if let Phase::Copying(stream) = &self.phase { Some(stream) } else { None }
    }
}

impl Stream {
    /// A follower can delete only what it has.
    fn fit(&self, marks: Marks) -> Marks {
        let has_them = marks.deleted_below <= self.flushed;
        Marks { deleted_below: if has_them { marks.deleted_below } else { Offset(0) }, ..marks }
    }
}
