//! Writes what a dump finds, as Kafka's lines or as JSON.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::Path;

use serde::Serialize;

/// One line of a dump. It displays as Kafka's tool prints it, and its JSON has Kafka's names.
pub trait Line: Display + Serialize {
    /// The `type` of its JSON object.
    const TYPE: &str;
}

pub struct Output {
    stdout: BufWriter<StdoutLock<'static>>,
    json: bool,
    file: String,
    sound: bool,
}

impl Output {
    pub fn new(stdout: StdoutLock<'static>, json: bool) -> Self {
        Self { stdout: BufWriter::new(stdout), json, file: String::new(), sound: true }
    }

    /// Starts on another file.
    pub fn begin(&mut self, path: &Path) -> io::Result<()> {
        self.file = path.display().to_string();
        self.remark(format_args!("Dumping {}", path.display()))
    }

    pub fn line<L: Line>(&mut self, line: &L) -> io::Result<()> {
        #[derive(Serialize)]
        struct Object<'a, L> {
            file: &'a str,
            r#type: &'a str,
            #[serde(flatten)]
            line: &'a L,
        }

        if !self.json {
            return writeln!(self.stdout, "{line}");
        }
        let object = Object { file: &self.file, r#type: L::TYPE, line };
        serde_json::to_writer(&mut self.stdout, &object)?;
        writeln!(self.stdout)
    }

    /// A line for people, which JSON leaves out.
    pub fn remark(&mut self, text: fmt::Arguments) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(self.stdout, "{text}") }
    }

    /// Writes to standard error, after all that has been printed so far.
    pub fn warn(&mut self, text: impl Display) -> io::Result<()> {
        self.stdout.flush()?;
        io::stderr().write_all(format!("{text}\n").as_bytes())
    }

    /// Warns of `faults` under a heading, and notes the damage, if there are any.
    pub fn report(&mut self, heading: impl Display, faults: &[String]) -> io::Result<()> {
        if faults.is_empty() {
            return Ok(());
        }
        self.note_damage();
        self.warn(format_args!("{heading}\n{}", faults.join("\n")))
    }

    pub fn note_damage(&mut self) {
        self.sound = false;
    }

    /// Returns whether every file was sound.
    pub fn finish(mut self) -> io::Result<bool> {
        self.stdout.flush()?;
        Ok(self.sound)
    }
}
