//! The one table that gives every verdict. It runs and computes nothing.

use crate::verdict::facts::{Answer, Fact, Facts};

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Sound,
    Rounded,
    Undecided,
    Lossy,
    Wrong,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sound => "sound",
            Self::Rounded => "rounded",
            Self::Undecided => "undecided",
            Self::Lossy => "lossy",
            Self::Wrong => "wrong",
        }
    }
}

/// Declares `Row` and `TABLE`. A row holds if all the answers in any one of its brackets do.
macro_rules! table {
    ($($row:ident $name:literal $verdict:ident: $([$($fact:ident $answer:ident),*])|+;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Row { $($row),* }

        /// In the order of `Row`. The first row that holds decides.
        const TABLE: &[(Row, &str, Verdict, &[&[(Fact, Answer)]])] =
            &[$((Row::$row, $name, Verdict::$verdict, &[$(&[$((Fact::$fact, Answer::$answer)),*]),+])),*];
    };
}

table! {
    Malformed "malformed" Wrong: [Malformed Yes];
    NoTruth "no_truth" Undecided: [NoTruth Yes];
    KernelFault "kernel_fault" Wrong: [KernelFault Yes];
    ExactMiss "exact_miss" Wrong: [ExactMiss Yes];
    Edit "edit" Wrong: [Edit Yes];
    Lasting "lasting" Wrong: [Lasting Yes];
    LossyForm "lossy_form" Lossy: [CostlyForm Yes, RightMathematics Yes];
    LostDigits "lost_digits" Lossy: [Rounding No, LostDigits Yes, RightMathematics Yes];
    Systematic "systematic" Wrong: [Systematic Yes];
    UnprovedLoss "unproved_loss" Undecided: [CostlyForm Yes] | [Rounding No, LostDigits Yes];
    Unexplained "unexplained" Wrong: [Rounding No];
    MarginalUnknown "marginal_unknown" Undecided: [Rounding NotExamined, Tight No];
    Unrepeatable "unrepeatable" Wrong: [Unrepeatable Yes];
    Stale "stale" Wrong: [Stale Yes];
    EditInOtherRun "edit" Wrong: [EditInOtherRun Yes];
    LastingInOtherRun "lasting" Wrong: [LastingInOtherRun Yes];
    FailsOnZeros "unexplained" Wrong: [FailsOnZeros Yes];
    WiderUnknown "wider_unknown" Undecided: [OffWhenWider Yes];
    NoPower "no_power" Undecided: [Power No];
    NotProbed "not_probed" Undecided: [Rounding Yes, Probed NotExamined];
    Tight "tight" Sound: [Rounding Yes, Power Yes, Tight Yes];
    Harmless "harmless" Rounded: [Rounding Yes, Power Yes, Harmless Yes];
    RightForm "right_form" Rounded: [Rounding Yes, Power Yes, Form Yes];
    MarginalNoise "marginal_noise" Rounded: [Rounding Yes, Power Yes];
    Quantised "quantised" Rounded: [FitsScheme Yes, Power Yes];
    Statistical "statistical" Rounded: [FitsDistribution Yes, Power Yes];
    OtherStatistics "unexplained" Wrong: [FitsScheme No] | [FitsDistribution No];
    NoArithmetic "no_arithmetic" Sound: [NoArithmetic Yes];
    Shared "shared" Rounded: [SharedWithOriginal Yes];
    Rearranged "rearranged" Rounded: [Rearranged Yes];
    OtherWeights "weights" Wrong: [OtherWeights Yes];
    RoundedWeights "weights" Lossy: [RoundedWeights Yes];
    Overflow "overflow" Lossy: [Overflow Yes];
    NotFinite "not_finite" Wrong: [NotFinite Yes];
    Underflow "underflow" Lossy: [Underflow Yes];
    LostUpdates "lost_updates" Lossy: [LostUpdates Yes];
    OtherReduction "reduction" Wrong: [OtherReduction Yes];
    SameReduction "reduction" Rounded: [SameReduction Yes];
    OtherOrder "other_order" Rounded: [OtherOrder Yes];
    Leak "leak" Wrong: [Leak Yes];
    NotExamined "not_examined" Undecided: [];
}

pub fn decide(facts: &dyn Facts) -> Row {
    let holds = |all: &&[(Fact, Answer)]| all.iter().all(|&(fact, answer)| facts.answer(fact) == answer);
    TABLE.iter().find(|row| row.3.iter().any(holds)).map_or(Row::NotExamined, |row| row.0)
}

/// The row for a case of which only one thing is known.
pub fn decide_by(fact: Fact) -> Row {
    decide(&[(fact, Answer::Yes)])
}

impl Row {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    pub fn verdict(self) -> Verdict {
        TABLE[self as usize].2
    }

    pub fn passes(self) -> bool {
        self.verdict() <= Verdict::Rounded
    }
}

#[cfg(test)]
mod tests {
    use super::Answer::*;
    use super::*;

    struct Listed(Vec<(Fact, Answer)>);

    impl Facts for Listed {
        fn answer(&self, fact: Fact) -> Answer {
            self.0.iter().find(|known| known.0 == fact).map_or(NotExamined, |known| known.1)
        }
    }

    const PASS: [(Fact, Answer); 4] =
        [(Fact::Rounding, Yes), (Fact::Power, Yes), (Fact::Probed, Yes), (Fact::Tight, Yes)];

    fn pass_but(changes: &[(Fact, Answer)]) -> Row {
        decide(&Listed([changes, &PASS].concat()))
    }

    #[test]
    fn every_row_can_decide() {
        for (row, all) in TABLE.iter().flat_map(|row| row.3.iter().map(|all| (row.0, all))) {
            assert_eq!(decide(&Listed([all, &[(Fact::Probed, No)][..]].concat())), row);
        }
    }

    #[test]
    fn a_pass_needs_each_fact_that_it_rests_on() {
        assert_eq!(pass_but(&[]), Row::Tight);
        for fact in [Fact::Rounding, Fact::Power, Fact::Probed] {
            assert_eq!(pass_but(&[(fact, NotExamined)]).verdict(), Verdict::Undecided, "{fact:?}");
        }
        assert_eq!(decide(&[]).verdict(), Verdict::Undecided);
    }

    #[test]
    fn a_bug_fails_whatever_else_holds() {
        use Fact::*;
        for fact in [Edit, Lasting, Systematic, Unrepeatable, Stale, EditInOtherRun, LastingInOtherRun, FailsOnZeros] {
            assert_eq!(pass_but(&[(fact, Yes), (Power, No)]).verdict(), Verdict::Wrong, "{fact:?}");
        }
    }

    #[test]
    fn lost_digits_need_evidence_that_the_mathematics_is_right() {
        let with = |evidence| pass_but(&[(Fact::CostlyForm, Yes), (Fact::RightMathematics, evidence)]).verdict();
        assert_eq!([Yes, No, NotExamined].map(with), [Verdict::Lossy, Verdict::Undecided, Verdict::Undecided]);
    }

    #[test]
    fn the_manual_has_each_row() {
        let manual = include_str!("../../../../docs/method.md");
        for &(row, name, verdict, _) in TABLE {
            let has_it = |line: &str| {
                line.starts_with(&format!("| `{name}` |")) && line.contains(&format!("`{}`", verdict.name()))
            };
            assert!(manual.lines().any(has_it), "{row:?}");
        }
    }
}
