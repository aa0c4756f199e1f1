//! Rewrites a damaged segment from its own intact batches, and from loans for the others.

use std::io;
use std::ops::Range;

use super::Source;
use super::draft::Draft;
use crate::ids::Offset;
use crate::record::batches;
use crate::runtime::Runtime;
use crate::storage::layout;
use crate::storage::loan::Loan;
use crate::storage::log::Log;
use crate::storage::pace::Tempo;
use crate::storage::store::Store;

impl<R: Runtime> Store<R> {
    /// Mends the segment that holds `offset`. `borrow` gets a loan that the log can use, if a replica
    /// has one. The error is `Interrupted` if none has, or if the log has changed meanwhile.
    pub async fn mend(
        &self,
        log: &Log,
        offset: Offset,
        mut borrow: impl AsyncFnMut(Range<Offset>) -> Option<Loan>,
    ) -> io::Result<()> {
        let (generation, base) = (log.generation(), log.origin(offset).0.base);
        // Asking costs less than writing the segment up to a spot with which nobody can help.
        for spot in log.damage().into_iter().filter(|it| log.origin(it.start).0.base == base) {
            let wanted = spot.start.max(log.start_offset())..spot.end;
            if !wanted.is_empty() {
                borrow(wanted).await.ok_or(io::ErrorKind::Interrupted)?;
            }
        }
        let _alone = log.rewriting.lock().await;
        let source = self.close_for_mending(log, generation, base).await?;
        let mut draft = Draft::create(self, log, base).await?;
        let filled = self.fill_in(log, source, &mut draft, borrow).await;
        self.replace(log, &[source], draft, filled, |_| ()).await?;
        log.state.borrow_mut().compact_after = None;
        self.record(log).await?;
        let path = layout::segment_file(&log.directory, base, layout::LOG);
        tracing::info!("{}: repaired from another replica", path.display());
        Ok(())
    }

    /// Sees to it that the segment takes no more appends, and lies whole under its own name.
    async fn close_for_mending(
        &self,
        log: &Log,
        generation: u32,
        base: Offset,
    ) -> io::Result<Source> {
        self.check_log(log, generation)?;
        {
            let summary = &mut log.state.borrow_mut().summary;
            if summary.active().base == base && !summary.active().is_empty() {
                summary.roll(summary.end);
            }
        }
        self.check(self.checkpoint(Tempo::Gentle).await);
        self.check_log(log, generation)?;
        let state = log.state.borrow();
        let source = Source::all(&state.summary).find(|source| source.base == base);
        Ok(source.filter(|_| base < state.written.0).ok_or(io::ErrorKind::Interrupted)?)
    }

    async fn fill_in(
        &self,
        log: &Log,
        source: Source,
        draft: &mut Draft<'_, R>,
        mut borrow: impl AsyncFnMut(Range<Offset>) -> Option<Loan>,
    ) -> io::Result<()> {
        let mut next = source.base;
        loop {
            self.check_source(log, source)?;
            let own = next.max(log.start_offset())..source.end;
            let keep =
                self.walk(log, own, async |batch| draft.push(batch.bytes()).await.map(|()| true));
            let Some(damaged) = keep.await? else { return Ok(()) };
            let loan = borrow(damaged).await.ok_or(io::ErrorKind::Interrupted)?;
            self.check_source(log, source)?;
            log.state.borrow_mut().summary.admit_loan(&loan);
            for batch in batches(&loan.batches) {
                draft.push(batch.bytes()).await?;
            }
            next = loan.offsets.end;
        }
    }
}
