//! The lines of `audit.jsonl`, gathered by test function and by assertion.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;

use indexmap::IndexMap;
use lastbit_core::numbers::Short;
use lastbit_core::{Error, Result};
use serde::Deserialize;

use crate::record::Verdict;
use crate::report::next_steps::step;
use crate::report::plural;
use crate::text::in_file;

/// Of one assertion in the source, this many cases are kept: the worst.
const MAX_CASES: usize = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Flag {
    Vacuous,
    Flaky,
}

/// One assertion, as one test made it. `docs/audit.md` describes the fields.
#[derive(Debug, Clone, Deserialize)]
pub struct Assertion {
    pub test: String,
    pub file: String,
    pub line: usize,
    pub code: String,
    pub verdict: Verdict,
    pub flags: Vec<Flag>,
    pub reason: String,
    pub kernel: Option<String>,
    pub details: Vec<String>,
    /// Why it is undecided.
    #[serde(default)]
    pub cause: Option<String>,
    /// What to do about the verdict.
    #[serde(default)]
    pub next_step: Option<String>,
    pub held: bool,
    pub one_run: Option<String>,
    pub resolution: Option<f64>,
    pub scale_passed: Option<f64>,
    pub failure_chance: Option<f64>,
    pub tolerance: Option<String>,
    pub suggested: Option<String>,
    pub limits: Vec<Limit>,
}

/// One number of a suggested tolerance.
#[derive(Debug, Clone, Deserialize)]
pub struct Limit {
    /// What stands before it, such as `atol=` or `> `.
    prefix: String,
    value: f64,
    /// A result passes above it, as a cosine does.
    is_minimum: bool,
}

/// What right kernels meet in all the cases of an assertion that have one tolerance now.
#[derive(Debug, Default)]
pub struct Advice {
    pub cases: usize,
    limits: Vec<Limit>,
}

impl Advice {
    fn add(&mut self, limits: &[Limit]) {
        self.cases += 1;
        for limit in limits {
            match self.limits.iter_mut().find(|own| own.prefix == limit.prefix) {
                Some(own) if (limit.value < own.value) == limit.is_minimum => own.value = limit.value,
                Some(_) => {}
                None => self.limits.push(limit.clone()),
            }
        }
    }

    pub fn text(&self) -> String {
        self.limits.iter().map(|own| format!("{}{}", own.prefix, Short(own.value, 10))).collect::<Vec<_>>().join(", ")
    }
}

/// From worst to best.
pub const LABELS: [&str; 7] = ["wrong", "lossy", "vacuous", "flaky", "undecided", "rounded", "sound"];
const FLAGS: Range<usize> = 2..4;
/// The labels before this one need a look.
pub const FINE: usize = 4;

fn share(value: f64) -> String {
    if value >= 1e-4 { format!("{}%", Short(100.0 * value, 2)) } else { Short(value, 1).to_string() }
}

impl Assertion {
    /// Its places in `LABELS`, in order.
    pub fn labels(&self) -> Vec<usize> {
        let verdict = match self.verdict {
            Verdict::Wrong => 0,
            Verdict::Lossy => 1,
            Verdict::Undecided => 4,
            Verdict::Rounded => 5,
            Verdict::Sound => 6,
        };
        let mut labels: Vec<usize> =
            self.flags.iter().map(|&flag| FLAGS.start + flag as usize).chain([verdict]).collect();
        labels.sort_unstable();
        labels
    }

    /// The worst comes first. Among the right ones, that is the one which lets the most through.
    fn rank(&self) -> (Vec<usize>, bool, Reverse<u64>) {
        let labels = self.labels().into_iter().map(|label| label.min(FINE + 1)).collect();
        (labels, self.held, Reverse(self.scale_passed.unwrap_or(0.0).to_bits()))
    }

    /// Whether it compares a tensor with itself, so that no tolerance matters.
    fn is_aliased(&self) -> bool {
        self.cause.as_deref() == Some("aliased")
    }

    /// A parametrised test's own part of the name.
    pub fn case(&self) -> &str {
        self.test.find('[').map_or("", |start| &self.test[start..])
    }

