//! Reductions, scans and maps with the kernel's own function. That function takes whole blocks of lanes at once.
//!
//! Both fold by a tree, as a GPU does across its threads. A GPU's tree depends on its layout, so the last bits may differ.

use crate::Result;
use crate::ops::movement::{interleave, strided};
use crate::value::Value;

/// Takes its arguments and their number of lanes.
type Function<'f> = &'f mut dyn FnMut(Vec<Value>, usize) -> Result<Vec<Value>>;

/// Positions `first..first + count` along the axis of each block.
fn parts(
    values: &[Value],
    [outer, size, inner]: [usize; 3],
    first: usize,
    count: usize,
) -> impl Iterator<Item = Value> {
    values.iter().map(move |value| strided(value, first * inner, [(outer, size * inner), (count * inner, 1)]))
}

/// The size of every axis is a power of two.
pub fn reduce(mut values: Vec<Value>, [outer, mut size, inner]: [usize; 3], combine: Function) -> Result<Vec<Value>> {
    while size > 1 {
        let (sizes, half) = ([outer, size, inner], size / 2);
        let args = parts(&values, sizes, 0, half).chain(parts(&values, sizes, half, half)).collect();
        (values, size) = (combine(args, outer * half * inner)?, half);
    }
    Ok(values)
}

/// A Hillis-Steele scan: each round combines every position with an earlier one, at twice the last distance.
pub fn scan(mut values: Vec<Value>, sizes: [usize; 3], reverse: bool, combine: Function) -> Result<Vec<Value>> {
    let [outer, size, inner] = sizes;
    for distance in (0..size.ilog2()).map(|round| 1 << round) {
        let count = size - distance;
        let [earlier, later, done] = if reverse { [distance, 0, count] } else { [0, distance, 0] };
        let args = parts(&values, sizes, earlier, count).chain(parts(&values, sizes, later, count)).collect();
        let joined = |(done, new): (Value, Value)| {
            let (done, new) = ((&done, distance * inner), (&new, count * inner));
            interleave(outer, if reverse { [new, done] } else { [done, new] })
        };
        values = parts(&values, sizes, done, distance).zip(combine(args, outer * count * inner)?).map(joined).collect();
    }
    Ok(values)
}

/// The function takes `pack` neighbouring lanes of each block, and gives as many of each result.
pub fn map(values: &[Value], count: usize, pack: usize, function: Function) -> Result<Vec<Value>> {
    let args = values.iter().flat_map(|value| (0..pack).map(move |nth| strided(value, nth, [(count / pack, pack)])));
    let joined =
        |packed: &[Value]| (0..count).map(|lane| packed[lane % pack].at(lane / pack)).collect::<Vec<_>>().into();
    Ok(function(args.collect(), count / pack)?.chunks(pack).map(joined).collect())
}
