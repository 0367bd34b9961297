//! Where in an output the wrong elements lie.

use crate::tensor::row_major_strides;
use crate::verdict::limits::CHANCE;
use crate::verdict::measure::Measure;

/// For each axis, the distinct coordinates that some index has. Both are in order.
fn coordinates_by_axis(indices: &[usize], shape: &[usize]) -> Vec<Vec<usize>> {
    let along = |(&size, span): (&usize, isize)| {
        let (mut seen, mut is_seen, mut rest) = (Vec::new(), vec![false; size], indices);
        while let Some(slice) = rest.first().map(|index| index / span as usize).filter(|_| seen.len() < size) {
            if !std::mem::replace(&mut is_seen[slice % size], true) {
                seen.push(slice % size);
            }
            let near = &rest[..rest.len().min(span as usize)];
            rest = &rest[near.partition_point(|&index| index < (slice + 1) * span as usize)..];
        }
        seen.sort_unstable();
        seen
    };
    shape.iter().zip(row_major_strides(shape)).map(along).collect()
}

/// The bounding box of some indices, such as `[0, 3583, :, 2:4]`.
pub fn bounding_box(indices: &[usize], shape: &[usize]) -> String {
    let side = |(seen, &size): (Vec<usize>, &usize)| match seen[..] {
        [only] => only.to_string(),
        [first, .., last] if last - first + 1 < size => format!("{first}:{}", last + 1),
        _ => ":".into(),
    };
    format!("[{}]", coordinates_by_axis(indices, shape).into_iter().zip(shape).map(side).collect::<Vec<_>>().join(", "))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Regions of one axis that hold all of `seen`: each one's share of the axis, how many such regions
/// there are to choose from, and its name.
fn regions_along(seen: &[usize], size: usize, axis: &str) -> Vec<(f64, usize, String)> {
    let (first, last, share) = (seen[0], seen[seen.len() - 1], |count: usize| count as f64 / size as f64);
    let stretch = |end: &str, count: usize| {
        if count == 1 { format!("the {end} index of {axis}") } else { format!("the {end} {count} of {axis}") }
    };
    let (head, tail) = (last + 1, size - first);
    let mut regions = vec![(share(tail), tail, stretch("last", tail)), (share(head), head, stretch("first", head))];
    match seen.iter().fold(0, |step, at| gcd(step, at - first)) {
        0 => regions.push((share(1), size, format!("index {first} of {axis}"))),
        1 if seen.len() == head - first && first > 0 && head < size => {
            regions.push((share(seen.len()), size * seen.len(), format!("indices {first}:{head} of {axis}")))
        }
        // Any two places share some step.
        step if step == 1 || (seen.len() < 4 && seen.len() < 3.max(size / step)) => {}
        step => {
            regions.push((1.0 / step as f64, step * step, format!("indices {} modulo {step} of {axis}", first % step)))
        }
    }
    regions
}

/// The border of the last two axes, if every index is near it.
fn border(indices: &[usize], shape: &[usize]) -> Option<(f64, usize, String)> {
    let &[.., height, width] = shape else { return None };
    let sides = |index: &usize| [(index / width % height, height), (index % width, width)];
    let depth = |distance: fn((usize, usize)) -> usize| {
        indices.iter().map(|index| sides(index).map(distance).into_iter().min()).max()?
    };
    let share =
        |lost: usize| 1.0 - (height.saturating_sub(lost) * width.saturating_sub(lost)) as f64 / (height * width) as f64;
    let (leading, trailing) = (depth(|(at, _)| at)? + 1, depth(|(at, size)| size - 1 - at)? + 1);
    let around = depth(|(at, size)| at.min(size - 1 - at))? + 1;
    let borders = [
        (share(leading), leading, "top and left "),
        (share(trailing), trailing, "bottom and right "),
        (share(2 * around), around, ""),
    ];
    let (share, deep, which) = borders.into_iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((share, 3 * deep, format!("the {which}border of the last two axes, {deep} deep")))
}

/// The smallest region that holds all offenders, and not by chance: its share of the output, and its name.
pub fn region_of(measure: &Measure, shape: &[usize]) -> Option<(f64, String)> {
    let (score, indices) = (&measure.score, &measure.score.offenders);
    if indices.is_empty() || indices.len() < score.outside || score.is_partial {
        return None;
    }
    let by_axis = coordinates_by_axis(indices, shape).into_iter().zip(shape).enumerate();
    let mut regions: Vec<_> =
        by_axis.flat_map(|(axis, (seen, &size))| regions_along(&seen, size, &format!("axis {axis}"))).collect();
    regions.extend(regions_along(indices, score.count, "the flattened tensor"));
    regions.extend(border(indices, shape));
    regions.retain(|(share, choices, _)| *share <= 0.5 && *choices as f64 * share.powf(indices.len() as f64) < CHANCE);
    let (share, _, name) = regions.into_iter().reduce(|best, next| if next.0 < best.0 { next } else { best })?;
    Some((share, name))
}
