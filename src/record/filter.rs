//! Rebuilds a batch with some of its records, for compaction.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::builder::assemble;
use super::{Batch, BatchError, Codec, NO_TIMESTAMP, Record, TimestampType, records};

impl Batch<'_> {
    /// The batch with only the records that `keep` accepts, at the offsets that they had. It keeps
    /// its range of offsets and sequences even if it becomes empty.
    ///
    /// `delete_horizon_ms` is noted in the header, in the place where Kafka does.
    pub fn filtered(
        &self,
        delete_horizon_ms: Option<i64>,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Bytes, BatchError> {
        let mut header = *self.header();
        delete_horizon_ms.inspect(|&horizon| header.set_delete_horizon(horizon));
        let (mut kept, mut count, mut max_timestamp) = (Vec::new(), 0, NO_TIMESTAMP);
        self.for_each_record(|record| {
            if keep(&record) {
                let offset_delta = (record.offset - header.base_offset()) as i32;
                let timestamp_delta = record.timestamp.wrapping_sub(header.base_timestamp());
                let headers: Vec<_> = record.headers().collect();
                let (key, value) = (record.key, record.value);
                records::put(&mut kept, offset_delta, timestamp_delta, key, value, &headers);
                count += 1;
                max_timestamp = max_timestamp.max(record.timestamp);
            }
            ControlFlow::<()>::Continue(())
        })?;
        header.set_record_count(count);
        header.set_max_timestamp(header.timestamp_type(), max_timestamp);
        if count == 0 {
            header.set_codec(Codec::None);
            header.set_max_timestamp(TimestampType::CreateTime, NO_TIMESTAMP);
        }
        Ok(assemble(header, &kept))
    }
}
