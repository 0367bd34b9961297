//! What got worse and what got better between two runs.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::Path;

use console::style;
use lastbit_core::Result;

use super::{plural, printable};
use crate::record::{Record, Status};
use crate::sweep::store;

const MAX_LISTED: usize = 50;

/// Higher is worse. A skip says nothing about the kernel, so it has no rank.
fn rank(label: &str) -> Option<usize> {
    let ranks: [&[&str]; 5] =
        [&["sound"], &["rounded"], &["undecided"], &["lossy"], &["wrong", "error", "crashed", "timeout"]];
    ranks.iter().position(|labels| labels.contains(&label))
}

/// A case is known by its call where it has one, since lines move when a file is edited.
fn identity(record: &Record, source: &str, seen: &mut HashMap<String, usize>) -> String {
    let call =
        if record.call.is_empty() { record.id.clone() } else { format!("{source}\n{}\n{}", record.call, record.draw) };
    let repeats = seen.entry(call.clone()).or_default();
    *repeats += 1;
    format!("{call}\n{repeats}")
}

/// The text and the exit status.
pub fn compare(new: &Path, old: &Path) -> Result<(String, u8)> {
    let (mut before, mut seen, mut sources) = (HashMap::new(), HashMap::new(), HashSet::new());
    store::read(old, |record| {
        sources.insert(record.source.clone());
        let case = identity(&record, &record.source, &mut seen);
        before.extend(
            record
                .impls
                .iter()
                .map(|(name, outcomes)| ((case.clone(), name.clone()), (outcomes.label(), record.fails(outcomes)))),
        );
        Ok(())
    })?;
    let (mut worse, mut better, mut unjudged, mut unchanged, mut added) = (Vec::new(), Vec::new(), Vec::new(), 0, 0);
    seen.clear();
    let (mut cases, mut planned, mut broken) = (0, 0, Vec::new());
    store::read(new, |record| {
        (cases, planned) = (cases + 1, record.run.planned);
        // A source has folders only where its run had several files of that name.
        let mut endings = std::iter::successors(Some(&record.source[..]), |path| Some(path.split_once('/')?.1));
        let source = endings.find(|ending| sources.contains(*ending)).unwrap_or(&record.source);
        let case = identity(&record, source, &mut seen);
        for (name, outcomes) in &record.impls {
            let (label, fails) = (outcomes.label(), record.fails(outcomes));
            let Some((was, failed)) = before.remove(&(case.clone(), name.clone())) else {
                added += 1;
                if fails && outcomes.status != Status::Done {
                    broken.push(format!("{}  {name}: {label}", record.id));
                }
                continue;
            };
            let by_rule = record
                .run
                .rule
                .as_ref()
                .filter(|_| was == label)
                .map(|rule| format!(", and now {} {rule}", if fails { "fails" } else { "passes" }));
            let line = format!("{}  {name}: {was} -> {label}{}", record.id, by_rule.unwrap_or_default());
            match (rank(was), rank(label)) {
                (Some(_), None) => unjudged.push(line),
                (None, Some(_)) => {
                    if fails {
                        worse.push(line)
                    } else {
                        better.push(line)
                    }
                }
                (old, new) if (new, fails) > (old, failed) => worse.push(line),
                (old, new) if (new, fails) < (old, failed) => better.push(line),
                _ => unchanged += 1,
            }
        }
        Ok(())
    })?;
    let compared = worse.len() + better.len() + unjudged.len() + unchanged;
    lastbit_core::ensure!(compared > 0, "{} and {} share no case and implementation", new.display(), old.display());
    let (status, exit_status) = match () {
        _ if !worse.is_empty() || !broken.is_empty() => (style("FAIL").red(), 1),
        _ if cases < planned => (style("INCOMPLETE").yellow(), 2),
        _ => (style("PASS").green(), 0),
    };
    let mut text = format!(
        "{}  {} got worse, {} got better, and {unchanged} stayed.\n",
        status.bold(),
        plural(worse.len(), "result"),
        better.len()
    );
    if cases < planned {
        let _ = writeln!(text, "      {} never ran: the run was interrupted.", plural(planned - cases, "case"));
    }
    if added + before.len() > 0 {
        let _ = writeln!(text, "      {added} are only in the new run, and {} only in the baseline.", before.len());
    }
    for (title, lines) in [
        ("Worse", &worse),
        ("New, and without a result", &broken),
        ("Better", &better),
        ("No longer judged", &unjudged),
    ]
    .into_iter()
    .filter(|(_, lines)| !lines.is_empty())
    {
        let _ = writeln!(text, "\n{title}:");
        text.extend(lines.iter().take(MAX_LISTED).map(|line| format!("  {}\n", printable(line))));
        text.extend((lines.len() > MAX_LISTED).then(|| format!("  and {} more\n", lines.len() - MAX_LISTED)));
    }
    Ok((text, exit_status))
}
