//! Warns once of an outage that lasts.

use std::time::{Duration, Instant};

use crate::client::Error;

/// Trouble that passes sooner than this, such as an election, is not worth a warning.
const QUIET: Duration = Duration::from_secs(2);

pub struct Trouble {
    since: Instant,
    is_reported: bool,
}

impl Trouble {
    pub fn begin() -> Trouble {
        Trouble { since: Instant::now(), is_reported: false }
    }

    pub fn goes_on(&mut self, problem: &Error, warn: fn(&str)) {
        if !self.is_reported && self.since.elapsed() >= QUIET {
            self.is_reported = true;
            warn(&format!("still trying: {problem}"));
        }
    }
}