    /// What there is to say of the assertion itself, beside the verdict on the kernel.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if !self.held {
            remarks.push("the assertion failed in this run".into());
        }
        let accused = self.kernel.as_ref().filter(|_| self.verdict >= Verdict::Lossy);
        remarks.extend(accused.map(|kernel| format!("the kernel is {kernel}")));
        if self.is_aliased() {
            remarks.push("any values would pass".into());
        } else if self.flags.contains(&Flag::Vacuous) {
            remarks.push("zeros would pass".into());
        } else if let Some(passed) = self.scale_passed.filter(|passed| *passed > 0.0 && self.held) {
            let own = self.resolution.filter(|own| (f64::MIN_POSITIVE..passed).contains(own));
            let own = own.map(|own| format!("; lastbit would see {}", share(own))).unwrap_or_default();
            remarks.push(match passed >= 1.0 {
                true => format!("passes an error of 100% or more in the scale{own}"),
                false => format!("passes an error of {} in the scale{own}", share(passed)),
            });
        }
        if let Some(chance) = self.failure_chance.filter(|_| self.flags.contains(&Flag::Flaky)) {
            remarks.push(format!("a right kernel fails on about {}% of seeds", Short(100.0 * chance, 1)));
        }
        remarks
    }

    /// What to do: about the kernel if it is at fault, else about the assertion.
    pub fn next(&self) -> Option<String> {
        let label = self.labels()[0];
        let step = if FLAGS.contains(&label) && !self.is_aliased() {
            step("other", LABELS[label])
        } else {
            self.next_step.as_deref()
        };
        step.map(|step| format!("next: {step}"))
    }
}

/// How many assertions have each label.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub total: usize,
    pub labels: [usize; LABELS.len()],
}

impl Counts {
    fn add(&mut self, assertion: &Assertion) {
        self.total += 1;
        assertion.labels().into_iter().for_each(|label| self.labels[label] += 1);
    }

    pub fn each(&self) -> impl Iterator<Item = (&'static str, usize)> {
        LABELS.into_iter().zip(self.labels).filter(|&(_, count)| count > 0)
    }

    pub fn text(&self) -> String {
        let list = |are_flags: bool| {
            let own = self.each().filter(|(label, _)| LABELS[FLAGS].contains(label) == are_flags);
            own.map(|(label, count)| format!("{count} {label}")).collect::<Vec<_>>().join(", ")
        };
        let flags = list(true);
        if flags.is_empty() { list(false) } else { format!("{}; of these, {flags}", list(false)) }
    }
}

/// One assertion in the source.
#[derive(Debug, Default)]
pub struct Site {
    pub counts: Counts,
    /// Worst first, and never empty.
    pub cases: Vec<Assertion>,
    /// By the present tolerance.
    pub advice: BTreeMap<String, Advice>,
}

#[derive(Debug, Default)]
pub struct Function {
    pub counts: Counts,
    pub sites: BTreeMap<(String, usize), Site>,
}

impl Function {
    /// Worst first.
    pub fn ranked(&self) -> Vec<&Site> {
        let mut sites: Vec<&Site> = self.sites.values().collect();
        sites.sort_by_cached_key(|site| site.cases[0].rank());
        sites
    }

    pub fn worst(&self) -> &Assertion {
        &self.ranked()[0].cases[0]
    }
}

#[derive(Debug, Default)]
pub struct Suite {
    pub counts: Counts,
    /// Those that were judged on the test's own run alone.
    pub one_run: usize,
    /// Worst first.
    pub functions: IndexMap<String, Function>,
}

impl Suite {
    pub fn read(lines: &Path) -> Result<Self> {
        let mut suite = Self::default();
        for line in BufReader::new(in_file(lines, File::open(lines))?).lines() {
            let assertion = serde_json::from_str(&in_file(lines, line)?);
            suite.add(assertion.map_err(|cause| Error::Invalid(format!("{}: {cause}", lines.display())))?);
        }
        suite.functions.sort_by_cached_key(|name, function| (function.worst().rank(), name.clone()));
        Ok(suite)
    }

    fn add(&mut self, assertion: Assertion) {
        let name = &assertion.test[..assertion.test.len() - assertion.case().len()];
        let function = self.functions.entry(name.into()).or_default();
        let site = function.sites.entry((assertion.file.clone(), assertion.line)).or_default();
        [&mut self.counts, &mut function.counts, &mut site.counts].into_iter().for_each(|own| own.add(&assertion));
        self.one_run += usize::from(assertion.one_run.is_some() && assertion.verdict != Verdict::Undecided);
        if let Some(now) = assertion.tolerance.clone().filter(|_| !assertion.limits.is_empty()) {
            site.advice.entry(now).or_default().add(&assertion.limits);
        }
        let key = |own: &Assertion| (own.rank(), own.test.clone());
        let place = site.cases.partition_point(|own| key(own) <= key(&assertion));
        site.cases.insert(place, assertion);
        site.cases.truncate(MAX_CASES);
    }

    pub fn headline(&self) -> String {
        let (assertions, functions) = (self.counts.total, self.functions.len());
        match assertions {
            0 => "no assertion on two tensors was seen".into(),
            _ => format!("{} in {}", plural(assertions, "assertion"), plural(functions, "test function")),
        }
    }
}
