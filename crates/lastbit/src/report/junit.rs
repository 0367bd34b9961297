//! `junit.xml`: a test case for each case and implementation. It is written as it goes, so that a
//! run of any size needs no more memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use lastbit_core::Result;

use super::story::story;
use super::summary::LABELS;
use super::{Summary, message, printable};
use crate::record::{Record, Status};
use crate::text::in_file;

fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub struct Suite {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Suite {
    pub fn create(path: &Path, summary: &Summary) -> Result<Self> {
        let total = |labels: &[&str]| -> usize {
            summary
                .standings
                .values()
                .flat_map(|standing| LABELS.iter().zip(standing.counts))
                .filter(|(label, _)| labels.contains(label))
                .map(|(_, count)| count)
                .sum()
        };
        let (tests, errors, skipped) = (total(&LABELS), total(&["error", "crashed", "timeout"]), total(&["skipped"]));
        let failures = summary.standings.values().map(|standing| standing.failing).sum::<usize>() - errors;
        // A line that cannot be read must not leave a build green.
        let (errors, skipped) = (errors + summary.unread, skipped - summary.unread);
        let counts =
            format!(r#"name="lastbit" tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}""#);
        let mut suite = Self { path: path.into(), file: BufWriter::new(in_file(path, File::create(path))?) };
        suite
            .write(&format!(
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n<testsuite {counts}>\n"
            ))
            .map(|()| suite)
    }

    fn write(&mut self, text: &str) -> Result<()> {
        in_file(&self.path, self.file.write_all(text.as_bytes()))
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        for (name, outcomes) in &record.impls {
            let element = match outcomes.status {
                Status::Skipped if record.invalid.is_none() => Some("skipped"),
                Status::Done => record.fails(outcomes).then_some("failure"),
                _ => Some("error"),
            };
            let body = element.map(|element| {
                let whole =
                    [message::message(outcomes)].into_iter().chain(story(record)).collect::<Vec<_>>().join("\n");
                format!(
                    r#"<{element} message="{}">{}</{element}>"#,
                    escaped(whole.lines().next().unwrap_or_default()),
                    escaped(&whole)
                )
            });
            self.write(&format!(
                "<testcase classname=\"{}\" name=\"{}\">{}</testcase>\n",
                escaped(name),
                escaped(&record.id),
                body.unwrap_or_default()
            ))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.write("</testsuite>\n</testsuites>\n")?;
        in_file(&self.path, self.file.flush())
    }
}
