//! Block pointers and tensor descriptors: a block that moves over a strided tensor.

use crate::types::{Element, Type};
use crate::value::{Value, Window};

impl Window {
    /// From a pointer, sizes, strides and perhaps offsets.
    pub fn new(args: &[&Value], rank: usize, pads_nan: bool) -> Self {
        let list =
            |nth: usize| (0..rank).map(|axis| args.get(1 + nth * rank + axis).map_or(0, |v| v.at(0) as i64)).collect();
        Self {
            base: args[0].at(0),
            shape: list(0),
            strides: list(1),
            offsets: list(2),
            pads_nan,
            rounds_to_tf32: false,
        }
    }

    pub fn advanced(&self, steps: &[&Value]) -> Self {
        let offsets = self.offsets.iter().zip(steps).map(|(offset, step)| offset.wrapping_add(step.at(0) as i64));
        Self { offsets: offsets.collect(), ..self.clone() }
    }

    /// The pointers of the block, and which of them lie inside the tensor along the `checked` axes. An offset with a
    /// shape lists the block's positions along its axis.
    pub fn locate(&self, block: &Type, offsets: &[(&Value, &Type)], checked: &[usize]) -> [Value; 2] {
        let size = if let Element::Pointer(size) = block.element { size as i64 } else { 1 };
        let (mut pointers, mut inside) = (vec![self.base], Vec::new());
        for (axis, &count) in block.shape.iter().enumerate() {
            let position = |nth: usize| match offsets.get(axis) {
                Some((list, of_list)) if !of_list.shape.is_empty() => list.at(nth) as i64,
                offset => self.offsets[axis].wrapping_add(offset.map_or(0, |own| own.0.at(0) as i64) + nth as i64),
            };
            let stride = self.strides[axis].wrapping_mul(size);
            let steps: Vec<u64> = (0..count).map(|nth| position(nth).wrapping_mul(stride) as u64).collect();
            pointers = each_with_each(&pointers, &steps, u64::wrapping_add);
            let is_inside = |nth| !checked.contains(&axis) || (0..self.shape[axis]).contains(&position(nth));
            inside.push((0..count).map(|nth| u64::from(is_inside(nth)).wrapping_neg()).collect::<Vec<_>>());
        }
        let mask = match inside.iter().flatten().all(|&lane| lane != 0) {
            true => vec![u64::MAX],
            false => inside.iter().fold(vec![u64::MAX], |mask, axis| each_with_each(&mask, axis, |a, b| a & b)),
        };
        [pointers.into(), mask.into()]
    }
}

fn each_with_each(rows: &[u64], columns: &[u64], combine: impl Fn(u64, u64) -> u64) -> Vec<u64> {
    let mut out = Vec::with_capacity(rows.len() * columns.len());
    rows.iter().for_each(|&row| out.extend(columns.iter().map(|&column| combine(row, column))));
    out
}
