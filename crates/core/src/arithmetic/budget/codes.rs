//! How errors reach a quantiser's codes. A code is exact, unless rounding can move a value across a boundary.

use super::MAX_DEVIATIONS;
use crate::formula::Map;

/// Whether [`add_jumps`] says how errors pass through a function.
pub(super) fn makes_codes(map: Map) -> bool {
    matches!(map, Map::Quantize(_) | Map::Encode(_) | Map::Decode(_) | Map::And | Map::Or | Map::Xor | Map::ShiftRight)
}

/// Adds the variance that one argument's error gives a code. A jump that does happen scores a `z` of 2, as it
/// does in the argument. So the uncertainty does not grow through shifts and masks.
pub(super) fn add_jumps(
    map: Map,
    (which, incoming, is_whole): (usize, &[f64], bool),
    args: &[&[f64]; 4],
    variance: &mut [f64],
    [moved, image, near, far]: [&mut [f64]; 4],
) {
    let (x, y) = (args[which], args[map.arity()]);
    if incoming.iter().all(|&variance| variance == 0.0) {
        return;
    }
    for (deviations, largest) in [(2.0, &mut *near), (MAX_DEVIATIONS, &mut *far)] {
        largest.fill(0.0);
        for direction in [1.0, -1.0] {
            for (at, moved) in moved.iter_mut().enumerate() {
                let step = deviations * incoming[at].sqrt();
                *moved = x[at] + direction * if is_whole && step > 0.0 { step.round().max(1.0) } else { step };
            }
            let mut shifted = *args;
            shifted[which] = moved;
            map.values(&shifted, image);
            largest.iter_mut().zip(&*image).zip(y).for_each(|((most, image), y)| *most = most.max((image - y).abs()));
        }
    }
    for at in (0..x.len()).filter(|&at| incoming[at] > 0.0 && y[at].is_finite()) {
        let mut deviation = (near[at] / 2.0).max(far[at] / if near[at] > 0.0 { MAX_DEVIATIONS } else { 2.0 });
        if map == Map::And {
            // A bit mask is periodic: an error of whole periods is invisible at these points, but a smaller one is not.
            let mask = args[1 - which][at] as i64;
            let reaches_mask = mask != 0 && 2.0 * incoming[at].sqrt() >= f64::from(mask.trailing_zeros()).exp2();
            let most = if mask > 0 { mask as f64 / 2.0 } else { f64::INFINITY };
            deviation = if reaches_mask { deviation.max(incoming[at].sqrt().min(most)) } else { deviation };
        }
        variance[at] += if incoming[at].is_finite() { deviation * deviation } else { f64::INFINITY };
    }
}
