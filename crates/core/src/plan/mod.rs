//! A rounding plan: a formula, and for each node how a kernel rounds it. Plain data, saved as JSON.

pub(crate) mod functions;
pub(crate) mod library;
pub(crate) mod order;
pub(crate) mod tree;
pub(crate) mod units;
pub(crate) mod welford;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use crate::formula::{Formula, Id, Map, Op};
use crate::plan::functions::Library;
pub use crate::plan::library::Lender;
pub use crate::plan::order::{Finish, Order};
use crate::plan::tree::Trees;
use crate::plan::units::OnUnit;
use crate::plan::welford::Welford;
use crate::{Error, Format, Result, ensure};

/// Plans are stored by users. A change to their JSON needs a new version and a migration.
const VERSION: u64 = 3;

/// The most terms that all the trees of a stored plan may have together.
const MAX_TREE_TERMS: usize = 1 << 28;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Summation {
    pub accumulator: Format,
    pub order: Order,
}

/// What a matrix unit does to the factors of a product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Narrowing {
    Round(Format),
    Truncate(Format),
}

impl Narrowing {
    pub(crate) fn apply(self, x: f64) -> f64 {
        match self {
            Self::Truncate(format) if x.is_finite() => (x / format.ulp(x)).trunc() * format.ulp(x),
            Self::Round(format) | Self::Truncate(format) => format.round(x),
        }
    }
}

/// A sum of wide partial sums, each added in turn to a narrow total.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tiles {
    pub terms: usize,
    pub total: Format,
    /// Each partial sum is rounded before it is added.
    pub rounded: bool,
}

impl Tiles {
    pub fn add(self, total: f64, tile: f64) -> f64 {
        self.total.round(total + if self.rounded { self.total.round(tile) } else { tile })
    }
}

/// A library function's result, moved by some units in its last place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Displacement {
    pub units: i32,
    /// The units are absolute: quarters of the last place of a result just under 1.
    pub coarse: bool,
}

impl Displacement {
    pub fn apply(self, format: Format, x: f64) -> f64 {
        // Below a power of two the units are finer, so each step is taken from the side that it goes to.
        let step = |x: f64, _| if self.units < 0 { x - format.ulp(x.next_down()) } else { x + format.ulp(x.next_up()) };
        match self.coarse {
            _ if !x.is_finite() => x,
            true => format.round(x + f64::from(self.units) * format.ulp(0.5) / 4.0),
            false => (0..self.units.abs()).fold(x, step),
        }
    }
}

/// How near a plan came to the kernel that it was found for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fit {
    pub matched: f64,
    /// The library function that is in the way, and the outputs that it misses, each in a sentence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library: Option<String>,
}

/// How one node departs from plain arithmetic in the plan's working format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round: Option<Format>,
    /// That rounding is toward zero. Only a verdict tries this, so no stored plan has it.
    #[serde(skip)]
    pub(crate) truncates: bool,
    /// Only the running total of a sum is narrow. No stored plan has this either.
    #[serde(skip)]
    pub(crate) tiles: Option<Tiles>,
    /// A product that goes into its addition unrounded.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fused: bool,
    /// A result or a constant that stays in float64.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) wide: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum: Option<Summation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub factors: Option<Narrowing>,
    /// These take the place of the order in `sum`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) trees: Option<Arc<Trees>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) unit: Option<OnUnit>,
    /// The node is then no sum of its terms, but a moment of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) welford: Option<Welford>,
    /// The library whose function this is. Without one, it is correctly rounded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) library: Option<Library>,
    /// The framework whose own function this is, such as "torch" or "torch:cuda:0".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) borrowed: Option<String>,
    /// Only the search for a library function tries this.
    #[serde(skip)]
    pub(crate) displaced: Option<Displacement>,
}

impl Step {
    /// A sum that is added one by one.
    pub(crate) fn in_turn(accumulator: Format) -> Self {
        Self { sum: Some(Summation { accumulator, order: Order::Sequential }), ..Self::default() }
    }

    fn validate(&self, formula: &Formula, id: Id, working: Format) -> Result<()> {
        let node = &formula.nodes[id];
        if let Some(library) = self.library {
            ensure!(node.map().is_some_and(|map| library.has(map, working)), "{library} has no such function");
        }
        let is_possible = self.sum.is_none_or(|sum| sum.order.is_possible());
        ensure!(is_possible, "it sums in an impossible number of lanes, or in empty blocks");
        if let Some(trees) = &self.trees {
            ensure!(node.is_sum() && matches!(node.op, Op::Reduce { .. } | Op::Contract), "only a sum has trees");
            trees.validate(formula.terms(id))?;
        }
        let is_library = matches!(node.op, Op::Map(map) if map.varies_by_library() && map.arity() == 1);
        ensure!(self.borrowed.is_none() || is_library, "only a library function can be borrowed");
        let has_terms = self.trees.is_some() && node.op != Op::Contract;
        ensure!(self.welford.is_none() || has_terms, "Welford's update needs a reduction with trees");
        ensure!(self.unit.is_none() || node.op == Op::Contract, "only a matrix product runs on a matrix unit");
        self.unit.map_or(Ok(()), |unit| unit.validate())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    version: u64,
    /// The format of arithmetic between the rounding points.
    pub(crate) working: Format,
    pub(crate) steps: BTreeMap<Id, Step>,
    /// The alternative forms that were applied to the reference's formula, in words.
    #[serde(default)]
    pub(crate) forms: Vec<String>,
    pub(crate) formula: Formula,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fit: Option<Fit>,
    #[serde(skip)]
    pub(crate) lender: Lender,
}

impl Plan {
    /// The longest stored plan.
    pub const MAX_BYTES: usize = 64 << 20;

