//! What probes can tell about a tree.
//!
//! Where terms can cancel, a huge `M` and `-M` among ones swallow every one that they meet before each other, so
//! the result counts the terms outside their lowest common node (FPRev, arXiv 2411.00442). Squares and
//! exponentials cannot cancel. There, two terms of under half an ulp move a large one only if they meet first.

use super::calls::{Calls, Carriers, Failure, Probe};
use super::site::{Response, Site};
use crate::numbers::format::binade;
use crate::numbers::random::Key;
use crate::{Format, Tensor};

/// `M` hides any count of ones even in float64, and its square fits float32.
pub(super) const HUGE: f64 = (1u64 << 50) as f64;
const ONE: f64 = 1.0 / (1u64 << 40) as f64;

/// In ulps of the large term: one of them is rounded away, and two together are not.
const SLIGHT: f64 = 0.375;

/// A root may hide the last bit of a sum, so several large terms are tried.
const LARGE: [f64; 8] = [1.0, 1.4375, 1.46875, 1.5, 1.03125, 1.0625, 1.75, 1.9375];

/// A term, and the others of a subtree that it is in.
pub(super) type Task = (usize, Vec<usize>);

/// The subtrees that a term meets on its way up, in that order.
pub(super) type Siblings = Vec<Vec<usize>>;

enum Method {
    /// With the output when no term is counted, and when all are.
    Counting { huge: f64, shown: [f64; 2] },
    /// With the output when the large term is not moved.
    Meeting { large: f64, slight: f64, unmoved: f64 },
}

pub(super) struct Questions<'c, 'a, 'k> {
    calls: &'c mut Calls<'a, 'k>,
    carriers: Carriers,
    background: Vec<Tensor>,
    method: Method,
}

fn cancelling(first: usize, second: usize, huge: f64) -> Probe {
    let third = (0..3).find(|&term| term != first && term != second).unwrap_or_default();
    Probe { values: vec![(first, huge), (second, -huge)], read_at: third }
}

impl<'c, 'a, 'k> Questions<'c, 'a, 'k> {
    pub fn new(calls: &'c mut Calls<'a, 'k>, carriers: Carriers) -> Result<Self, Failure> {
        let (site, format) = (calls.site, calls.site.format(carriers.side));
        let (input_for, zero): (Box<dyn Fn(f64) -> f64>, f64) = match site.response {
            Response::Power { gain, power } => (Box::new(move |term| (term / gain).powf(1.0 / power)), 0.0),
            Response::Exponential { gain } => (Box::new(move |term| term.ln() / gain), -80.0 / gain),
            Response::Linear { gain } => {
                let (huge, one) = (HUGE.min(binade(format.largest())), ONE.max(format.ulp(0.0)));
                let background = site.filled(carriers.side, one, 1.0);
                let inputs = calls.inputs(&carriers, &background, &[cancelling(0, 1, huge)])?;
                let shown =
                    |total| site.shown(&inputs, site.reader(carriers.lines[0], 2), total).ok_or(Failure::NoTree);
                let shown = [shown(0.0)?, shown(gain * one * site.terms as f64)?];
                return Ok(Self { calls, carriers, background, method: Method::Counting { huge, shown } });
            }
        };
        let background = site.filled(carriers.side, zero, 1.0);
        for large in LARGE {
            let (large, term) = match site.response {
                Response::Power { gain, power } => (large, gain * large.powf(power)),
                _ => (0.0, 1.0),
            };
            let slight = |times: f64| input_for(times * SLIGHT * site.working.ulp(term));
            let probes =
                [zero, slight(1.0), slight(2.0)].map(|x| Probe { values: vec![(0, large), (1, x)], read_at: 0 });
            if let [unmoved, by_one, by_two] = calls.run(&carriers, &background, &probes)?[..]
                && by_one == unmoved
                && (by_two - unmoved).abs() > 0.0
            {
                let method = Method::Meeting { large, slight: slight(1.0), unmoved };
                return Ok(Self { calls, carriers, background, method });
            }
        }
        Err(Failure::NoTree)
    }

    fn run(&mut self, probes: &[Probe]) -> Result<Vec<f64>, Failure> {
        self.calls.run(&self.carriers, &self.background, probes)
    }

    pub fn site(&self) -> &'a Site<'a> {
        self.calls.site
    }

    pub fn filled(&self, value: f64) -> Vec<Tensor> {
        self.site().filled(self.carriers.side, value, 1.0)
    }

    pub fn run_on(&mut self, background: &[Tensor], probes: &[Probe]) -> Result<Vec<f64>, Failure> {
        self.calls.run(&self.carriers, background, probes)
    }

    /// The calls that it takes to ask about each term a few times, if they can be paid for.
    pub fn calls_for_all(&self) -> Option<usize> {
        let probes = self.site().terms * if let Method::Counting { .. } = self.method { 3 } else { 16 };
        Some(probes / self.carriers.lines.len()).filter(|&calls| self.calls.can_afford(calls))
    }

