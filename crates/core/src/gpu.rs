//! Matrix products as one GPU of the table in `plan::units` computes them, for the emulation of a kernel.

use std::fmt;

use crate::arithmetic::{add_product_on_unit, add_strided_product};
use crate::plan::units::{Class, OnUnit, Rule, Unit, gpus};
use crate::{Error, Format, Result};

/// Hopper's own 8-bit instruction takes this many rows. Smaller products use the older one.
const WARP_GROUP_ROWS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gpu(&'static str);

#[derive(Debug, Clone, Copy)]
pub struct Product {
    pub factors: [Format; 2],
    pub total: Format,
    /// After so many products of 8-bit floats the total is added to a float32 one.
    pub promote: Option<usize>,
}

impl Gpu {
    pub fn parse(name: &str) -> Result<Self> {
        let found = gpus().into_iter().find(|own| own.eq_ignore_ascii_case(name));
        found.map(Self).ok_or_else(|| Error::Invalid(format!("{name:?} is no known GPU: use {}", gpus().join(", "))))
    }

    fn unit(self, Product { factors, total, promote }: Product, rows: usize) -> Option<OnUnit> {
        let class = Class::of(factors[0].max(factors[1]))?;
        let units = || Unit::taking(class).filter(|unit| unit.gpus.contains(&self.0));
        let older = units().find(|unit| unit.rule == Rule::Widened).filter(|_| !rows.is_multiple_of(WARP_GROUP_ROWS));
        let Some(unit) = older.or_else(|| units().next()) else {
            let widened = Product { factors: [Format::Float16; 2], total, promote: None };
            return self.unit(Some(widened).filter(|_| class == Class::Float8)?, rows);
        };
        let promote = promote.filter(|_| class == Class::Float8).map(|count| count.next_multiple_of(unit.block));
        Some(OnUnit { total, promote, ..OnUnit::new(unit, factors) }).filter(|how| how.validate().is_ok())
    }

    /// `out += a * b` for row-major matrices, where each sum has `terms` terms. False if no unit takes such factors.
    pub fn add_product(self, product: Product, out: &mut [f64], [a, b]: [&[f64]; 2], terms: usize) -> bool {
        let unit = self.unit(product, a.len() / terms);
        unit.inspect(|how| add_product_on_unit(how, out, [a.to_vec(), b.to_vec()], terms)).is_some()
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_uppercase())
    }
}

/// The same in float64.
pub fn add_exact_product(out: &mut [f64], a: &[f64], b: &[f64], terms: usize) {
    let (rows, columns) = (a.len() / terms, b.len() / terms);
    add_strided_product([rows, terms, columns], (out, [columns, 1]), (a, [terms, 1]), (b, [columns, 1]));
}