    /// Float32 arithmetic (float64 for a float64 formula), exact sums, and one final rounding.
    pub fn accurate(formula: Formula) -> Self {
        let working = formula.storage().max(Format::Float32);
        Self {
            version: VERSION,
            working,
            steps: BTreeMap::new(),
            forms: Vec::new(),
            formula,
            fit: None,
            lender: Lender::default(),
        }
    }

    pub(crate) fn step(&self, id: Id) -> &Step {
        static PLAIN: LazyLock<Step> = LazyLock::new(Step::default);
        self.steps.get(&id).unwrap_or(&PLAIN)
    }

    pub(crate) fn with(mut self, id: Id, change: impl FnOnce(&mut Step)) -> Self {
        let mut step = self.step(id).clone();
        change(&mut step);
        if step == Step::default() {
            self.steps.remove(&id);
        } else {
            self.steps.insert(id, step);
        }
        self
    }

    /// Changes the step of each node that `chosen` picks.
    pub(crate) fn with_each(self, chosen: impl Fn(&Formula, Id) -> bool, change: impl Fn(&mut Step)) -> Self {
        let ids: Vec<Id> = (0..self.formula.nodes.len()).filter(|&id| chosen(&self.formula, id)).collect();
        ids.into_iter().fold(self, |plan, id| plan.with(id, &change))
    }

    /// Rounds every result, as eager PyTorch does. A mean is one operation there, so its sum stays wide.
    pub(crate) fn rounding_results(self, format: Format) -> Self {
        let formula = &self.formula;
        let means = formula.nodes.iter().filter(|node| node.op == Op::Map(Map::Div)).filter(|node| {
            let divisor = &formula.nodes[node.args[1]];
            divisor.integer || divisor.constant().is_some()
        });
        let inside_a_mean: Vec<Id> =
            means.map(|node| formula.behind_views(node.args[0])).filter(|&id| formula.nodes[id].is_sum()).collect();
        self.with_each(
            |formula, id| formula.nodes[id].rounds() && !inside_a_mean.contains(&id),
            |step| step.round = Some(format),
        )
    }

    pub(crate) fn summing(self, how: Summation) -> Self {
        self.with_each(
            |formula, id| formula.nodes[id].is_sum() && formula.nodes[id].rounds(),
            |step| step.sum = Some(how),
        )
    }

    pub fn formula(&self) -> &Formula {
        &self.formula
    }

    pub fn lent_by(self, lender: Lender) -> Self {
        Self { lender, ..self }
    }

    /// Fails unless each borrowed function can be called.
    pub fn check_borrowed(&self) -> Result<()> {
        self.steps.iter().try_for_each(|(&id, step)| match (&step.borrowed, &self.formula.nodes[id].op) {
            (Some(framework), &Op::Map(map)) => self.lender.values(framework, map, self.working, &[0.5]).map(drop),
            _ => Ok(()),
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a plan holds nothing that JSON cannot")
    }

    pub fn from_json(text: &str) -> Result<Self> {
        ensure!(text.len() <= Self::MAX_BYTES, TooLarge: "the plan is longer than {} MiB", Self::MAX_BYTES >> 20);
        let refuse = |cause: serde_json::Error| Error::Invalid(format!("not a rounding plan: {cause}"));
        let mut value: serde_json::Value = serde_json::from_str(text).map_err(refuse)?;
        if value["version"] == 1 {
            crate::formula::name_formats(&mut value["formula"]);
        }
        // Version 3 only adds kinds of steps.
        if value["version"] == 1 || value["version"] == 2 {
            value["version"] = VERSION.into();
        }
        let version = &value["version"];
        ensure!(*version == VERSION, "this release reads plans up to version {VERSION}, not {version}");
        let plan: Self = serde_json::from_value(value).map_err(refuse)?;
        plan.formula.validate()?;
        let trees = plan.steps.values().flat_map(|step| &step.trees).flat_map(|trees| &trees.trees);
        let terms = trees.map(tree::Tree::terms).fold(0, usize::saturating_add);
        ensure!(terms <= MAX_TREE_TERMS, TooLarge: "the plan's trees have more than {MAX_TREE_TERMS} terms");
        for (&id, step) in &plan.steps {
            ensure!(id < plan.formula.nodes.len(), "the plan has a step for node {id}, which its formula lacks");
            step.validate(&plan.formula, id, plan.working)
                .map_err(|cause| Error::Invalid(format!("the plan's step for node {id}: {cause}")))?;
        }
        Ok(plan)
    }
}
