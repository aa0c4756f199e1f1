//! Deletes the commits that have outlived the retention, and the groups that this leaves with nothing.

use std::time::Duration;

use super::timers::Timer;
use super::{Context, Coordinator, Group};

impl Coordinator {
    /// To be called after any change that may let something expire.
    pub(super) fn expire_soon(&mut self, context: &Context<'_>) {
        self.expire_within(Duration::ZERO, context);
    }

    /// Looks again when the next commit is due, so that an idle coordinator sleeps.
    pub(super) fn expire(&mut self, context: &Context<'_>) {
        let (now_ms, retention) = (context.wall_clock_ms, self.config.offsets_retention);
        let (mut expired, mut next_ms) = (Vec::new(), None::<i64>);
        for (id, group) in &self.groups {
            let Some((usage, unused_since_ms)) = group.membership.settled_usage() else { continue };
            for (topic, partition, commit) in group.offsets.iter() {
                let since_ms = commit.committed_at_ms.max(unused_since_ms);
                let by_default = since_ms.saturating_add(retention.as_millis() as i64);
                match commit.expires_at_ms.unwrap_or(by_default) {
                    _ if usage.includes(topic) => {}
                    due_ms if due_ms <= now_ms => {
                        expired.push((id.clone(), topic.clone(), partition))
                    }
                    due_ms => next_ms = Some(next_ms.unwrap_or(due_ms).min(due_ms)),
                }
            }
        }
        for (id, topic, partition) in expired {
            self.delete_commit(&id, &topic, partition, context);
        }
        let is_bare = |group: &Group| group.offsets.is_empty() && group.membership.is_empty();
        let bare = self.groups.iter().filter(|(_, group)| is_bare(group));
        for id in bare.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            match self.groups[&id].membership.is_deserted() {
                true => self.remove_group(&id, context),
                false => next_ms = Some(now_ms),
            }
        }
        // Not before now, or the deletions above would ask for another look.
        self.expiry_timer = None;
        if let Some(next_ms) = next_ms {
            self.expire_within(
                Duration::from_millis(next_ms.abs_diff(now_ms)).min(retention),
                context,
            );
        }
    }

    fn expire_within(&mut self, wait: Duration, context: &Context<'_>) {
        let deadline = context.now + wait.max(self.config.offsets_retention_check_interval);
        self.timers.set_by(&mut self.expiry_timer, deadline, || Timer::Expiry);
    }
}
