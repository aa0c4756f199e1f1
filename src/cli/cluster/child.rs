//! A child process that does not outlive this one, however this one ends.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitStatus, Stdio};

use anyhow::Context;

/// Becomes the program, and leaves beside it a shell that kills the process group they share once
/// our end of standard input closes. The kernel closes it even if we are killed.
const TETHER: &str = r#"exec 3<&0 </dev/null; { read -r _ <&3; kill -9 0; } & exec "$@" 3<&-"#;

/// How many of its last lines in the log explain why a child has ended.
const LAST_LINES: usize = 10;

/// Killed when it is dropped.
pub struct Child {
    process: process::Child,
    pub log: PathBuf,
    logged_before: u64,
}

impl Child {
    /// Runs `words` with all output added to `log`. Ctrl-C at the terminal does not reach it.
    pub fn spawn(words: &[&OsStr], log: &Path) -> anyhow::Result<Self> {
        let output = File::options().create(true).append(true).open(log);
        let output = output.with_context(|| format!("cannot write {}", log.display()))?;
        let logged_before = output.metadata()?.len();
        let process = Command::new("/bin/sh")
            .args(["-c", TETHER, "sh"])
            .args(words)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn()
            .with_context(|| format!("cannot start {}", words[0].display()))?;
        Ok(Self { process, log: log.to_owned(), logged_before })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// How it has ended, if it has.
    pub fn outcome(&mut self) -> io::Result<Option<ExitStatus>> {
        self.process.try_wait()
    }

    /// What it has written since it started.
    pub fn logged(&self) -> io::Result<String> {
        let (mut log, mut bytes) = (File::open(&self.log)?, Vec::new());
        log.seek(SeekFrom::Start(self.logged_before))?;
        log.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Where its log is and how that ends, to go after a complaint.
    pub fn last_words(&self) -> String {
        let logged = self.logged().unwrap_or_default();
        let lines: Vec<_> = logged.lines().collect();
        let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
        format!("see {}, which ends:\n{last}", self.log.display())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
