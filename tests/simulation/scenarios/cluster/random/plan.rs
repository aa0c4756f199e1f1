//! What one run is about. It has only a few kinds of fault, so that those meet each other often.

use corelog::ids::BrokerId;

use crate::machine::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash,
    CrashInRecovery,
    Stop,
    Blackout,
    Freeze,
    Isolation,
    OneWayCuts,
    Resets,
    NetworkDelay,
    ClockJump,
    ZooKeeperOutage,
    ZooKeeperCut,
    SessionExpiry,
    UnknownZooKeeperWrites,
    FailedWrites,
    SlowDisk,
    FullDisk,
    Wipe,
    Restore,
    FlippedBit,
    FlippedLastWrite,
    FailedReads,
}

use Fault::*;

/// Those that are named twice come twice as often.
const FAULTS: &[Fault] = &[
    Crash,
    Crash,
    Crash,
    CrashInRecovery,
    Stop,
    Blackout,
    Blackout,
    Freeze,
    Freeze,
    Isolation,
    Isolation,
    OneWayCuts,
    OneWayCuts,
    Resets,
    NetworkDelay,
    ClockJump,
    ZooKeeperOutage,
    ZooKeeperCut,
    SessionExpiry,
    UnknownZooKeeperWrites,
    FailedWrites,
    SlowDisk,
    SlowDisk,
    FullDisk,
    Wipe,
    Restore,
    FlippedBit,
    FlippedLastWrite,
    FailedReads,
];

/// After these, nobody may know for a long time that a replica lacks records.
const HIDDEN_HARM: [Fault; 4] = [Restore, FlippedBit, FlippedLastWrite, FailedReads];

#[derive(Debug)]
pub struct Plan {
    pub brokers: usize,
    pub kinds: Vec<Fault>,
    pub faults: usize,
    /// The one broker whose disk may be harmed at any moment. Every record is then on two.
    pub victim: Option<BrokerId>,
    /// A disk with the only copy of a partition cannot be wiped, so some runs have none.
    pub least_factor: usize,
    pub changes_topics: bool,
    pub session_timeout_ms: usize,
}

impl Plan {
    /// Most runs are short, and one in fifty is long and has many kinds.
    pub fn draw(world: &World) -> Self {
        let (brokers, is_long) = (world.pick(&[2, 3, 3, 3, 3, 3, 4, 5]), world.one_in(50));
        let (kinds, faults) = if is_long { (4..=20, 10..=30) } else { (2..=5, 2..=5) };
        let kinds = Vec::from_iter((0..world.between(kinds)).map(|_| world.pick(FAULTS)));
        let may_wipe = kinds.contains(&Wipe);
        let has_victim =
            kinds.iter().any(|it| HIDDEN_HARM.contains(it)) || (may_wipe && world.one_in(2));
        Self {
            brokers,
            faults: world.between(faults),
            victim: has_victim.then(|| BrokerId(world.between(1..=brokers) as i32)),
            least_factor: if has_victim || may_wipe { 2 } else { world.pick(&[1, 2]) },
            changes_topics: world.one_in(2),
            session_timeout_ms: if is_long { world.pick(&[500, 1000, 2500]) } else { 500 },
            kinds,
        }
    }

    pub fn least_in_sync(&self) -> usize {
        if self.victim.is_some() { 2 } else { 1 }
    }
}
