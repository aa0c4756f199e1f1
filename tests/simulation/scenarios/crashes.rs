//! A kill at each step of a stop or a recovery, and a power cut soon after the next start. What the
//! killed process had not flushed looks sound to that start, and may still be lost.

use std::cell::Cell;
use std::rc::Rc;

use super::fixture::{Fixture, LARGE_BYTES, LARGE_SEGMENT_BYTES, SMALL_BYTES};
use crate::machine::{Step, simulate};

const SEEDS_A_STEP: usize = 4;

/// `attempt` gives up after a number of steps, or returns `Some` if it needed fewer.
fn kill_at_each_step(attempt: impl AsyncFn(&mut Fixture, usize) -> Option<()> + Copy + 'static) {
    let finished = Rc::new(Cell::new(false));
    for seed in (0..).take_while(|_| !finished.get()) {
        let steps = 1 + seed as usize / SEEDS_A_STEP;
        let finished = finished.clone();
        simulate(seed, async move |world| {
            let it = &mut Fixture::new(world, LARGE_SEGMENT_BYTES).await;
            it.fill(2).await;
            it.idle().await;
            finished.set(attempt(it, steps).await.is_some());
            it.broker.kill();
            it.start().await;
            // Rolls the segment without writing to it again.
            it.append(0, LARGE_BYTES).await.unwrap();
            it.broker.cut_power();
            it.start().await;
            it.assert_all_work().await;
            it.stop().await;
            assert!([0, 1].map(|index| it.segment_bytes(index)) == it.logs);
        });
    }
}

#[test]
fn a_stop_can_be_killed_at_any_step() {
    kill_at_each_step(async |it, steps| it.broker.for_steps(&Step::ALL, steps, it.stop()).await);
}

#[test]
fn a_recovery_that_cuts_a_torn_tail_can_be_killed_at_any_step() {
    kill_at_each_step(async |it, steps| {
        it.append(1, SMALL_BYTES).await.unwrap();
        it.broker.cut_power();
        it.disk.flip_byte(&it.segments(0)[0], it.logs[0].len() + 20);
        it.broker.for_steps(&Step::ALL, steps, it.start()).await
    });
}
