//! The error of a scatter whose indices rounding may change.

use super::or_zero;
use crate::arithmetic::ranks_in_doubt;
use crate::tensor::block::Span;

/// The range of a long stretch of updates is taken from whole groups of this many.
const GROUP: usize = 64;

/// In a full sort, nearly equal keys only swap their updates. Any other uncertain index may send its update anywhere.
pub(super) fn add_variances(size: usize, index: Span, updates: Span, add: &mut dyn FnMut(Option<usize>, f64)) {
    let (values, variances, doubts) = (updates.values(), updates.plane(1), index.plane(1));
    if doubts.iter().all(|&doubt| doubt == 0.0) {
        return;
    }
    // The least and the largest value, and the largest variance.
    let own: Vec<[f64; 3]> = values.iter().zip(variances).map(|(&value, &variance)| [value, value, variance]).collect();
    let join = |all: &[[f64; 3]]| all.iter().fold(all[0], |a, b| [a[0].min(b[0]), a[1].max(b[1]), a[2].max(b[2])]);
    let (groups, mut anywhere) = (own.chunks(GROUP).map(join).collect::<Vec<_>>(), 0.0);
    for at in (0..updates.len).filter(|&at| doubts[at] > 0.0) {
        let Some(reach) = ranks_in_doubt(doubts[at], size).filter(|_| updates.len == size) else {
            anywhere += or_zero(values[at] * values[at] / 4.0) + variances[at];
            continue;
        };
        let (first, last) = (at.saturating_sub(reach), (at + reach).min(updates.len - 1));
        let [least, largest, variance] =
            if reach < GROUP { join(&own[first..=last]) } else { join(&groups[first / GROUP..=last / GROUP]) };
        add(Some(at), or_zero((largest - values[at]).max(values[at] - least).powi(2) / 4.0) + variance);
    }
    if anywhere > 0.0 {
        add(None, anywhere);
    }
}
