//! Operations that only move lanes.

use crate::types::Type;
use crate::value::Value;

fn append(out: &mut Vec<u64>, lanes: &[u64], axes: &[(usize, usize)]) {
    match *axes {
        [] => out.push(lanes[0]),
        [(size, 0)] => out.resize(out.len() + size, lanes[0]),
        [(size, 1)] => out.extend_from_slice(&lanes[..size]),
        [(size, stride)] => out.extend((0..size).map(|nth| lanes[nth * stride])),
        [(size, stride), ..] => (0..size).for_each(|nth| append(out, &lanes[nth * stride..], &axes[1..])),
    }
}

/// The block that has these sizes and strides in `value`, from lane `first` on.
pub fn strided(value: &Value, first: usize, axes: impl IntoIterator<Item = (usize, usize)>) -> Value {
    let Value::Lanes(lanes) = value else { return value.clone() };
    let mut merged: Vec<(usize, usize)> = Vec::new();
    for (size, stride) in axes.into_iter().filter(|axis| axis.0 > 1) {
        match merged.last_mut() {
            Some(last) if last.1 == size * stride => *last = (last.0 * size, stride),
            _ => merged.push((size, stride)),
        }
    }
    let mut out = Vec::with_capacity(merged.iter().map(|axis| axis.0).product());
    append(&mut out, &lanes[first..], &merged);
    out.into()
}

fn stride_of(shape: &[usize], axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}

pub fn broadcast(value: &Value, from: &[usize], to: &[usize]) -> Value {
    strided(value, 0, (0..to.len()).map(|axis| (to[axis], if from[axis] == 1 { 0 } else { stride_of(from, axis) })))
}

pub fn transpose(value: &Value, shape: &[usize], order: &[usize]) -> Value {
    strided(value, 0, order.iter().map(|&axis| (shape[axis], stride_of(shape, axis))))
}

/// Takes stretches of the two blocks in turn. Each block has `rows` of them, of its own length.
pub fn interleave(rows: usize, parts: [(&Value, usize); 2]) -> Value {
    let lanes = parts.map(|(value, length)| (value.lanes(rows * length), length));
    let mut out = Vec::with_capacity(rows * (parts[0].1 + parts[1].1));
    for row in 0..rows {
        lanes.iter().for_each(|(lanes, length)| out.extend_from_slice(&lanes[row * length..][..*length]));
    }
    out.into()
}

/// An index outside the axis has no defined result, and gives zero.
pub fn gather((source, of_source): (&Value, &Type), (indices, of_indices): (&Value, &Type), axis: usize) -> Value {
    let ([_, size, inner], [_, picks, _]) = (of_source.around(axis), of_indices.around(axis));
    let lane = |lane: usize| match indices.at(lane) as usize {
        index if index < size => source.at((lane / (picks * inner) * size + index) * inner + lane % inner),
        _ => 0,
    };
    (0..of_indices.count()).map(lane).collect::<Vec<_>>().into()
}

pub fn histogram(values: &Value, mask: Option<&Value>, count: usize, bins: usize) -> Value {
    let mut counts = vec![0; bins];
    for lane in (0..count).filter(|&lane| mask.is_none_or(|mask| mask.at(lane) != 0)) {
        counts.get_mut(values.at(lane) as usize).into_iter().for_each(|count| *count += 1);
    }
    counts.into()
}
