//! Listing, describing and deleting groups.

use kafka_protocol::ResponseError::{self, GroupIdNotFound, NonEmptyGroup};
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::list_groups_response::ListedGroup;

use super::records::Record;
use super::{Context, Coordinator};

impl Coordinator {
    pub fn list_groups(&self) -> Vec<ListedGroup> {
        let groups = self.groups.iter();
        groups
            .map(|(id, group)| group.membership.listing().with_group_id(id.clone().into()))
            .collect()
    }

    /// Leaves the description's id empty.
    pub fn describe_group(&self, id: &str) -> Result<DescribedGroup, ResponseError> {
        Ok(self.groups.get(id.as_bytes()).ok_or(GroupIdNotFound)?.membership.description())
    }

    pub fn delete_group(&mut self, id: &str, context: &Context<'_>) -> Result<(), ResponseError> {
        if !self.groups.get(id.as_bytes()).ok_or(GroupIdNotFound)?.membership.is_empty() {
            return Err(NonEmptyGroup);
        }
        self.remove_group(id, context);
        Ok(())
    }

    /// The group must exist, and have no members.
    pub(super) fn remove_group(&mut self, id: &str, context: &Context<'_>) {
        let group = &self.groups[id.as_bytes()];
        let has_snapshot = group.snapshot.is_some();
        let commits = group.offsets.iter().map(|(topic, partition, _)| (topic.clone(), partition));
        for (topic, partition) in commits.collect::<Vec<_>>() {
            self.delete_commit(id, &topic, partition, context);
        }
        if has_snapshot {
            self.write(Record::Group { group: id, snapshot: None }, context);
        }
        // Ids that were handed out and not yet used are all that can be left.
        self.with_members(id, context, |group, turn| group.withdraw_ids(turn));
    }
}
