//! `report.html`: one file that works offline. The records go in as JSON, and the page's script puts
//! them on the screen as text, a page of rows at a time.

use std::io::{Result, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::story::story;
use super::summary::{LABELS, Standing, urgency};
use super::{Summary, each_record, message, shell_command};
use crate::record::Record;

/// Of each urgency, this many cases get their details; the rest get a row.
const MAX_DETAILED: usize = 500;

pub fn write(file: impl Write, results: &Path, summary: &Summary) -> Result<()> {
    let mut page = Page::begin(file)?;
    each_record(results, |record| page.add(record))?;
    page.finish(summary)
}

struct Page<W> {
    file: W,
    detailed: [usize; 5],
}

impl<W: Write> Page<W> {
    fn begin(file: W) -> Result<Self> {
        let mut page = Self { file, detailed: [0; 5] };
        let (style, body) = (include_str!("page/style.css"), include_str!("page/body.html"));
        let head = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">";
        page.write(&format!("{head}\n<title>lastbit report</title>\n<style>\n{style}</style>\n{body}<script type=\"application/json\" id=\"data\">["))?;
        Ok(page)
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.file.write_all(text.as_bytes())
    }

    /// With `<` escaped, no text can end the script element.
    fn write_json(&mut self, value: &Value, after: &str) -> Result<()> {
        self.write(&(value.to_string().replace('<', "\\u003c") + after))
    }

    fn add(&mut self, record: &Record) -> Result<()> {
        let is_notable = record.needs_a_look() || record.has_answer();
        let rank = if is_notable { usize::from(urgency(record)) } else { self.detailed.len() };
        let details = self.detailed.get_mut(rank).filter(|count| **count < MAX_DETAILED).map(|count| {
            *count += 1;
            let lines: Vec<Vec<String>> = record.impls.values().map(|outcomes| message::details(outcomes, record.run.strict)).collect();
            let command = (!record.reproduce.is_empty()).then(|| shell_command(&record.reproduce));
            json!({"impls": record.impls, "pairs": record.pairs, "story": story(record), "lines": lines, "command": command,
                   "call": record.call, "invalid": record.invalid, "shrunk": record.shrunk, "audit": record.audit,
                   "source": record.module.as_ref().map(|_| &record.source)})
        });
        let cells: Vec<Value> = record
            .impls
            .iter()
            .map(|(name, o)| json!([name, o.label(), o.rule.as_ref().map(|rule| rule.passed)]))
            .collect();
        let mut row = json!([record.id, format!("{:.120}", record.call), rank, record.weak, cells, details]);
        row.as_array_mut().into_iter().for_each(|row| row.extend(record.module.iter().map(|module| json!(module))));
        self.write_json(&row, ",\n")
    }

    fn finish(mut self, summary: &Summary) -> Result<()> {
        let standing = |(name, standing): (&String, &Standing)| json!({"name": name, "counts": standing.counts, "worst": standing.worst});
        let head = json!({"status": summary.status(), "headline": summary.headline(), "remarks": summary.remarks(),
                          "first": summary.first.as_ref().map(|first| &first.id), "labels": LABELS, "names": summary.standings.keys().collect::<Vec<_>>(),
                          "standings": summary.ranked().into_iter().map(standing).collect::<Vec<_>>(),
                          "rule": summary.rule(), "rule_decides": summary.run.rule.is_some(),
                          "provenance": summary.provenance(), "command": shell_command(&summary.run.flags)});
        self.write_json(&head, "]</script>\n")?;
        self.write(&format!(
            "<script>\n{}{}{}</script>\n</html>\n",
            include_str!("page/charts.js"),
            include_str!("page/page.js"),
            include_str!("page/model.js")
        ))
    }
}
