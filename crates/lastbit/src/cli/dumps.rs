//! `diff` on two dumps of msprobe, whose `dump.json` says what they hold.

use std::collections::HashMap;

use lastbit_core::{Result, ensure};

use super::matching::Side;
use super::options::Diff;
use crate::files::Hints;
use crate::files::msprobe::Dump;
use crate::files::statistics::Statistics;

pub struct Sides<'a> {
    pub actual: Side<'a>,
    pub expected: Side<'a>,
    /// The order of ACTUAL's tensors, in words.
    pub order: &'static str,
    /// Where a side is a dump without tensors: what is compared in their place, by name.
    pub statistics: Option<[HashMap<String, Statistics>; 2]>,
}

impl<'a> Sides<'a> {
    pub fn of_files(options: &'a Diff, hints: &Hints) -> Result<Self> {
        let (actual, expected) = (Side::read(&options.actual, hints)?, Side::read(&options.expected, hints)?);
        Ok(Self { actual, expected, order: "", statistics: None })
    }

    pub fn of_dumps(options: &'a Diff, hints: &Hints, [ours, theirs]: [Dump; 2]) -> Result<Self> {
        let only_statistics = !(ours.has_tensors() && theirs.has_tensors());
        ensure!(!only_statistics || options.truth.is_none(), "--truth needs tensors, and a dump has only statistics");
        let theirs = theirs.named_like(&ours);
        let statistics = only_statistics.then(|| [ours.statistics(), theirs.statistics()]);
        let side = |path: &'a std::path::Path, dump: Dump| {
            let contents = dump.contents(only_statistics, hints);
            let cause = contents.omitted.first().map_or(String::new(), |first| format!(": {}", first.cause));
            ensure!(!contents.tensors.is_empty(), "{}: none of the dump's tensors can be used{cause}", path.display());
            Ok(Side::of(path, contents))
        };
        let (actual, expected) = (side(&options.actual, ours)?, side(&options.expected, theirs)?);
        Ok(Self { actual, expected, order: "of execution", statistics })
    }

    /// Without `--first`. One framework's tensors are plain files of the same names, in any number of steps and ranks.
    pub fn read(options: &'a Diff, hints: &Hints) -> Result<Self> {
        match find(options) {
            Ok(Some([ours, theirs]))
                if !(ours.has_tensors() && theirs.has_tensors() && ours.is_named_like(&theirs)) =>
            {
                Self::of_dumps(options, hints, [ours, theirs])
            }
            Ok(_) => Self::of_files(options, hints),
            Err(cause) => Self::of_files(options, hints).map_err(|_| cause),
        }
    }
}

/// None unless both sides are dumps.
pub fn find(options: &Diff) -> Result<Option<[Dump; 2]>> {
    Ok(Dump::find(&options.actual)?.zip(Dump::find(&options.expected)?).map(<[Dump; 2]>::from))
}
