//! Changes a plan's formula: new nodes go after the old ones, and then take the place of one of them.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use crate::Result;
use crate::formula::{Builder, Formula, Id, Map, Node, Op, Output};
use crate::plan::{Plan, Step};

pub(super) struct Edit<'a> {
    pub plan: &'a Plan,
    pub f: Builder,
    steps: RefCell<BTreeMap<Id, Step>>,
}

/// A changed plan, and the nodes that it adds.
pub(super) struct Rewritten {
    pub plan: Plan,
    pub fresh: Vec<Id>,
    pub result: Id,
}

impl<'a> Edit<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, f: Builder::from(plan.formula.clone()), steps: RefCell::new(plan.steps.clone()) }
    }

    /// The formula with the nodes that have been added so far.
    pub fn formula(&self) -> Formula {
        self.f.formula_so_far()
    }

    pub fn copied(&self) -> Self {
        Self { plan: self.plan, f: Builder::from(self.formula()), steps: self.steps.clone() }
    }

    pub fn set_step(&self, id: Id, step: Step) -> Id {
        self.steps.borrow_mut().insert(id, step);
        id
    }

    /// Node `id` with other arguments, its step and its name.
    pub fn copy(&self, id: Id, args: Vec<Id>) -> Result<Id> {
        let copy = self.f.push(Node { args, ..self.f.node(id) })?;
        if let Some(label) = self.plan.formula.labels.get(&id) {
            self.f.label(copy, label);
        }
        Ok(self.set_step(copy, self.plan.step(id).clone()))
    }

    /// The function behind the views of `id`, and its arguments through the same views.
    pub fn open(&self, id: Id) -> Option<(Map, Vec<Id>)> {
        let node = self.f.node(id);
        match node.op {
            Op::Map(map) => Some((map, node.args)),
            Op::View(_) => {
                let (map, args) = self.open(node.args[0])?;
                let viewed = |arg: Id| match self.f.node(arg).op {
                    op @ Op::Constant(_) => {
                        let wider = self.f.push(Node { op, shape: node.shape.clone(), ..self.f.node(arg) });
                        wider.ok().map(|wider| self.set_step(wider, self.plan.step(arg).clone()))
                    }
                    _ => self.f.push(Node { args: vec![arg], integer: self.f.is_integer(arg), ..node.clone() }).ok(),
                };
                Some((map, args.into_iter().map(viewed).collect::<Option<_>>()?))
            }
            _ => None,
        }
    }

    /// The plan in which the users of the first node of each pair read the second, which has as many elements.
    pub fn redirected(self, pairs: &[(Id, Id)]) -> Plan {
        let reshaped = |&(old, new): &(Id, Id)| Some((old, self.f.reshape(new, &self.f.shape(old)).ok()?));
        let (moved, mut plan) = (pairs.iter().filter_map(reshaped).collect::<HashMap<_, _>>(), self.plan.clone());
        plan.formula = self.f.into_formula();
        let readers = plan.formula.nodes.iter_mut().flat_map(|node| &mut node.args);
        for id in readers.chain(plan.formula.outputs.iter_mut().map(|output| &mut output.node)) {
            *id = moved.get(id).copied().unwrap_or(*id);
        }
        compacted(&plan)
    }

    /// The plan in which every user of `old` reads `new`, which takes over its rounding and its name.
    pub fn replace(self, old: Id, new: Id, form: Option<&str>) -> Option<Rewritten> {
        let first_new = self.plan.formula.nodes.len();
        let new = self.f.reshape(new, &self.f.shape(old)).ok()?;
        let (mut formula, mut steps) = (self.f.into_formula(), self.steps.into_inner());
        let result = formula.behind_reshapes(new);
        if result >= first_new {
            steps.entry(result).or_default().round = self.plan.step(old).round;
            formula.labels.extend(self.plan.formula.labels.get(&old).map(|label| (result, label.clone())));
        }
        let readers = formula.nodes[..first_new].iter_mut().flat_map(|node| &mut node.args);
        readers
            .chain(formula.outputs.iter_mut().map(|output| &mut output.node))
            .filter(|id| **id == old)
            .for_each(|id| *id = new);
        let mut plan = self.plan.clone();
        (plan.formula, plan.steps) = (formula, steps);
        plan.forms.extend(form.map(String::from));
        let (plan, moved) = renumbered(&plan);
        let fresh = moved[first_new..].iter().flatten().copied().collect();
        Some(Rewritten { plan, fresh, result: moved[result]? })
    }
}

