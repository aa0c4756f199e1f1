//! `corelog groups --list`.

use anyhow::Result;
use serde::Serialize;

use super::{Args, table};
use crate::client::Cluster;

const STATES: &[&str] = &[
    "PreparingRebalance",
    "CompletingRebalance",
    "Stable",
    "Dead",
    "Empty",
    "Assigning",
    "Reconciling",
];
const TYPES: &[&str] = &["Classic", "Consumer"];

pub fn state(text: &str) -> Result<&'static str, String> {
    one_of(STATES, text)
}

pub fn group_type(text: &str) -> Result<&'static str, String> {
    one_of(TYPES, text)
}

fn one_of(words: &[&'static str], text: &str) -> Result<&'static str, String> {
    let word = words.iter().find(|word| word.eq_ignore_ascii_case(text.trim()));
    word.copied().ok_or_else(|| format!("expected one of {}", words.join(", ")))
}

#[derive(Serialize)]
struct Row<'a> {
    group: &'a str,
    r#type: &'a str,
    state: &'a str,
}

pub async fn run(cluster: &Cluster, args: &Args) -> Result<()> {
    let states = args.state.as_deref().unwrap_or_default();
    let types = args.group_type.as_deref().unwrap_or_default();
    let groups = cluster.retry(|| cluster.groups(states)).await?;
    let rows = groups.iter().map(|(group, listing)| Row {
        group,
        // A broker that names no type has only one.
        r#type: match listing.group_type.as_str() {
            "" => TYPES[0],
            named => group_type(named).unwrap_or(named),
        },
        state: state(&listing.state).unwrap_or("Unknown"),
    });
    let rows: Vec<_> = rows.filter(|row| types.is_empty() || types.contains(&row.r#type)).collect();

    let shown = [true, args.group_type.is_some(), args.state.is_some()];
    Ok(args.format.print(&rows, |out, rows| {
        if shown == [true, false, false] {
            return rows.iter().try_for_each(|row| writeln!(out, "{}", row.group));
        }
        let width = rows.iter().map(|row| row.group.len()).fold(15, usize::max) + 10;
        let columns = table::only([("GROUP", width), ("TYPE", 20), ("STATE", 20)], shown);
        let cells = |row: &Row| [row.group, row.r#type, row.state].map(str::to_owned);
        table::write(out, &columns, rows.iter().map(|row| table::only(cells(row), shown)))
    })?)
}
