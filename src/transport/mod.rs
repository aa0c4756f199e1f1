//! Length-prefixed frames on a connection.

mod reader;
mod writer;

pub use reader::{FrameError, FrameReader};
pub use writer::{Frame, FrameWriter, frame_bytes};

/// A frame begins with its length, as a big-endian `i32`.
pub const PREFIX_BYTES: usize = 4;
