//! A broker as a whole: start-up, wiring and shutdown.
//!
//! [`lifecycle`] is generic, and runs in the simulator too. [`process`] puts it on real cores,
//! sockets and signals.

mod accepting;
pub mod admission;
pub mod lifecycle;
pub mod lock;
mod panics;
pub mod process;
pub mod repair;
