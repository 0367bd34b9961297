//! Properties that hold across the arithmetics, on random formulas, inputs and plans.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::arithmetic::{Budget, Exact, Model, Simulated};
use crate::eval::{Demand, Evaluation, Windows};
use crate::formula::{Builder, Fold, Formula, Map, Op, Output};
use crate::numbers::random::Key;
use crate::plan::{Order, Plan, Summation};
use crate::verdict::{Problem, Verdict};
use crate::{DType, Draw, Result, Tensor};

const OPERATORS: usize = 9;

fn formula(operator: usize, dtype: DType, rows: usize, columns: usize) -> Result<Formula> {
    let f = Builder::default();
    let (x, w) = (f.input("x", dtype, &[rows, columns], false)?, f.input("w", dtype, &[rows, columns], false)?);
    let (mean, variance) = f.moments(x, &[1], 0.0)?;
    let rstd = f.rstd(variance, 1e-5)?;
    let y = match operator {
        0 => f.softmax(x, 1, false)?,
        1 => f.softmax(f.mul(x, w)?, 0, true)?,
        2 => f.normalize(x, mean, rstd, Some(w), None)?,
        3 => f.normalize_backward(w, [x, mean, rstd], None, &[1], &[0])?[0],
        4 => f.p_norm_backward(f.mean(w, &[1])?, x, f.p_norm(x, 2.3, &[1])?, 2.3, &[1])?,
        5 => f.mul(f.div(x, f.add(1.0, f.unary(Map::Exp, f.unary(Map::Neg, x)?)?)?)?, w)?,
        6 => f.map(Map::Max, &[f.matmul(x, f.swap_axes(w, 0, 1)?)?.into(), 0.0.into()])?,
        7 => f.scan(Fold::Sum, f.unary(Map::Tanh, x)?, 1)?,
        _ => f.sum(f.concat(&[f.mul(x, w)?, f.slice(x, 1, 0, 1, 2)?], 1)?, &[1])?,
    };
    f.finish(vec![Output::new("output", y, dtype)])
}

fn cases() -> impl Strategy<Value = (Formula, Vec<Tensor>, Key)> {
    let dtypes = prop::sample::select(&[DType::Float16, DType::BFloat16, DType::Float32][..]);
    (0..OPERATORS, dtypes, 1..12usize, 8..300usize, -2.0..2.0, any::<u64>()).prop_map(
        |(operator, dtype, rows, columns, mean, seed)| {
            let (key, shape) = (Key::new(seed), [rows, columns]);
            let inputs = vec![
                Draw::Normal { mean, deviation: 1.0 }.tensor(key, dtype, &shape),
                Draw::NORMAL.tensor(key.part(1), dtype, &shape),
            ];
            (formula(operator, dtype, rows, columns).unwrap(), inputs, key.part(2))
        },
    )
}

/// The formula followed by steps that move its elements about, with axes and directions at random.
fn rearranged(formula: &Formula, key: Key) -> Result<Formula> {
    let (f, mut y) = (Builder::from(formula.clone()), formula.roots()[0]);
    for step in (0..3).map(|step| key.part(step)) {
        let axis = step.below(0, 2);
        let size = f.shape(y)[axis];
        y = match step.below(1, 7) {
            0 => f.swap_axes(y, 0, 1)?,
            1 => f.slice(y, axis, size - 1, -1, size)?,
            2 => f.slice(y, axis, size / 3, 1, size - size / 3)?,
            3 => f.scan(Fold::Max, y, axis)?,
            4 => f.gather(y, axis, f.select(f.unary(Map::Sin, f.positions(&f.shape(y))?)?, axis, size, true)?)?,
            5 => f.scatter(y, axis, f.select(f.positions(&f.shape(y))?, axis, size, true)?, y, true)?,
            _ => f.concat(&[y, f.sum(y, &[axis])?], axis)?,
        };
    }
    f.finish(vec![Output::new("output", y, DType::Float32)])
}

/// Float32 sums in some order.
fn ordered(formula: &Formula, key: Key) -> Plan {
    let (plan, orders) = (Plan::accurate(formula.clone()), Order::usual(64));
    let how = Summation { accumulator: plan.working, order: orders[key.below(0, orders.len())] };
    plan.summing(how)
}

