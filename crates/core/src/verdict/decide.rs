//! The decision table: from the facts about one output of one run, to a verdict. It runs and computes nothing.

use super::Verdict;

/// How large an error is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Size {
    /// Within the tight budget.
    Tight,
    /// Within harmless rounding.
    Harmless,
    /// Within it, but more on average than kernels that round as the reference does.
    Full,
    /// Beyond it, by no more than another right form may be.
    Marginal,
    Beyond,
}

/// How far a form that predicts an error excuses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// Accepted at whatever it costs: TF32.
    Licensed,
    /// Rounding points that reproduce the error.
    Usual,
    /// A form whose budget fits the error's size.
    Fitted,
    /// A narrow accumulator that reproduces the error.
    Wasteful,
}

/// Each is worked out when a row first asks for it.
pub(super) trait Facts {
    fn has_truth(&self) -> bool;
    fn size(&self) -> Size;
    /// Whether the budget that the error is within would fail a wrong kernel.
    fn has_power(&self) -> bool;
    /// Whether an edit of the formula reproduces the error, in a way that no rounding could.
    fn is_an_edit(&self) -> bool;
    /// Whether the error stays under nudges, larger than a rounding that stays.
    fn lasts(&self) -> bool;
    /// The best form that predicts the error.
    fn form(&self) -> Option<Standing>;
    /// Whether the error behaves like rounding in other runs. None if no run can tell.
    fn is_noise(&self) -> Option<bool>;
    /// Whether it is rounding error of a form that is not known.
    fn is_lost_digits(&self) -> bool;
}

/// The rows of the table, then what only another run than the user's can show, and the passes by statistics.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Row {
    NoTruth,
    Edit,
    Lasting,
    LossyForm,
    NoPower,
    Tight,
    Harmless,
    RightForm,
    MarginalNoise,
    MarginalUnknown,
    LostDigits,
    Unexplained,
    Malformed,
    Unrepeatable,
    Stale,
    WiderUnknown,
    Quantised,
    Statistical,
}

type Test = fn(&dyn Facts) -> bool;

/// The largest error that passes where a form predicts it.
fn excused(standing: Standing, facts: &dyn Facts) -> Size {
    match standing {
        Standing::Licensed => Size::Beyond,
        Standing::Usual => Size::Marginal,
        Standing::Fitted if facts.size() == Size::Marginal && facts.is_noise() == Some(true) => Size::Marginal,
        Standing::Fitted => Size::Full,
        Standing::Wasteful => Size::Harmless,
    }
}

fn is_marginal_noise(facts: &dyn Facts) -> bool {
    facts.size() == Size::Marginal && facts.is_noise() == Some(true)
}

fn would_pass(facts: &dyn Facts) -> bool {
    facts.size() <= Size::Full || facts.form().is_some() || is_marginal_noise(facts)
}

/// The first row that holds decides.
const TABLE: [(Row, Test); 11] = [
    (Row::NoTruth, |f| !f.has_truth()),
    (Row::Edit, |f| f.size() > Size::Tight && f.is_an_edit()),
    (Row::Lasting, |f| f.size() > Size::Tight && f.lasts() && f.form().is_none()),
    (Row::LossyForm, |f| f.size() > Size::Harmless && f.form().is_some_and(|form| f.size() > excused(form, f))),
    (Row::NoPower, |f| would_pass(f) && !f.has_power()),
    (Row::Tight, |f| f.size() == Size::Tight),
    (Row::Harmless, |f| f.size() <= Size::Full),
    (Row::RightForm, |f| f.form().is_some()),
    (Row::MarginalNoise, is_marginal_noise),
    (Row::MarginalUnknown, |f| f.size() == Size::Marginal && f.is_noise().is_none()),
    (Row::LostDigits, |f| f.is_lost_digits()),
];

pub(super) fn decide(facts: &dyn Facts) -> Row {
    TABLE.iter().find(|(_, holds)| holds(facts)).map_or(Row::Unexplained, |(row, _)| *row)
}

impl Row {
    fn entry(self) -> (&'static str, Verdict) {
        match self {
            Self::NoTruth => ("no_truth", Verdict::Undecided),
            Self::Edit => ("edit", Verdict::Wrong),
            Self::Lasting => ("lasting", Verdict::Wrong),
            Self::LossyForm => ("lossy_form", Verdict::Lossy),
            Self::NoPower => ("no_power", Verdict::Undecided),
            Self::Tight => ("tight", Verdict::Sound),
            Self::Harmless => ("harmless", Verdict::Rounded),
            Self::RightForm => ("right_form", Verdict::Rounded),
            Self::MarginalNoise => ("marginal_noise", Verdict::Rounded),
            Self::MarginalUnknown => ("marginal_unknown", Verdict::Undecided),
            Self::LostDigits => ("lost_digits", Verdict::Lossy),
            Self::Unexplained => ("unexplained", Verdict::Wrong),
            Self::Malformed => ("malformed", Verdict::Wrong),
            Self::Unrepeatable => ("unrepeatable", Verdict::Wrong),
            Self::Stale => ("stale", Verdict::Wrong),
            Self::WiderUnknown => ("wider_unknown", Verdict::Undecided),
            Self::Quantised => ("quantised", Verdict::Rounded),
            Self::Statistical => ("statistical", Verdict::Rounded),
        }
    }

