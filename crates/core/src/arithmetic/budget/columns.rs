//! What the pointwise rules work on: columns that have a value for each element. The interpreter's columns are blocks
//! of numbers. When a budget is written as a formula, they are its nodes.

use std::cell::RefCell;

use crate::formula::Map;
use crate::formula::real::Term;
use crate::machine::simd::{Aligned, vectorised};
use crate::tensor::BLOCK;
use crate::{Cast, Format};

pub(super) trait Columns {
    type Column: Copy;

    fn zeros(&self) -> Self::Column;

    /// Use [`each`], which gives one expression in both forms.
    fn each<const N: usize>(
        &mut self,
        args: [Self::Column; N],
        of_numbers: impl Fn([f64; N]) -> f64,
        of_terms: impl for<'t> Fn([Term<'t>; N]) -> Term<'t>,
    ) -> Self::Column;

    /// False only if the test fails for every element, so that work can be left out.
    fn may_hold<const N: usize>(&self, args: [Self::Column; N], test: impl Fn([f64; N]) -> bool) -> bool;

    fn values(&mut self, map: Map, args: &[Self::Column]) -> Self::Column;

    fn rounded(&mut self, format: Format, values: Self::Column) -> Self::Column;

    /// The derivative by one argument. `args` goes on with the function's values.
    fn slopes(&mut self, map: Map, which: usize, args: &[Self::Column]) -> Self::Column;
}

/// A new column from an expression in some others.
macro_rules! each {
    ($columns:expr; $($name:ident),+ => $body:expr) => {
        $columns.each([$($name),+], #[inline(always)] |[$($name),+]| $body, |[$($name),+]| $body)
    };
}
pub(super) use each;

/// Columns that are nodes.
pub(super) struct Terms<'a>(pub std::marker::PhantomData<Term<'a>>);

impl<'a> Columns for Terms<'a> {
    type Column = Term<'a>;

    fn zeros(&self) -> Term<'a> {
        0.0.into()
    }

    fn each<const N: usize>(
        &mut self,
        args: [Term<'a>; N],
        _: impl Fn([f64; N]) -> f64,
        of_terms: impl for<'t> Fn([Term<'t>; N]) -> Term<'t>,
    ) -> Term<'a> {
        of_terms(args)
    }

    fn may_hold<const N: usize>(&self, _: [Term<'a>; N], _: impl Fn([f64; N]) -> bool) -> bool {
        true
    }

    fn values(&mut self, map: Map, args: &[Term<'a>]) -> Term<'a> {
        Term::map(map, &args[..map.arity()])
    }

    fn rounded(&mut self, format: Format, values: Term<'a>) -> Term<'a> {
        Term::map(Map::Quantize(Cast::plain(format)), &[values])
    }

    fn slopes(&mut self, map: Map, which: usize, args: &[Term<'a>]) -> Term<'a> {
        map.slope_term(which, args)
    }
}

/// More than any rule needs.
const MAX_COLUMNS: usize = 40;

/// A cache line longer than a block, so that the same element of two columns lies in different sets of the cache.
type Scratch = Aligned<[f64; BLOCK + 8]>;

static ZEROS: Aligned<[f64; BLOCK]> = Aligned([0.0; BLOCK]);
static ONES: Aligned<[f64; BLOCK]> = Aligned([1.0; BLOCK]);

/// Columns that are numbers, at most a block of them.
pub(super) struct Lanes<'a> {
    free: std::slice::IterMut<'a, Scratch>,
    len: usize,
}

impl<'a> Lanes<'a> {
    pub fn with<T>(len: usize, work: impl FnOnce(Lanes) -> T) -> T {
        thread_local! {
            static ROOM: RefCell<Vec<Scratch>> = RefCell::new((0..MAX_COLUMNS).map(|_| Aligned([0.0; _])).collect());
        }
        ROOM.with_borrow_mut(|room| work(Lanes { free: room.iter_mut(), len }))
    }

    /// The same, for columns that live no longer than some others.
    pub fn shortened<'b>(&'b mut self) -> Lanes<'b> {
        Lanes { free: std::mem::take(&mut self.free).into_slice().iter_mut(), len: self.len }
    }

    pub fn ones(&self) -> &'static [f64] {
        &ONES.0[..self.len]
    }

    /// A column that holds any values.
    pub fn fresh(&mut self) -> &'a mut [f64] {
        &mut self.free.next().expect("there is room for every rule").0[..self.len]
    }
}

impl<'a> Columns for Lanes<'a> {
    type Column = &'a [f64];

    fn zeros(&self) -> &'a [f64] {
        &ZEROS.0[..self.len]
    }

    #[inline(always)]
    fn each<const N: usize>(
        &mut self,
        args: [&'a [f64]; N],
        of_numbers: impl Fn([f64; N]) -> f64,
        _: impl for<'t> Fn([Term<'t>; N]) -> Term<'t>,
    ) -> &'a [f64] {
        let out = self.fresh();
        vectorised!({ fill(out, args, &of_numbers) });
        out
    }

    #[inline(always)]
    fn may_hold<const N: usize>(&self, args: [&'a [f64]; N], test: impl Fn([f64; N]) -> bool) -> bool {
        vectorised!({
            let args = cut(args, self.len);
            (0..self.len).fold(false, |any, at| any | test(row(args, at)))
        })
    }

    fn values(&mut self, map: Map, args: &[&'a [f64]]) -> &'a [f64] {
        let out = self.fresh();
        map.values(args, out);
        out
    }

    fn rounded(&mut self, format: Format, values: &'a [f64]) -> &'a [f64] {
        let out = self.fresh();
        out.copy_from_slice(&values[..self.len]);
        format.round_all(out);
        out
    }

    fn slopes(&mut self, map: Map, which: usize, args: &[&'a [f64]]) -> &'a [f64] {
        // The most common ones are there already.
        match (map, which) {
            (Map::Add | Map::Cast, _) | (Map::Sub, 0) => self.ones(),
            (Map::Mul, _) => args[1 - which],
            (Map::Exp, _) => args[1],
            _ => {
                let out = self.fresh();
                map.slopes(which, args, out);
                out
            }
        }
    }
}

/// With their lengths known, a loop over the columns checks no index.
#[inline(always)]
fn cut<const N: usize>(mut columns: [&[f64]; N], len: usize) -> [&[f64]; N] {
    for column in &mut columns {
        *column = &column[..len];
    }
    columns
}

#[inline(always)]
fn row<const N: usize>(columns: [&[f64]; N], at: usize) -> [f64; N] {
    let mut row = [0.0; N];
    for nth in 0..N {
        row[nth] = columns[nth][at];
    }
    row
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "an iterator would leave a scalar loop after the vectors")]
pub(super) fn fill<const N: usize>(out: &mut [f64], args: [&[f64]; N], of_numbers: impl Fn([f64; N]) -> f64) {
    let args = cut(args, out.len());
    for at in 0..out.len() {
        out[at] = of_numbers(row(args, at));
    }
}
