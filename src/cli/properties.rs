//! The `key=value` settings of a client, a line reader or a formatter. A command takes those that
//! it honours, refuses those that it cannot, and is left with those that make no difference.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::warn;
use crate::config::properties;

pub const NO_JAVA: &str = "corelog cannot load Java classes";

pub struct Properties(BTreeMap<String, String>);

impl Properties {
    /// Reads `file`, and lets `overrides` win over it.
    pub fn load(file: Option<&Path>, overrides: &[(String, String)]) -> Result<Properties> {
        let from_file = file.map(properties::read).transpose()?.unwrap_or_default();
        Ok(Properties(from_file.into_iter().chain(overrides.iter().cloned()).collect()))
    }

    /// Lets a flag, if it was given, win over the property that it stands for.
    pub fn set(&mut self, name: &str, flag: Option<impl ToString>) {
        self.0.extend(flag.map(|value| (name.to_owned(), value.to_string())));
    }

    /// The value as it was given, spaces included.
    pub fn take_text(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub fn take_bytes(&mut self, name: &str, default: &str) -> Vec<u8> {
        self.take_text(name).unwrap_or_else(|| default.to_owned()).into_bytes()
    }

    pub fn take_with<T, E: Display>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(text) = self.take_text(name) else { return Ok(None) };
        parse(text.trim()).map(Some).map_err(|problem| anyhow!("{name} is {text:?}; {problem}"))
    }

    /// One of a few words, in either case, and what it stands for.
    pub fn take_choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.take_with(name, |text| {
            let choice = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            let words = choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" or ");
            choice.map(|(_, value)| *value).ok_or(format!("expected {words}"))
        })
    }

    pub fn take_switch(&mut self, name: &str) -> Result<Option<bool>> {
        self.take_choice(name, &[("true", true), ("false", false)])
    }

    /// A number in the range of a Java `int` that is not negative, which every `T` here can hold.
    pub fn take_number<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        self.take_with(name, |text| {
            let number = text.parse::<i32>().ok().filter(|number| *number >= 0);
            let number = number.and_then(|_| text.parse().ok());
            number.ok_or(format!("expected a whole number from 0 to {}", i32::MAX))
        })
    }

    pub fn take_millis(&mut self, name: &str) -> Result<Option<Duration>> {
        // Kafka's way to say "for ever" is the largest `long`, which would overflow a clock.
        let millis = |ms: u64| Duration::from_millis(ms.min(u32::MAX.into()));
        self.take_with(name, |text| text.parse().map(millis).or(Err("expected milliseconds")))
    }

    /// Refuses every value but an empty one and those `allowed`, for the `reason` given.
    pub fn allow_only(&mut self, name: &str, allowed: &[&str], reason: &str) -> Result<()> {
        let text = self.take_text(name).unwrap_or_default();
        let is_given = |value: &&str| value.eq_ignore_ascii_case(text.trim());
        if !text.trim().is_empty() && !allowed.iter().any(is_given) {
            bail!("{name} is {text:?}, but {reason}");
        }
        Ok(())
    }

    /// Warns of the properties that nothing has taken. Their values may be secrets.
    pub fn finish(self) {
        if !self.0.is_empty() {
            let names: Vec<_> = self.0.keys().map(|name| name.escape_debug().to_string()).collect();
            warn(&format!("these properties have no effect here: {}", names.join(", ")));
        }
    }
}
