//! Keeps what the allocator holds in reserve from taking the process beyond its memory limit.
//!
//! For speed, mimalloc takes memory in huge pages, keeps what is freed for seconds, and returns only
//! huge pages that are wholly free. Under changing loads that nearly doubles the resident size. So
//! it may do that within the limit, and beyond it must return every free page at once.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{io, thread};

use libmimalloc_sys::{
    mi_arenas_purge, mi_option_arena_purge_min_size, mi_option_get, mi_option_purge_delay,
    mi_option_set, mi_option_t,
};
use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};

/// The next look comes before the process can have reached its limit at this speed.
const GROWTH_BYTES_A_SECOND: f64 = 2e9;
const LOOK_INTERVAL: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));
/// The least that mimalloc can return.
const FINEST_PURGE_KIB: c_long = 64;

/// Starts a thread that watches the resident size until the process ends.
pub fn keep_resident_size_within(limit_bytes: usize) -> io::Result<()> {
    // It stays open, since descriptors may run out.
    let sizes = File::open("/proc/self/statm")?;
    let lacks_huge_pages = transparent_huge_pages_are_disabled().unwrap_or(false);
    let [usual_purge_kib, usual_delay_ms] =
        [mi_option_arena_purge_min_size, mi_option_purge_delay].map(option);
    let watch = move || {
        let (mut avoids_huge_pages, mut keeps_nothing) = (false, false);
        while let Some(resident) = resident_bytes(&sizes) {
            let turn = |is_on: &mut bool, off_at_bytes| {
                let wanted = resident > if *is_on { off_at_bytes } else { limit_bytes };
                (std::mem::replace(is_on, wanted) != wanted).then_some(wanted)
            };
            // They come back only well below the limit, since they fill the gaps that were freed.
            if let Some(is_on) = turn(&mut avoids_huge_pages, limit_bytes / 2) {
                let _ = disable_transparent_huge_pages(is_on || lacks_huge_pages);
                set_option(
                    mi_option_arena_purge_min_size,
                    if is_on { FINEST_PURGE_KIB } else { usual_purge_kib },
                );
            }
            if let Some(is_on) = turn(&mut keeps_nothing, limit_bytes / 4 * 3) {
                set_option(mi_option_purge_delay, if is_on { 0 } else { usual_delay_ms });
                // SAFETY: any thread may call it at any time, and it frees nothing that is in use.
                unsafe { mi_arenas_purge() };
            }
            let headroom = limit_bytes.saturating_sub(resident) as f64;
            let pause = Duration::from_secs_f64(headroom / GROWTH_BYTES_A_SECOND);
            thread::sleep(pause.clamp(LOOK_INTERVAL.0, LOOK_INTERVAL.1));
        }
    };
    thread::Builder::new().name("memory".into()).spawn(watch).map(drop)
}

fn option(option: mi_option_t) -> c_long {
    // SAFETY: an option is an atomic number.
    unsafe { mi_option_get(option) }
}

fn set_option(option: mi_option_t, value: c_long) {
    // SAFETY: an option is an atomic number, and mimalloc reads those for purging at each use.
    unsafe { mi_option_set(option, value) }
}

fn resident_bytes(sizes: &File) -> Option<usize> {
    let mut line = [0; 128];
    let length = sizes.read_at(&mut line, 0).ok()?;
    let pages: usize = str::from_utf8(&line[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
