//! The audit at the end of pytest's output.

use super::summary::{FINE, Function, LABELS, Site, Suite};
use crate::record::Verdict;
use crate::report::{plural, printable};

/// Without `-v`, this many test functions are shown, and this many assertions of each.
const MAX_FUNCTIONS: usize = 12;
const MAX_SITES: usize = 3;
/// The fewest test functions that are shown, even if nothing is amiss in them.
const MIN_FUNCTIONS: usize = 5;

fn site_lines(site: &Site) -> Vec<String> {
    let worst = &site.cases[0];
    let labels: Vec<&str> = worst.labels().into_iter().map(|label| LABELS[label]).collect();
    let alike = site.counts.labels[worst.labels()[0]];
    let cases = match site.counts.total {
        1 => worst.case().into(),
        total => format!("in {alike} of {total} cases, such as {}", worst.case()),
    };
    let runs = if worst.one_run.is_some() && worst.verdict != Verdict::Undecided { " (one run)" } else { "" };
    let mut lines = vec![format!("  line {}: {}{runs} {cases}", worst.line, labels.join(", ")).trim_end().to_string()];
    let reason = (worst.verdict > Verdict::Rounded || !worst.held).then(|| worst.reason.clone());
    let advice = worst.tolerance.as_ref().and_then(|now| {
        let advice = site.advice.get(now)?;
        let cases = if advice.cases > 1 { format!(" in {} cases", advice.cases) } else { String::new() };
        Some(format!("right kernels meet {} (now {now}{cases})", advice.text()))
    });
    let said = reason.into_iter().chain(worst.remarks()).chain(advice).chain(worst.next());
    lines.extend(said.map(|line| format!("    {line}")));
    lines
}

fn function_lines(name: &str, function: &Function, is_verbose: bool) -> Vec<String> {
    let sites = function.ranked();
    let notable = sites.iter().filter(|site| site.cases[0].labels()[0] < FINE).count();
    let shown = if is_verbose { sites.len() } else { notable.clamp(1, MAX_SITES) };
    let rest = (notable > shown).then(|| format!("  and {} more", notable - shown));
    [name.into()].into_iter().chain(sites[..shown].iter().flat_map(|site| site_lines(site))).chain(rest).collect()
}

pub fn summary(suite: &Suite, is_verbose: bool) -> String {
    let count = suite.functions.len();
    let notable = suite.functions.values().filter(|function| function.worst().labels()[0] < FINE).count();
    let shown = if is_verbose { count } else { notable.clamp(MIN_FUNCTIONS, MAX_FUNCTIONS).min(count) };
    let functions = suite.functions.iter().take(shown);
    let mut lines: Vec<String> = functions.flat_map(|(name, own)| function_lines(name, own, is_verbose)).collect();
    if shown < count {
        lines.push(format!("and {}; -v shows all", plural(count - shown, "more test function")));
    }
    lines.push(if count == 0 { suite.headline() } else { format!("{}: {}", suite.headline(), suite.counts.text()) });
    if suite.one_run > 0 {
        lines.push(format!("{} of the verdicts rest on the test's own inputs alone", suite.one_run));
    }
    printable(&lines.join("\n"))
}
