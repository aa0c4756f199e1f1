//! Turns a command line written for one of Kafka's scripts into the one that clap expects.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::{Arg, Command};

/// Inserts the command that the program's name stands for in `scripts`, and gives a second dash to
/// long flags that have one, such as `-daemon`.
pub fn standardize(
    mut root: Command,
    scripts: &[(&str, &str)],
    words: impl IntoIterator<Item = OsString>,
) -> Vec<OsString> {
    root.build();
    let mut words = words.into_iter();
    let program = words.next().unwrap_or_default();
    let implied = implied_command(scripts, &program).map(OsString::from);
    let mut words = implied.into_iter().chain(words);

    let mut standard = vec![program];
    let mut command = &root;
    while let Some(word) = words.next() {
        if word == "--" {
            standard.push(word);
            break;
        }
        command = command.find_subcommand(&word).unwrap_or(command);
        let text = word.to_string_lossy();
        let Some(flag) = long_flag(command, &text) else {
            standard.push(word);
            continue;
        };
        let value_follows = flag.get_action().takes_values() && !text.contains('=');
        let mut spelled = OsString::from(if text.starts_with("--") { "" } else { "-" });
        spelled.push(&word);
        standard.push(spelled);
        if value_follows && flag.get_num_args().is_some_and(|count| count.min_values() > 0) {
            standard.extend(words.next());
        }
    }
    standard.extend(words);
    standard
}

fn implied_command<'a>(scripts: &[(&str, &'a str)], program: &OsStr) -> Option<&'a str> {
    let name = Path::new(program).file_name()?.to_str()?;
    let name = name.strip_suffix(".sh").unwrap_or(name);
    scripts.iter().find(|(script, _)| *script == name).map(|(_, command)| *command)
}

/// The flag that `word` names or abbreviates. A single letter is left to be a short flag.
fn long_flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    let name = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
    let name = name.split('=').next().filter(|name| name.len() > 1)?;
    let spellings = command.get_arguments().flat_map(|flag| {
        let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        longs.map(move |long| (long, flag))
    });
    let matches = spellings.filter(|(long, _)| long.starts_with(name));
    matches.min_by_key(|(long, _)| long.len()).map(|(_, flag)| flag)
}

#[cfg(test)]
mod tests {
    use clap::ArgAction;

    use super::*;

    fn standardized(line: &str) -> String {
        let serve = Command::new("serve")
            .arg(Arg::new("daemon").long("daemon").action(ArgAction::SetTrue))
            .arg(Arg::new("override").long("override").alias("set"));
        let root = Command::new("corelog").subcommand(serve);
        let scripts = [("kafka-server-start", "serve")];
        let words = standardize(root, &scripts, line.split(' ').map(OsString::from));
        words[1..].join(OsStr::new(" ")).into_string().unwrap()
    }

    #[test]
    fn a_script_name_selects_its_command_with_or_without_the_suffix() {
        assert_eq!(standardized("/opt/bin/kafka-server-start.sh file"), "serve file");
        assert_eq!(standardized("kafka-server-start file"), "serve file");
        assert_eq!(standardized("corelog serve file"), "serve file");
    }

    #[test]
    fn long_flags_may_have_a_single_dash() {
        assert_eq!(standardized("corelog serve -daemon -set=a -h"), "serve --daemon --set=a -h");
        assert_eq!(standardized("kafka-server-start -over a -dae"), "serve --over a --dae");
    }

    #[test]
    fn values_that_look_like_flags_are_left_alone() {
        assert_eq!(standardized("corelog serve -override -daemon"), "serve --override -daemon");
        assert_eq!(standardized("corelog serve -- -daemon"), "serve -- -daemon");
    }
}
