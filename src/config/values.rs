//! Checks what a file, the command line or a topic sets against the table, and looks values up.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use super::report::{nearest, quoted};
use super::table::{self, SETTINGS, Setting, Treatment};
use super::{ConfigError, Notice, Overrides, Source, properties, unused};

/// Stands for any longer time, so that adding one to a clock cannot overflow.
pub(super) const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// The longest text that every version of the protocol can report back.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

/// A value that one source has for one of a setting's names.
pub(super) struct Stated<'a> {
    pub source: Source,
    pub name: &'static str,
    pub value: &'a str,
}

#[derive(Clone, Debug)]
struct Given {
    value: String,
    /// The file's name, or `--override`.
    origin: String,
}

/// The broker's settings of the table that were set, checked and in their one spelling.
#[derive(Clone, Debug, Default)]
pub(super) struct Values {
    /// What has been set at run time. It beats what was given at the start.
    pub dynamic: BTreeMap<Source, Overrides>,
    given: BTreeMap<String, Given>,
    /// Defaults that depend on the machine or on other settings.
    derived: BTreeMap<&'static str, String>,
}

impl Values {
    pub fn load(
        file: Option<&Path>,
        overrides: &[String],
    ) -> Result<(Self, Vec<Notice>), ConfigError> {
        let mut values = Self::default();
        let (mut problems, mut notices, mut ignored) = (Vec::new(), Vec::new(), Vec::new());
        for (name, Given { value, origin }) in gather(file, overrides)? {
            if let Some(setting) = table::broker_setting(&name) {
                let text = setting.format.without_comment(&value);
                if text.is_empty() && setting.default.is_none() {
                    continue;
                }
                if setting.treatment == Treatment::Ignored {
                    ignored.push(name.clone());
                }
                match check(setting, &name, text) {
                    Ok(value) => drop(values.given.insert(name, Given { value, origin })),
                    Err(problem) => problems.push(format!("{origin}: {problem}")),
                }
            } else if let Some((accepts, advice)) = unused::unsupported(&name)
                && !accepts.allows(&value)
            {
                let (name, value) = (name.escape_debug(), quoted(value.trim()));
                problems.push(format!("{origin}: {name} is {value}. {advice}"));
            } else if unused::is_ignored(&name) {
                ignored.push(name);
            } else {
                let known = SETTINGS.iter().flat_map(|setting| setting.broker_names).copied();
                let synonym = table::topic_setting(&name).and_then(|it| it.broker_names.first());
                let nearest = synonym
                    .copied()
                    .unwrap_or_else(|| nearest(&name, known.chain(unused::names())));
                notices.push(Notice::Unknown { origin, name, nearest });
            }
        }
        if !problems.is_empty() {
            return Err(ConfigError(problems.join("\n")));
        }
        if !ignored.is_empty() {
            notices.push(Notice::Ignored(ignored));
        }
        Ok((values, notices))
    }

    pub fn derive_default(&mut self, name: &'static str, value: String) {
        self.derived.insert(name, value);
    }

    /// What was set at the start under exactly this name.
    pub fn given(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|given| given.value.as_str())
    }

    /// All that was set under any of the setting's names, the value in effect first.
    pub fn stated(&self, setting: &Setting) -> impl Iterator<Item = Stated<'_>> {
        let name = setting.dynamic_name();
        let dynamic = self.dynamic.iter().filter_map(move |(&source, overrides)| {
            Some(Stated { source, name: name?, value: overrides.get(name?)? })
        });
        dynamic.chain(setting.broker_names.iter().filter_map(|&name| {
            Some(Stated { source: Source::StaticBroker, name, value: self.given(name)? })
        }))
    }

    /// The value in effect, if one was set, in the setting's own unit.
    pub fn configured(&self, setting: &Setting) -> Option<String> {
        let Stated { name, value, .. } = self.stated(setting).next()?;
        Some(match (setting.scale(name), value.parse::<i64>()) {
            (scale @ 2.., Ok(count @ 0..)) => count.saturating_mul(scale).to_string(),
            _ => value.to_owned(),
        })
    }

    pub fn default_of(&self, setting: &Setting) -> Option<&str> {
        self.derived.get(setting.name()).map(String::as_str).or(setting.default)
    }

    pub fn effective(&self, setting: &Setting) -> Option<String> {
        self.configured(setting).or_else(|| self.default_of(setting).map(str::to_owned))
    }

    /// The value of a broker setting that has a default, or else is text.
    pub fn get<T: FromStr>(&self, name: &str) -> T {
        let setting = table::broker_setting(name).expect("the setting is in the table");
        parse_checked(&self.effective(setting).unwrap_or_default())
    }

    /// A time in milliseconds, where a negative one means for ever.
    pub fn millis(&self, name: &str) -> Duration {
        u64::try_from(self.get::<i64>(name)).map_or(FOR_EVER, Duration::from_millis).min(FOR_EVER)
    }

    /// Refuses a lower bound that lies above its upper bound.
    pub fn ordered(&self, lower: &str, upper: &str) -> Result<(), ConfigError> {
        let (min, max): (i64, i64) = (self.get(lower), self.get(upper));
        if min <= max {
            Ok(())
        } else if self.given(lower).is_some() {
            Err(self.refuse(lower, &format!("expected at most {upper}, {max}")))
        } else {
            Err(self.refuse(upper, &format!("expected at least {lower}, {min}")))
        }
    }

    /// Refuses a value that has the right form, but does not fit the machine or another setting.
    pub fn refuse(&self, name: &str, problem: &str) -> ConfigError {
        ConfigError(match self.given.get(name) {
            Some(Given { value, origin }) => {
                format!("{origin}: {name} is {}; {problem}", quoted(value))
            }
            None => format!("{name} is {}; {problem}", quoted(&self.get::<String>(name))),
        })
    }
}

/// Returns `text` in its one spelling, or what is wrong with it.
pub(super) fn check(setting: &Setting, name: &str, text: &str) -> Result<String, String> {
    if text.len() > MAX_VALUE_BYTES {
        return Err(format!("{name} has {} bytes; expected at most {MAX_VALUE_BYTES}", text.len()));
    }
    let Some(value) = setting.format.normalize(text) else {
        let expectation = setting.format.expectation();
        return Err(format!("{name} is {}; expected {expectation}", quoted(text)));
    };
    if setting.treatment == Treatment::DefaultOnly && setting.default != Some(&value) {
        return Err(format!("{name} is {}. {}", quoted(&value), setting.documentation));
    }
    Ok(value)
}

pub(super) fn parse_checked<T: FromStr>(value: &str) -> T {
    value.parse().ok().expect("the setting's format fits the type that it is read as")
}

/// Of several values for one name the last one counts, and overrides come after the file.
fn gather(
    file: Option<&Path>,
    overrides: &[String],
) -> Result<BTreeMap<String, Given>, ConfigError> {
    let mut all = BTreeMap::new();
    if let Some(file) = file {
        for (name, value) in properties::read(file)? {
            all.insert(name.trim().to_owned(), Given { value, origin: file.display().to_string() });
        }
    }
    for text in overrides {
        let Some((name, value)) = text.split_once('=') else {
            // What follows another separator may be a secret.
            let name = quoted(text.split([':', ' ']).next().unwrap_or_default());
            return Err(ConfigError(format!("--override: {name} has no `=`; expected key=value")));
        };
        let given = Given { value: value.to_owned(), origin: "--override".to_owned() };
        all.insert(name.trim().to_owned(), given);
    }
    Ok(all)
}
