//! A few hundred numbers that let a report draw an output's errors.

use std::collections::BTreeMap;

use crate::verdict::limits::z_limit;
use crate::verdict::measure::{Measure, Sample};

#[derive(Debug, Clone, PartialEq)]
pub struct Picture {
    /// Of a sample of elements, how many have an error of at most 1/2, 1, 2, 4, ... ulps. The last
    /// bin holds all that is larger.
    pub ulp_histogram: Vec<usize>,
    /// For each power of two among the true values: it, the largest error, and the error allowed there.
    pub bands: Vec<[f64; 3]>,
    /// The output as rows and columns, coarsened: each cell's largest error over what is allowed.
    pub map: Vec<Vec<f64>>,
    /// The map's rows cover the axes before this one.
    pub map_split: usize,
}

const BINS: usize = 14;
const MAP_ROWS: usize = 12;
const MAP_COLUMNS: usize = 32;

pub fn picture(measure: &Measure, shape: &[usize]) -> Picture {
    let (limit, allowance) = (z_limit(measure.score.count), measure.allowance);
    let mut ulp_histogram = vec![0; BINS];
    for sample in &measure.spread {
        let ulp = allowance.format.map_or(1.0, |format| format.ulp(sample.truth));
        let ulps = if allowance.excess(sample.actual, sample.truth) == 0.0 { 0.0 } else { sample.error().abs() / ulp };
        ulp_histogram[(0..BINS - 1).find(|&bin| ulps <= f64::from(1 << bin) / 2.0).unwrap_or(BINS - 1)] += 1;
    }

    let samples = || measure.spread.iter().chain(&measure.offenders);
    let allowed = |sample: &Sample| allowance.half_ulp(sample.actual, sample.truth) + limit * sample.deviation;
    let overrun = |sample: &Sample| {
        if sample.error().is_finite() { sample.error().abs() / allowed(sample).max(1e-300) } else { sample.z }
    };
    let mut worst_by_size: BTreeMap<i32, &Sample> = BTreeMap::new();
    for sample in samples().filter(|s| s.error().is_finite() && s.truth != 0.0 && allowed(s).is_finite()) {
        let worst = worst_by_size.entry(sample.truth.abs().log2().floor() as i32).or_insert(sample);
        *worst = if overrun(sample) > overrun(worst) { sample } else { *worst };
    }
    let band =
        |(&exponent, sample): (&i32, &&Sample)| [f64::from(exponent).exp2(), sample.error().abs(), allowed(sample)];
    let bands = worst_by_size.iter().skip(worst_by_size.len().saturating_sub(24)).map(band).collect();

    // Split the axes where the two sides come out most alike.
    let count = measure.score.count.max(1);
    let columns_at = |split: usize| shape[split..].iter().product::<usize>().max(1);
    let map_split =
        (0..=shape.len()).min_by_key(|&split| columns_at(split).max(count / columns_at(split))).unwrap_or(0);
    let (height, width) = (count / columns_at(map_split), columns_at(map_split));
    let (rows, columns) = (height.min(MAP_ROWS), width.min(MAP_COLUMNS));
    let mut map = vec![vec![0f64; columns]; rows];
    for sample in samples() {
        let cell = &mut map[sample.index / width * rows / height][sample.index % width * columns / width];
        *cell = cell.max(overrun(sample).min(1e6));
    }
    Picture { ulp_histogram, bands, map, map_split }
}
