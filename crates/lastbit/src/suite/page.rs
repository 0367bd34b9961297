//! The audit's `report.html`: one file, with no script.

use quick_xml::escape::escape;

use super::summary::{Advice, Assertion, Counts, FINE, Function, LABELS, Site, Suite};
use crate::report::printable;

const MEANINGS: [&str; LABELS.len()] = [
    "The kernel computes something else than the test's reference; no rounding explains it.",
    "The mathematics is right, but digits are lost.",
    "Zeros would pass the assertion.",
    "A right kernel would fail the assertion on at least one seed in a hundred.",
    "There is no verdict on the kernel; the reason is given.",
    "The kernel is right, with 16-bit intermediates.",
    "The kernel is as good as float32 with one final rounding.",
];

const STYLE: &str = "
details { margin: 8px 0; }
summary { cursor: pointer; overflow-wrap: anywhere; }
summary .tag, header .tag, td .tag { margin-right: 8px; }
header p .tag { font-size: 17px; }
.tag.vacuous, .tag.flaky { color: var(--mark); }
td { overflow-wrap: anywhere; }
td:first-child { width: 20%; min-width: 130px; }
td:last-child { width: 24%; min-width: 150px; }
td + td small { white-space: normal; }
code { user-select: all; }
";

fn text(own: &str) -> String {
    escape(printable(own)).into_owned()
}

fn tags(counts: &Counts) -> String {
    counts.each().map(|(label, count)| format!("<span class=\"tag {label}\">{count} {label}</span> ")).collect()
}

fn row(case: &Assertion) -> String {
    let tag = |label: usize| format!("<span class=\"tag {0}\">{0}</span> ", LABELS[label]);
    let labels: String = case.labels().into_iter().map(tag).collect();
    let remarks: String =
        case.remarks().into_iter().chain(case.next()).map(|remark| format!("<br>{}", text(&remark))).collect();
    let one_run = case.one_run.iter().map(|why| format!("judged on this run alone: {why}"));
    let small = |line: String| format!("<small>{}</small>", text(&line));
    let details: String = case.details.iter().cloned().chain(one_run).map(small).collect();
    let suggested = case.suggested.as_ref().map(|own| format!("<code>{}</code>", text(own))).unwrap_or_default();
    let now = case.tolerance.as_ref().map(|now| small(format!("now {now}"))).unwrap_or_default();
    let (name, reason) = (text(case.case()), text(&case.reason));
    format!("<tr><td>{labels}<small>{name}</small><td>{reason}{remarks}{details}<td>{suggested}{now}\n")
}

fn site(site: &Site) -> String {
    let (worst, rows) = (&site.cases[0], site.cases.iter().map(row).collect::<String>());
    let rest = match site.counts.total - site.cases.len() {
        0 => String::new(),
        count => format!("<p class=\"muted\">And {count} more, none of them worse. audit.jsonl has all.</p>"),
    };
    let entry = |(now, advice): (&String, &Advice)| {
        let (cases, suggested) = (advice.cases, text(&advice.text()));
        format!("<p>In the {cases} cases with {}, right kernels meet <code>{suggested}</code></p>\n", text(now))
    };
    let advice: String = site.advice.iter().filter(|(_, advice)| advice.cases > 1).map(entry).collect();
    format!(
        "<pre><span class=\"muted\">{}:{}</span>  {}</pre>\n{advice}<div class=\"scroll\"><table>\
         <tr><th>Verdict and case<th>What was found<th>Right kernels meet\n{rows}</table></div>{rest}\n",
        text(&worst.file),
        worst.line,
        text(&worst.code)
    )
}

fn function((name, function): (&String, &Function)) -> String {
    let open = if function.worst().labels()[0] < FINE { " open" } else { "" };
    let (name, counts) = (text(name), tags(&function.counts));
    let sites: String = function.ranked().into_iter().map(site).collect();
    format!("<details class=\"card\"{open}><summary><h3>{name}</h3> {counts}</summary>\n{sites}</details>\n")
}

pub fn page(suite: &Suite) -> String {
    let entry = |(label, meaning)| format!("<dt class=\"tag {label}\">{label}<dd>{meaning}\n");
    let legend: String = LABELS.into_iter().zip(MEANINGS).map(entry).collect();
    let functions: String = suite.functions.iter().map(function).collect();
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>lastbit audit</title>\n\
         <style>\n{}{STYLE}</style>\n<main><header><p class=\"brand\">lastbit audit</p><h1>{}</h1><p>{}</p></header>\n\
         <aside><p>Each kernel is judged against the true result of its test's own reference, and each assertion by \
         what it lets through. The worst come first.</p><dl id=\"legend\">\n{legend}</dl></aside>\n{functions}</main>\n</html>\n",
        include_str!("../report/page/style.css"),
        suite.headline(),
        tags(&suite.counts)
    )
}
