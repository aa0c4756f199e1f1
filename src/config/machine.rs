//! What the machine allows this process, and the settings that depend on it.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, thread};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::ConfigError;
use super::format::items;
use super::values::Values;

const MIN_BYTES_PER_CPU: usize = 16 << 20;
const MAX_DEFAULT_BYTES_PER_CPU: usize = 1 << 30;

#[derive(Clone, Debug)]
pub(super) struct Machine {
    pub affinity: Vec<usize>,
    /// How many CPUs the cgroup's quota can keep busy.
    pub parallelism: usize,
    /// The RAM, or the cgroup's limit if that is less.
    pub memory_bytes: usize,
}

impl Machine {
    pub fn inspect() -> Result<Self, ConfigError> {
        let allowed = sched_getaffinity(None).map_err(|error| {
            ConfigError(format!("cannot tell which CPUs this process may use: {error}"))
        })?;
        let info = rustix::system::sysinfo();
        let ram_bytes = info.totalram as usize * info.mem_unit as usize;
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit_bytes = cgroup_memory_bytes(Path::new("/sys/fs/cgroup"), &membership);
        Ok(Self {
            affinity: (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect(),
            parallelism: thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: limit_bytes.map_or(ram_bytes, |limit| limit.min(ram_bytes)),
        })
    }

    /// Settles `cpu.set`.
    pub fn cpus(&self, values: &mut Values) -> Result<Vec<usize>, ConfigError> {
        let usable = &self.affinity[..self.parallelism.min(self.affinity.len())];
        values.derive_default("cpu.set", cpu_list(usable));
        let cpus = parse_cpus(&values.get::<String>("cpu.set")).expect("the list was checked");
        if cpus.iter().any(|cpu| !self.affinity.contains(cpu)) {
            let problem = format!("this process may use only CPUs {}", cpu_list(&self.affinity));
            return Err(values.refuse("cpu.set", &problem));
        }
        Ok(cpus)
    }

    /// Settles `memory.limit.bytes`.
    pub fn memory_limit(&self, values: &mut Values, cpus: usize) -> Result<usize, ConfigError> {
        let least = cpus * MIN_BYTES_PER_CPU;
        let default = (self.memory_bytes / 4).clamp(least, cpus * MAX_DEFAULT_BYTES_PER_CPU);
        values.derive_default("memory.limit.bytes", default.to_string());
        let limit = values.get("memory.limit.bytes");
        if limit < least {
            let problem = format!("expected at least {least}, which is 16 MiB a CPU of cpu.set");
            return Err(values.refuse("memory.limit.bytes", &problem));
        }
        Ok(limit)
    }
}

pub(super) fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    if name.is_empty() { "localhost".to_owned() } else { name }
}

/// Parses a list like `0-3,6` into distinct CPUs in rising order.
pub(super) fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let mut cpus = BTreeSet::new();
    for item in items(list) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if first > last || last >= CpuSet::MAX_CPU {
            return None;
        }
        cpus.extend(first..=last);
    }
    (!cpus.is_empty()).then(|| cpus.into_iter().collect())
}

fn cpu_list(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// The tightest memory limit on the cgroups in `membership` and their ancestors, in v2 or v1.
fn cgroup_memory_bytes(root: &Path, membership: &str) -> Option<usize> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let file = match controllers {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => return None,
        };
        let files =
            Path::new(group).ancestors().map(|it| root.join(controllers).join(it).join(file));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    };
    membership.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_of_a_cgroup_or_its_ancestors_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/memory.max", "5000\n"),
            ("a/b/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |membership| cgroup_memory_bytes(root.path(), membership);
        assert_eq!(limit("0::/a/b\n"), Some(5000));
        assert_eq!(limit("4:memory:/docker/1f\n1:cpu:/\n0::/\n"), Some(7000));
        assert_eq!(limit("0::/other\n"), None);
    }
}