/// Without reruns, so that the budgets alone decide.
fn verdict(plan: &Plan, inputs: &[Tensor]) -> Verdict {
    Problem::new(Arc::new(plan.formula.clone()), inputs.to_vec())
        .unwrap()
        .judge(&plan.run(inputs).unwrap(), None)
        .verdict()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn wide_arithmetic_in_any_order_is_inside_the_tight_budget((formula, inputs, key) in cases()) {
        prop_assert_eq!(verdict(&ordered(&formula, key), &inputs), Verdict::Sound);
    }

    #[test]
    fn any_rounding_points_are_inside_the_loose_budget((formula, inputs, key) in cases()) {
        let is_chosen = |formula: &Formula, id: usize| formula.nodes[id].rounds() && key.below(1 + id as u64, 2) == 0;
        let plan = ordered(&formula, key).with_each(is_chosen, |step| step.round = Some(formula.storage()));
        prop_assert!(verdict(&plan, &inputs) <= Verdict::Rounded);
    }

    #[test]
    fn one_flipped_sign_is_outside_both((formula, inputs, _) in cases()) {
        let right = Plan::accurate(formula.clone()).run(&inputs).unwrap().remove(0);
        let largest = right.to_vec().into_iter().map(f64::abs).fold(0.0, f64::max);
        prop_assume!(largest > 0.0 && right.count() >= 8);
        let flipped = right.map(right.dtype(), |_, y| if y.abs() == largest { -y } else { y });
        let judgement = Problem::new(Arc::new(formula), inputs).unwrap().judge(&[flipped], None);
        prop_assert!(judgement.verdict() >= Verdict::Lossy);
    }

    #[test]
    fn a_budget_as_a_formula_has_the_variances_of_the_interpreter((formula, inputs, key) in cases()) {
        let formula = rearranged(&formula, key).unwrap();
        let (storage, roots) = (formula.storage(), formula.roots());
        for model in [Model::tight(storage), Model::harmless(storage), Model::everywhere(storage)] {
            let budget = Budget::new(&formula, model);
            let Ok(rewritten) = budget.as_formula(&roots) else {
                let has_no_formula = |op: &Op| matches!(op, Op::Scan { fold: Fold::Max, .. } | Op::Select { .. });
                prop_assert!(formula.nodes.iter().any(|node| has_no_formula(&node.op)));
                continue;
            };
            let variances = rewritten.truth(&inputs).unwrap()[1].to_vec();
            let expected = Evaluation::new(&formula, &inputs, budget, &roots).unwrap().whole(roots[0]);
            for (own, expected) in variances.iter().zip(expected.span().plane(1)) {
                prop_assert!(own == expected || (own / expected - 1.0).abs() < 1e-4, "{own:e} {expected:e}");
            }
        }
    }

    #[test]
    fn the_first_elements_need_no_more_than_their_demand((formula, inputs, key) in cases()) {
        let (plan, roots) = (ordered(&formula, key), formula.roots());
        let first: Vec<usize> = (0..=key.below(1, formula.nodes[roots[0]].count())).collect();
        let demand = Demand::of(&formula, [(roots[0], first.len())]);
        let part = Evaluation::partial(&formula, &inputs, Simulated(&plan), &roots, demand, |_, compute| compute().into());
        let whole = Evaluation::new(&formula, &inputs, Simulated(&plan), &roots);
        let [part, whole] = [part, whole].map(|evaluation| evaluation.unwrap().at(roots[0], &first));
        prop_assert_eq!(part.span().values(), whole.span().values());
    }

    #[test]
    fn windows_cover_a_node_once_and_have_its_values((formula, inputs, key) in cases()) {
        let formula = rearranged(&formula, key).unwrap();
        let root = formula.roots()[0];
        let whole = Evaluation::new(&formula, &inputs, Exact, &[root]).unwrap().whole(root);
        let sizes = Windows::from_small(&formula, root);
        let mut values = Vec::<f64>::new();
        for window in sizes[key.below(9, sizes.len())].all() {
            prop_assert_eq!(window.start, values.len());
            let part = Evaluation::window(&formula, &inputs, Exact, (root, window.clone())).unwrap();
            values.extend(part.at(root, &window.collect::<Vec<_>>()).span().values());
        }
        prop_assert_eq!(values.len(), whole.len());
        prop_assert!(values.iter().zip(whole.span().values()).all(|(a, b)| (a - b).abs() <= 1e-12 * (1.0 + b.abs())));
    }
}

#[test]
fn each_function_of_rounded_arguments_stays_inside_its_budget() {
    // These say that their argument has no error.
    let maps = Map::ALL.iter().filter(|map| ![Map::Settled, Map::Chosen].contains(map));
    for (&map, dtype) in maps.flat_map(|map| [DType::BFloat16, DType::Float32].map(|dtype| (map, dtype))) {
        let (f, shape) = (Builder::default(), [4000]);
        let argument = |name| f.mul(f.input(name, dtype, &shape, false).unwrap(), 1.1).unwrap().into();
        let y = f.map(map, &["a", "b", "c"].map(argument)[..map.arity()]).unwrap();
        let formula = f.finish(vec![Output::new("output", y, dtype)]).unwrap();
        let inputs = [0, 1, 2].map(|seed| Draw::NORMAL.tensor(Key::new(seed), dtype, &shape));
        let (storage, root) = (formula.storage(), formula.roots()[0]);

        let plan = Plan::accurate(formula.clone()).rounding_results(storage);
        let actual = Evaluation::new(&formula, &inputs, Simulated(&plan), &[root]).unwrap().whole(root);
        let budget = Budget::new(&formula, Model::everywhere(storage));
        let expected = Evaluation::new(&formula, &inputs, budget, &[root]).unwrap().whole(root);
        let elements = actual.span().values().iter().zip(expected.span().values()).zip(expected.span().plane(1));
        let finite = elements.filter(|((_, truth), variance)| truth.is_finite() && variance.is_finite());
        let scores: Vec<f64> = finite
            .map(|((y, truth), variance)| if y == truth { 0.0 } else { (y - truth).abs() / variance.sqrt() })
            .collect();
        let outside = scores.iter().filter(|z| z.is_nan() || **z > 6.0).count();
        assert!(scores.len() > 500 && outside == 0, "{map:?} in {dtype}: {outside} of {}", scores.len());
    }
}

#[test]
fn the_truth_does_not_depend_on_the_number_of_threads() {
    let inputs = [0, 1].map(|seed| Draw::NORMAL.tensor(Key::new(seed), DType::Float64, &[3, 150_000]));
    for operator in 0..OPERATORS {
        let formula = formula(operator, DType::Float64, 3, 150_000).unwrap();
        let truth = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| {
                Evaluation::new(&formula, &inputs, Exact, &formula.roots()).unwrap().whole(formula.roots()[0])
            })
        };
        assert!(truth(1).span().values() == truth(5).span().values(), "operator {operator}");
    }
}