    pub fn name(self) -> &'static str {
        self.entry().0
    }

    pub fn verdict(self) -> Verdict {
        self.entry().1
    }

    pub(super) fn passes(self) -> bool {
        self.verdict() <= Verdict::Rounded
    }
}

#[cfg(test)]
mod tests {
    use super::Size::*;
    use super::Standing::*;
    use super::*;

    #[derive(Debug, Clone, Copy)]
    struct Given {
        truth: bool,
        size: Size,
        power: bool,
        edit: bool,
        lasts: bool,
        form: Option<Standing>,
        noise: Option<bool>,
        lost: bool,
    }

    impl Facts for Given {
        fn has_truth(&self) -> bool {
            self.truth
        }
        fn size(&self) -> Size {
            self.size
        }
        fn has_power(&self) -> bool {
            self.power
        }
        fn is_an_edit(&self) -> bool {
            self.edit
        }
        fn lasts(&self) -> bool {
            self.lasts
        }
        fn form(&self) -> Option<Standing> {
            self.form
        }
        fn is_noise(&self) -> Option<bool> {
            self.noise
        }
        fn is_lost_digits(&self) -> bool {
            self.lost
        }
    }

    const fn of(size: Size) -> Given {
        Given { truth: true, size, power: true, edit: false, lasts: false, form: None, noise: Some(true), lost: false }
    }

    const CASES: [(Given, Row); 22] = [
        (Given { truth: false, edit: true, ..of(Beyond) }, Row::NoTruth),
        (Given { edit: true, ..of(Harmless) }, Row::Edit),
        (Given { edit: true, form: Some(Wasteful), ..of(Beyond) }, Row::Edit),
        (Given { lasts: true, ..of(Harmless) }, Row::Lasting),
        (Given { lasts: true, power: false, ..of(Full) }, Row::Lasting),
        (Given { lasts: true, form: Some(Usual), ..of(Harmless) }, Row::Harmless),
        (Given { form: Some(Wasteful), ..of(Harmless) }, Row::Harmless),
        (Given { form: Some(Wasteful), ..of(Full) }, Row::LossyForm),
        (Given { form: Some(Usual), ..of(Marginal) }, Row::RightForm),
        (Given { form: Some(Usual), ..of(Beyond) }, Row::LossyForm),
        (Given { form: Some(Fitted), ..of(Marginal) }, Row::RightForm),
        (Given { form: Some(Fitted), noise: Some(false), ..of(Marginal) }, Row::LossyForm),
        (Given { form: Some(Licensed), ..of(Beyond) }, Row::RightForm),
        (Given { form: Some(Licensed), power: false, ..of(Beyond) }, Row::NoPower),
        (Given { power: false, ..of(Tight) }, Row::NoPower),
        (Given { power: false, ..of(Beyond) }, Row::Unexplained),
        (of(Tight), Row::Tight),
        (of(Full), Row::Harmless),
        (of(Marginal), Row::MarginalNoise),
        (Given { noise: None, ..of(Marginal) }, Row::MarginalUnknown),
        (Given { noise: Some(false), ..of(Marginal) }, Row::Unexplained),
        (Given { lost: true, ..of(Beyond) }, Row::LostDigits),
    ];

    fn every_case() -> Vec<Given> {
        let (forms, noises) =
            ([None, Some(Licensed), Some(Usual), Some(Fitted), Some(Wasteful)], [None, Some(false), Some(true)]);
        let mut cases = Vec::new();
        for (size, flags) in
            [Tight, Harmless, Full, Marginal, Beyond].into_iter().flat_map(|s| (0..32).map(move |f| (s, f)))
        {
            let [truth, power, edit, lasts, lost] = std::array::from_fn(|bit| flags >> bit & 1 == 1);
            for form in forms {
                cases.extend(noises.map(|noise| Given { truth, size, power, edit, lasts, form, noise, lost }));
            }
        }
        cases
    }

    #[test]
    fn each_row_decides_its_cases() {
        for (given, row) in CASES {
            assert_eq!(decide(&given), row, "{given:?}");
        }
        assert!(TABLE.iter().all(|(row, _)| CASES.iter().any(|case| case.1 == *row)));
    }

    #[test]
    fn the_manual_has_the_table() {
        let mut manual = include_str!("../../../../docs/verdicts.md").lines();
        for row in TABLE.iter().map(|entry| entry.0).chain([Row::Unexplained]) {
            let (start, end) = (format!("| `{}` |", row.name()), format!("| `{}` |", row.verdict().name()));
            assert!(manual.any(|line| line.starts_with(&start) && line.ends_with(&end)), "{row:?}");
        }
    }

    #[test]
    fn nothing_passes_without_truth_and_power_or_with_an_edit() {
        for given in every_case().into_iter().filter(|given| decide(given).passes()) {
            assert!(given.truth && given.power && (given.size == Tight || !given.edit), "{given:?}");
            assert!(given.size < Beyond || given.form == Some(Licensed), "{given:?}");
        }
    }

    #[test]
    fn a_larger_error_never_turns_a_failure_into_a_pass() {
        for given in every_case().into_iter().filter(|given| !decide(given).passes()) {
            let larger = [Harmless, Full, Marginal, Beyond].into_iter().filter(|size| *size > given.size);
            assert!(larger.into_iter().all(|size| !decide(&Given { size, ..given }).passes()), "{given:?}");
        }
    }
}