/// The plan without unused nodes, and with equal nodes that round alike shared.
pub(super) fn compacted(plan: &Plan) -> Plan {
    renumbered(plan).0
}

/// One plan with the first output of each of `parts`, which have the same inputs.
pub(super) fn joined(parts: &[Plan]) -> Plan {
    let mut whole = parts[0].clone();
    whole.formula.outputs.clear();
    for part in parts {
        let (first, output) = (whole.formula.nodes.len(), &part.formula.outputs[0]);
        let moved = |node: &Node| Node { args: node.args.iter().map(|arg| first + arg).collect(), ..node.clone() };
        whole.formula.nodes.extend(part.formula.nodes.iter().map(moved));
        whole.formula.labels.extend(part.formula.labels.iter().map(|(id, label)| (first + id, label.clone())));
        whole.steps.extend(part.steps.iter().map(|(id, step)| (first + id, step.clone())));
        whole.formula.outputs.push(Output { node: first + output.node, ..output.clone() });
    }
    compacted(&whole)
}

/// The plan without its products with 1, which change no bit and hide the steps around them.
pub(super) fn simplified(plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    let mut same: Vec<Id> = (0..plan.formula.nodes.len()).collect();
    for id in 0..same.len() {
        let nodes = &mut plan.formula.nodes;
        nodes[id].args.iter_mut().for_each(|arg| *arg = same[*arg]);
        if let (Op::Map(map @ (Map::Mul | Map::Div)), &[a, b]) = (&nodes[id].op, &nodes[id].args[..]) {
            let sides = [(a, b), (b, a)].into_iter().take(if *map == Map::Mul { 2 } else { 1 });
            let mut kept = sides.filter(|&(own, one)| nodes[one].constant() == Some(1.0) && !nodes[own].integer);
            same[id] = kept.next().map_or(id, |(own, _)| own);
        }
    }
    plan.formula.outputs.iter_mut().for_each(|output| output.node = same[output.node]);
    compacted(&plan)
}

fn renumbered(plan: &Plan) -> (Plan, Vec<Option<Id>>) {
    let old = &plan.formula;
    let mut formula = Formula { inputs: old.inputs.clone(), narrowest_cast: old.narrowest_cast, ..Formula::default() };
    let (mut moved, mut known) = (vec![None; old.nodes.len()], HashMap::new());
    let mut pending: Vec<Id> = old.roots().into_iter().rev().collect();
    while let Some(&id) = pending.last() {
        let node = &old.nodes[id];
        if let Some(&arg) = node.args.iter().find(|&&arg| moved[arg].is_none()) {
            pending.push(arg);
            continue;
        }
        let node = Node { args: node.args.iter().filter_map(|&arg| moved[arg]).collect(), ..node.clone() };
        let new = *known.entry((node.clone(), plan.step(id).clone())).or_insert_with(|| {
            formula.nodes.push(node);
            formula.nodes.len() - 1
        });
        let label = old.labels.get(&id).filter(|_| !matches!(formula.nodes[new].op, Op::View(_)));
        formula.labels.extend(label.map(|label| (new, label.clone())));
        moved[id] = Some(new);
        pending.pop();
    }
    let placed = |output: &Output| Some(Output { node: moved[output.node]?, choice: None, ..output.clone() });
    formula.outputs = old.outputs.iter().filter_map(placed).collect();
    let mut compact = Plan::accurate(formula);
    (compact.working, compact.forms, compact.lender) = (plan.working, plan.forms.clone(), plan.lender.clone());
    compact.steps =
        known.into_iter().filter(|((_, step), _)| *step != Step::default()).map(|((_, step), id)| (id, step)).collect();
    (compact, moved)
}
