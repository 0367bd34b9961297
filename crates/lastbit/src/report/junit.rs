//! `junit.xml`: a test case for each case and implementation. It is written as it goes, so that a
//! run of any size needs no more memory.

use std::io::{self, Write};
use std::path::Path;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::story::story;
use super::summary::LABELS;
use super::{Summary, each_record, message, printable};
use crate::record::{Record, Status};

fn counts(summary: &Summary) -> [(&'static str, usize); 4] {
    let total = |labels: &[&str]| -> usize {
        let counts = summary.standings.values().flat_map(|standing| LABELS.iter().zip(standing.counts));
        counts.filter(|(label, _)| labels.contains(label)).map(|(_, count)| count).sum()
    };
    let (errors, skipped) = (total(&["error", "crashed", "timeout"]), total(&["skipped"]));
    let failures = summary.standings.values().map(|standing| standing.failing).sum::<usize>() - errors;
    // A line that cannot be read must not leave a build green.
    [
        ("tests", total(&LABELS)),
        ("failures", failures),
        ("errors", errors + summary.unread),
        ("skipped", skipped - summary.unread),
    ]
}

fn test_cases(xml: &mut Writer<impl Write>, record: &Record) -> io::Result<()> {
    for (name, outcomes) in &record.impls {
        let test = xml.create_element("testcase");
        let test = test.with_attributes([("classname", &printable(name)[..]), ("name", &printable(&record.id)[..])]);
        let element = match outcomes.status {
            Status::Skipped if record.invalid.is_none() => "skipped",
            Status::Done if record.fails(outcomes) => "failure",
            Status::Done => {
                test.write_empty()?;
                continue;
            }
            _ => "error",
        };
        let whole =
            printable(&[vec![message::message(outcomes, record.run.strict)], story(record)].concat().join("\n"));
        test.write_inner_content(|xml| {
            let element =
                xml.create_element(element).with_attribute(("message", whole.lines().next().unwrap_or_default()));
            element.write_text_content(BytesText::new(&whole)).map(drop)
        })?;
    }
    Ok(())
}

pub fn write(file: impl Write, results: &Path, summary: &Summary) -> io::Result<()> {
    let mut xml = Writer::new_with_indent(file, b' ', 1);
    let counts = counts(summary).map(|(name, count)| (name, count.to_string()));
    let attributes = || [("name", "lastbit")].into_iter().chain(counts.iter().map(|(name, count)| (*name, &count[..])));
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").with_attributes(attributes()).write_inner_content(|xml| {
        let suite = xml.create_element("testsuite").with_attributes(attributes());
        suite.write_inner_content(|xml| each_record(results, |record| test_cases(xml, record))).map(drop)
    })?;
    xml.get_mut().write_all(b"\n")
}
