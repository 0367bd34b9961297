//! A quick budget as a formula of its own, which any executor can run.

use std::marker::PhantomData;

use super::columns::Terms;
use super::maps::Call;
use super::weighted::Weight;
use super::{Budget, codes, sum_variance, too_close};
use crate::formula::real::{Flag, Real, Term};
use crate::formula::{Builder, Fold, Formula, Id, Map, Node, Op, Output};
use crate::{DType, Result, bail};

struct Rewrite<'a> {
    budget: &'a Budget<'a>,
    f: &'a Builder,
    /// For each node so far, its variance if it can have one.
    variances: Vec<Option<Term<'a>>>,
}

impl Budget<'_> {
    /// The formula whose outputs are the truth and the variance of each root in turn. It fails for what only the
    /// interpreter follows: signed samples, doubt about indices and codes, factorizations and running products.
    pub fn as_formula(&self, roots: &[Id]) -> Result<Formula> {
        crate::ensure!(!self.model.has_samples(), "signed samples have no formula");
        let f = Builder::from(self.formula.clone());
        let mut rewrite = Rewrite { budget: self, f: &f, variances: vec![None; self.formula.nodes.len()] };
        for (id, node) in self.formula.ancestry(roots).filter(|(id, _)| self.inexact[*id]) {
            rewrite.variances[id] = Some(rewrite.variance(id, node)?);
        }
        let mut outputs = Vec::new();
        for &root in roots {
            outputs.push(Output::new("truth", root, DType::Float64));
            outputs.push(Output::new("variance", rewrite.variance_node(root)?, DType::Float64));
        }
        f.finish(outputs)
    }
}

impl<'a> Rewrite<'a> {
    fn value(&self, id: Id) -> Term<'a> {
        self.budget.formula.nodes[id].constant().map_or(Term::Node(self.f, id), Term::Number)
    }

    fn term(&self, id: Result<Id>) -> Result<Term<'a>> {
        Ok(Term::Node(self.f, id?))
    }

    /// A term as a node with the shape of `like`.
    fn node(&self, term: Term, like: Id) -> Result<Id> {
        match term {
            Term::Node(_, id) => Ok(id),
            Term::Number(number) => self.f.constant(number, &self.f.shape(like), false),
        }
    }

    fn variance_of(&self, id: Id) -> Term<'a> {
        self.variances[id].unwrap_or(0.0.into())
    }

    fn variance_node(&self, id: Id) -> Result<Id> {
        self.node(self.variance_of(id), id)
    }

    /// What a node does to `of` each argument. Its indices stay.
    fn applied(&self, node: &Node, of: impl Fn(Id) -> Term<'a>) -> Result<Term<'a>> {
        let has_indices = matches!(node.op, Op::Gather { .. } | Op::Scatter { .. });
        let of_arg =
            |(nth, &arg): (usize, &Id)| if has_indices && nth == 1 { Ok(arg) } else { self.node(of(arg), arg) };
        let args = node.args.iter().enumerate().map(of_arg).collect::<Result<_>>()?;
        self.term(self.f.push(Node { args, integer: false, ..node.clone() }))
    }

    fn variance(&self, id: Id, node: &Node) -> Result<Term<'a>> {
        let (budget, moved) = (self.budget, || self.applied(node, |arg| self.variance_of(arg)));
        match node.op {
            Op::Input(_) | Op::Constant(_) => Ok(budget.traits[id].rounding.of_finite(self.value(id))),
            Op::Map(map) if !(codes::makes_codes(map) || matches!(map, Map::Special(_))) => {
                let values = [0, 1, 2, 3].map(|nth| self.value(node.args.get(nth).copied().unwrap_or(id)));
                let variance =
                    |nth: usize| self.variances[*node.args.get(nth)?].filter(|_| budget.passes_error(id, nth));
                let (call, columns) =
                    (Call { id, map, values, variances: [0, 1, 2].map(variance) }, &mut Terms(PhantomData));
                let own = budget.own_error(columns, call);
                Ok(budget.with_passed_errors(columns, call, own).0)
            }
            Op::Gather { .. } | Op::Scatter { .. } if budget.inexact[node.args[1]] => {
                bail!("indices in doubt have no formula")
            }
            // Of several writes to one place, only the interpreter lets any win.
            Op::View(_) | Op::Splice { .. } | Op::Gather { .. } | Op::Scatter { add: false, .. } => moved(),
            Op::Contract => self.of_product(id, node),
            Op::Reduce { fold: Fold::Max | Fold::Min, axis } => self.of_extreme(id, node.args[0], axis),
            _ if node.is_sum() => self.of_sum(id, node, moved()?),
            _ => bail!("the budget of this step has no formula"),
        }
    }

    fn of_sum(&self, id: Id, node: &Node, inherited: Term<'a>) -> Result<Term<'a>> {
        let (total, length) = (self.value(id), self.budget.formula.terms(id));
        let squares = self.applied(node, |arg| self.value(arg) * self.value(arg))?;
        let own = |length, count| self.budget.error_of_sum(id, length, [count, total, squares], 0.0);
        let own = match node.op {
            Op::Reduce { .. } => own(length, (length as f64).into()),
            Op::Scan { .. } => own(length, self.applied(node, |_| 1.0.into())?),
            // A scatter's sums differ in length, and exact zeros do not count.
            _ => {
                let count =
                    self.applied(node, |arg| !(self.value(arg).equals(0.0) & self.variance_of(arg).equals(0.0)))?;
                count.is_at_most(super::sums::SHORT_SUM as f64).pick(own(1, count), own(usize::MAX, count))
            }
        };
        Ok(sum_variance(total, inherited, own))
    }

    /// The variance of the extreme term, or of a less exact one that may take its place.
    fn of_extreme(&self, id: Id, arg: Id, axis: usize) -> Result<Term<'a>> {
        let (f, terms, variances) = (self.f, self.value(arg), self.variance_of(arg));
        let spread = |id: Id| self.term(f.expand(id, &f.shape(arg)));
        let largest = |term: Term| f.reduce(Fold::Max, self.node(term, arg)?, &[axis]);
        let best = spread(id)?;
        let own = spread(largest(terms.equals(best).pick(variances, 0.0))?)?;
        let with_rivals = largest(too_close(best, terms, own, variances).pick(variances, 0.0).at_least(own));
        Ok(self.value(id).is_finite().pick(self.term(with_rivals)?, 0.0))
    }

    fn of_product(&self, id: Id, node: &Node) -> Result<Term<'a>> {
        let product = |weights: [Weight; 2]| {
            let of = |nth: usize| {
                let arg = node.args[nth];
                self.node(weights[nth].of(self.value(arg), self.variance_of(arg)), arg)
            };
            self.term(self.f.matmul(of(0)?, of(1)?))
        };
        let total_of = |all: &[[Weight; 2]]| all.iter().try_fold(Term::from(0.0), |sum, &own| Ok(sum + product(own)?));
        if let Some(folded) = self.budget.folded(id) {
            let weights: Vec<_> = folded.products.into_iter().flatten().collect();
            return Ok(folded.variance(self.value(id), total_of(&weights)?));
        }
        let inherited = total_of(&[[Weight::VARIANCE, Weight::SQUARE], [Weight::SQUARE, Weight::VARIANCE]])?;
        let totals = [self.value(id), product([Weight::SQUARE; 2])?, product([Weight::Size; 2])?];
        Ok(self.budget.product_rule(id).by_all_totals(totals, inherited))
    }
}
