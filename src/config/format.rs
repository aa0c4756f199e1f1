//! The forms that a setting's value can take, and how text is checked against them.

use super::{Kind, cluster, listeners, machine};

#[derive(Clone, Copy, Debug)]
pub(super) enum Format {
    Bool,
    /// A 32-bit number within these bounds.
    Int(i32, i32),
    /// A 64-bit number, from this one.
    Long(i64),
    Ratio,
    OneOf(&'static [&'static str]),
    AnyOf(&'static [&'static str]),
    /// `*`, or pairs of a partition and a broker.
    Replicas,
    Text,
    Paths,
    Cpus,
    Listeners,
    /// Names of listeners.
    Names,
    ProtocolMap,
    /// ZooKeeper's servers, with an optional root path.
    Ensemble,
}

impl Format {
    /// Returns the value in its one spelling, or `None` if it does not have this form.
    pub fn normalize(self, text: &str) -> Option<String> {
        let text = text.trim();
        let choose = |choices: &[&'static str], text: &str| {
            choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text))
        };
        let joined = || items(text).collect::<Vec<_>>().join(",");
        let filled = items(text).next().is_some();
        match self {
            Self::Bool => choose(&["true", "false"], text).map(str::to_owned),
            Self::Int(min, max) => {
                text.parse().ok().filter(|n| (min..=max).contains(n)).map(|n| n.to_string())
            }
            Self::Long(min) => {
                text.parse::<i64>().ok().filter(|n| *n >= min).map(|n| n.to_string())
            }
            Self::Ratio => text
                .parse::<f64>()
                .ok()
                .filter(|n| (0.0..=1.0).contains(n))
                .map(|n| format!("{n:?}")),
            Self::OneOf(choices) => choose(choices, text).map(str::to_owned),
            Self::AnyOf(choices) => {
                let chosen: Option<Vec<_>> =
                    items(text).map(|item| choose(choices, item)).collect();
                chosen.map(|chosen| chosen.join(","))
            }
            Self::Replicas => {
                let is_number = |text: &str| text.parse::<u32>().is_ok();
                let is_pair = |item: &str| {
                    item.split_once(':').is_some_and(|(a, b)| is_number(a) && is_number(b))
                };
                (text == "*" || items(text).all(is_pair)).then(joined)
            }
            Self::Text => is_plain(text).then(|| text.to_owned()),
            Self::Paths => (filled && is_plain(text)).then(joined),
            Self::Cpus => machine::parse_cpus(text).map(|_| joined()),
            Self::Listeners => (filled
                && items(text).all(|item| listeners::Endpoint::parse(item).is_some()))
            .then(joined),
            Self::Names => items(text).all(listeners::is_name).then(|| joined().to_uppercase()),
            Self::ProtocolMap => items(text)
                .map(|item| {
                    let (name, protocol) = item.split_once(':')?;
                    let protocol = choose(listeners::PROTOCOLS, protocol.trim())?;
                    Some(format!("{}:{protocol}", name.trim().to_uppercase()))
                })
                .collect::<Option<Vec<_>>>()
                .map(|pairs| pairs.join(",")),
            Self::Ensemble => cluster::parse_ensemble(text),
        }
    }

    /// Cuts a trailing `#` comment, unless the `#` might belong to the value.
    pub fn without_comment(self, text: &str) -> &str {
        match self {
            Self::Text | Self::Paths => text.trim(),
            _ => before_comment(text),
        }
    }

    /// Completes "expected ...".
    pub fn expectation(self) -> String {
        match self {
            Self::Bool => "true or false".into(),
            Self::Int(min, max) => format!("a whole number from {min} to {max}"),
            Self::Long(min) => format!("a whole number from {min}"),
            Self::Ratio => "a number from 0 to 1".into(),
            Self::OneOf(choices) => format!("one of {}", choices.join(", ")),
            Self::AnyOf(choices) => format!("a list out of {}", choices.join(", ")),
            Self::Replicas => "a list of partition:broker, or *".into(),
            Self::Text => "text, without quotes around it or a comment after it".into(),
            Self::Paths => "a list of paths, without quotes around it or a comment after it".into(),
            Self::Cpus => "a list of CPUs like 0-3,6".into(),
            Self::Listeners => "a list like PLAINTEXT://host:9092".into(),
            Self::Names => "a list of listener names".into(),
            Self::ProtocolMap => "a list like INTERNAL:PLAINTEXT".into(),
            Self::Ensemble => "a list like host1:2181,host2:2181/root".into(),
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::Bool => Kind::Boolean,
            Self::Int(..) => Kind::Int,
            Self::Long(_) => Kind::Long,
            Self::Ratio => Kind::Double,
            Self::AnyOf(_) | Self::Replicas => Kind::List,
            _ => Kind::String,
        }
    }
}

/// The entries of a comma-separated list.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub(super) fn before_comment(text: &str) -> &str {
    text.split_once('#').map_or(text, |(value, _comment)| value).trim()
}

/// Kafka would make quotes or a comment part of a directory's name, which nobody means.
fn is_plain(text: &str) -> bool {
    !text.starts_with(['"', '\''])
        && !text.contains(char::is_control)
        && !text.split_whitespace().any(|word| word.starts_with('#'))
}