    pub fn ordered(&mut self, tasks: &[Task]) -> Result<Vec<Siblings>, Failure> {
        match self.method {
            Method::Counting { .. } => self.counted(tasks),
            Method::Meeting { large, slight, unmoved } => self.sorted(tasks, [large, slight, unmoved]),
        }
    }

    /// For each task and other term, how many terms lie under their lowest common node.
    pub fn sizes(&mut self, tasks: &[Task]) -> Result<Vec<usize>, Failure> {
        let Method::Counting { huge, shown: [none, all] } = self.method else { return Ok(Vec::new()) };
        let pairs =
            tasks.iter().flat_map(|(pivot, others)| others.iter().map(|&other| cancelling(*pivot, other, huge)));
        let terms = self.calls.site.terms as f64;
        let size = |output: f64| {
            let size = terms - terms * (output - none) / (all - none);
            let is_whole = (size - size.round()).abs() < 0.25 && (2.0..=terms).contains(&size.round());
            is_whole.then_some(size.round() as usize).ok_or(Failure::NoTree)
        };
        self.run(&pairs.collect::<Vec<_>>())?.into_iter().map(size).collect()
    }

    fn counted(&mut self, tasks: &[Task]) -> Result<Vec<Siblings>, Failure> {
        let mut sizes = self.sizes(tasks)?.into_iter();
        let siblings = |(_, others): &Task| {
            let mut sized: Vec<(usize, usize)> =
                others.iter().map(|&other| (sizes.next().unwrap_or(0), other)).collect();
            sized.sort_unstable();
            let mut under = 1;
            let whole = |group: &[(usize, usize)]| {
                under += group.len();
                (group[0].0 == under).then(|| group.iter().map(|pair| pair.1).collect()).ok_or(Failure::NoTree)
            };
            sized.chunk_by(|a, b| a.0 == b.0).map(whole).collect()
        };
        tasks.iter().map(siblings).collect()
    }

    /// A quicksort of each task's terms by where they meet the pivot. Each round splits every open stretch.
    fn sorted(&mut self, tasks: &[Task], [large, slight, unmoved]: [f64; 3]) -> Result<Vec<Siblings>, Failure> {
        let meeting = |a, b, c| Probe { values: vec![(a, slight), (b, slight), (c, large)], read_at: c };
        let mut stretches: Vec<Vec<(bool, Vec<usize>)>> =
            tasks.iter().map(|task| vec![(true, task.1.clone())]).collect();
        for round in 0.. {
            let splitter = |terms: &[usize]| terms[Key::new(round).below(terms[0] as u64, terms.len())];
            let mut probes = Vec::new();
            for ((pivot, _), stretches) in tasks.iter().zip(&stretches) {
                for (_, terms) in stretches.iter().filter(|stretch| stretch.0) {
                    let by = splitter(terms);
                    let others = terms.iter().filter(|&&term| term != by);
                    probes.extend(others.flat_map(|&term| [meeting(*pivot, term, by), meeting(*pivot, by, term)]));
                }
            }
            if probes.is_empty() {
                break;
            }
            let outputs = self.run(&probes)?;
            let mut moves = outputs.chunks(2).map(|pair| [pair[0] != unmoved, pair[1] != unmoved]);
            for stretches in &mut stretches {
                for (is_open, terms) in std::mem::take(stretches) {
                    let (by, mut parts) =
                        (splitter(&terms), [(true, Vec::new()), (false, Vec::new()), (true, Vec::new())]);
                    for term in terms {
                        let part = match if is_open && term != by { moves.next() } else { None } {
                            Some([true, true]) => return Err(Failure::NoTree),
                            Some([true, false]) => 0,
                            Some([false, true]) => 2,
                            _ => 1,
                        };
                        parts[part].1.push(term);
                    }
                    stretches.extend(parts.into_iter().filter(|part| !part.1.is_empty()));
                }
            }
        }
        Ok(stretches.into_iter().map(|stretches| stretches.into_iter().map(|stretch| stretch.1).collect()).collect())
    }

    /// For each term and one of its sibling's, whether its product goes into their addition unrounded.
    pub fn fused(&mut self, pairs: &[(usize, usize)]) -> Result<Vec<bool>, Failure> {
        let (site, side) = (self.calls.site, self.carriers.side);
        if site.format(side) < Format::Float32 {
            return Ok(vec![true; pairs.len()]);
        }
        // The square of 1 + h loses its h^2 when it is rounded, and the other product takes the 1 away.
        let h = 2f64.powi(-(site.working.precision() + 1) / 2);
        let small = |x: f64| x * ONE;
        let probe = |&(term, other): &(usize, usize)| Probe {
            values: vec![(term, small(1.0 + h)), (other, small(-1.0))],
            read_at: term,
        };
        let plain = Probe { values: vec![(0, small(h / (1.0 + h)))], read_at: 0 };
        let probes: Vec<Probe> = [plain].into_iter().chain(pairs.iter().map(probe)).collect();
        let outputs = self.calls.run(&self.carriers, &site.filled(side, 0.0, 1.0 + h), &probes)?;
        Ok(outputs[1..].iter().map(|output| output / outputs[0] - 1.0 > h / 2.0).collect())
    }
}
