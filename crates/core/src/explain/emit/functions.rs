//! A library's function, spelled out as its steps.

use crate::Result;
use crate::explain::edit::Edit;
use crate::formula::{Id, Map, Node, Op};
use crate::plan::functions::Recipe;
use crate::plan::{Plan, Step};

fn with_steps(plan: &Plan, id: Id, recipe: &Recipe) -> Result<Plan> {
    let (edit, call) = (Edit::new(plan), &plan.formula.nodes[id]);
    let mut moved = vec![0; recipe.result + 1];
    for (nth, node) in recipe.formula.ancestry(&[recipe.result]) {
        moved[nth] = match node.op {
            Op::Input(input) => call.args[input],
            _ => edit.f.copy(&Node { shape: call.shape.clone(), ..node.clone() }, &moved)?,
        };
        if recipe.is_unrounded(nth) {
            let fused = matches!(node.op, Op::Map(Map::Mul | Map::Square));
            edit.set_step(moved[nth], Step { fused, wide: !fused, ..Step::default() });
        }
    }
    Ok(edit.replace(id, moved[recipe.result], None).expect("a recipe keeps the shape").plan)
}

/// The plan with the steps of each function that has a recipe.
pub(super) fn spelled_out(plan: &Plan) -> Result<Plan> {
    let mut plan = plan.clone();
    loop {
        let recipe = |(&id, step): (&Id, &Step)| Some((id, step.library?.recipe(plan.formula.nodes[id].map()?)?));
        let Some((id, recipe)) = plan.steps.iter().find_map(recipe) else { return Ok(plan) };
        plan = with_steps(&plan, id, recipe)?;
    }
}
