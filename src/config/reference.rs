//! Keeps the reference tables of `docs/configuration.md` equal to the tables in the code.

use std::{env, fs};

use super::table::{SETTINGS, Setting, Treatment};
use super::unused::{Accepts, IGNORED, UNSUPPORTED};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
const COMMAND: &str = "`UPDATE_DOCS=1 cargo test config::reference`";

#[test]
fn the_reference_page_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let marker = format!("<!-- The rest is written by {COMMAND}. -->\n");
    let (prose, tables) = page.split_once(&marker).expect("the page has its marker");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, format!("{prose}{marker}{}", reference())).unwrap();
    } else {
        assert!(tables == reference(), "docs/configuration.md is stale; run {COMMAND}");
    }
}

fn reference() -> String {
    let synonyms = "The broker's names set the default for all topics, and the first one set wins.";
    [
        section(
            "Broker settings",
            "",
            &["Setting", "Default", "Values", "Meaning"],
            rows(false, Treatment::Honoured),
        ),
        section(
            "Topic settings",
            &format!("{synonyms} An unknown setting\nor a bad value is refused, when a topic is created and when it is altered."),
            &["Setting", "On the broker", "Default", "Values", "Meaning"],
            rows(true, Treatment::Honoured),
        ),
        section(
            "Ignored topic settings",
            "These are checked and reported back, but change nothing.",
            &["Setting", "On the broker", "Default", "Values", "Why"],
            rows(true, Treatment::Ignored),
        ),
        section(
            "Ignored broker settings",
            "A `*` stands for any rest, unless this page lists the name elsewhere.",
            &["Settings", "Why"],
            IGNORED.iter().map(|it| vec![code(it.names.split_whitespace()), it.reason.into()]),
        ),
        section("Refused settings", "", &["Setting", "Accepted", "Otherwise"], refused()),
    ]
    .concat()
}

fn rows(of_topics: bool, treatment: Treatment) -> impl Iterator<Item = Vec<String>> {
    let wanted = move |it: &&Setting| it.topic_name.is_some() == of_topics;
    SETTINGS.iter().filter(wanted).filter(move |it| it.treatment == treatment).map(|setting| {
        let mut row = Vec::from_iter(setting.topic_name.map(|name| code([name])));
        row.push(code(setting.broker_names.iter().copied()));
        row.push(code(setting.default.filter(|default| !default.is_empty())));
        let values = setting.format.expectation().replace(" to 2147483647", "");
        row.push(values.split(", without").next().unwrap().replace("a whole number ", ""));
        row.push(setting.documentation.into());
        row
    })
}

fn refused() -> impl Iterator<Item = Vec<String>> {
    let fixed = SETTINGS.iter().filter(|it| it.treatment == Treatment::DefaultOnly).map(|it| {
        let accepted = it.default.map_or("empty".into(), |default| code([default]));
        vec![code([it.name()]), accepted, it.documentation.into()]
    });
    fixed.chain(UNSUPPORTED.iter().flat_map(|group| {
        group.settings.iter().map(|(name, accepts)| {
            let accepted = match accepts {
                Accepts::Nothing => "empty".into(),
                Accepts::Only(value) => code([*value]),
                Accepts::OneEntry => "one entry".into(),
            };
            vec![code([*name]), accepted, group.advice.into()]
        })
    }))
}

fn section(
    title: &str,
    introduction: &str,
    columns: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let head = format!("## {title}\n\n{introduction}");
    let (names, rule) = (columns.join(" | "), "---|".repeat(columns.len()));
    let rows: Vec<_> = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
    format!("\n{}\n\n| {names} |\n|{rule}\n{}", head.trim_end(), rows.concat())
}

fn code<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
