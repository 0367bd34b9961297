//! What a rule computes with. A rule is written once, and works both on numbers and on the nodes of a formula.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::{Builder, Id, Map, Operand, Special};
use crate::machine::simd::pick;
use crate::numbers::math;

pub(crate) trait Flag<N>:
    Copy + From<bool> + BitAnd<Output = Self> + BitOr<Output = Self> + Not<Output = Self>
{
    fn pick(self, yes: impl Into<N>, no: impl Into<N>) -> N;
}

macro_rules! real {
    ($($name:ident($x:ident $(, $other:ident)?) = $map:ident, $value:expr;)*) => {
        pub(crate) trait Real:
            Copy
            + From<f64>
            + Neg<Output = Self>
            + Add<Output = Self> + Add<f64, Output = Self>
            + Sub<Output = Self> + Sub<f64, Output = Self>
            + Mul<Output = Self> + Mul<f64, Output = Self>
            + Div<Output = Self> + Div<f64, Output = Self>
        {
            type Flag: Flag<Self>;

            fn is_below(self, other: impl Into<Self>) -> Self::Flag;
            fn is_at_most(self, other: impl Into<Self>) -> Self::Flag;
            fn equals(self, other: impl Into<Self>) -> Self::Flag;
            fn special(self, other: Self, function: Special) -> Self;
            $(fn $name(self $(, $other: Self)?) -> Self;)*

            #[inline(always)]
            fn is_above(self, other: impl Into<Self>) -> Self::Flag {
                other.into().is_below(self)
            }

            #[inline(always)]
            fn is_at_least(self, other: impl Into<Self>) -> Self::Flag {
                other.into().is_at_most(self)
            }

            #[inline(always)]
            fn is_finite(self) -> Self::Flag {
                self.abs().is_below(f64::INFINITY)
            }

            /// The larger of the two. If either is NaN, this one.
            #[inline(always)]
            fn at_least(self, other: impl Into<Self> + Copy) -> Self {
                self.is_below(other).pick(other, self)
            }

            #[inline(always)]
            fn at_most(self, other: impl Into<Self> + Copy) -> Self {
                self.is_above(other).pick(other, self)
            }
        }

        impl Real for f64 {
            type Flag = bool;

            #[inline(always)]
            fn is_below(self, other: impl Into<Self>) -> bool {
                self < other.into()
            }

            #[inline(always)]
            fn is_at_most(self, other: impl Into<Self>) -> bool {
                self <= other.into()
            }

            #[inline(always)]
            fn equals(self, other: impl Into<Self>) -> bool {
                self == other.into()
            }

            fn special(self, other: Self, function: Special) -> Self {
                function.at(self, other)
            }

            $(#[inline(always)]
            fn $name(self $(, $other: Self)?) -> Self {
                let $x = self;
                $value
            })*
        }

        impl Real for Term<'_> {
            type Flag = Self;

            fn is_below(self, other: impl Into<Self>) -> Self {
                Self::map(Map::Less, &[self, other.into()])
            }

            fn is_at_most(self, other: impl Into<Self>) -> Self {
                Self::map(Map::LessEqual, &[self, other.into()])
            }

            fn equals(self, other: impl Into<Self>) -> Self {
                Self::map(Map::Equal, &[self, other.into()])
            }

            fn special(self, other: Self, function: Special) -> Self {
                Self::map(Map::Special(function), &[self, other])
            }

            $(fn $name(self $(, $other: Self)?) -> Self {
                Self::map(Map::$map, &[self $(, $other)?])
            })*
        }
    };
}

// A method of f64 may have the same name. Where that is another computation, call these as `Real::exp(x)`.
real! {
    abs(x) = Abs, x.abs();
    sqrt(x) = Sqrt, x.sqrt();
    floor(x) = Floor, x.floor();
    trunc(x) = Trunc, x.trunc();
    copysign(x, sign) = CopySign, x.copysign(sign);
    exp(x) = Exp, math::exp(x);
    log(x) = Log, math::log(x);
    sin(x) = Sin, libm::sin(x);
    cos(x) = Cos, libm::cos(x);
    sinh(x) = Sinh, libm::sinh(x);
    lgamma(x) = Lgamma, libm::lgamma(x);
    hypot(x, other) = Hypot, libm::hypot(x, other);
}

impl Flag<f64> for bool {
    #[inline(always)]
    fn pick(self, yes: impl Into<f64>, no: impl Into<f64>) -> f64 {
        pick(self, yes.into(), no.into())
    }
}

/// A node of a formula that is being built, or a number for all its elements. As a flag it is 0 or 1.
#[derive(Clone, Copy)]
pub(crate) enum Term<'a> {
    Node(&'a Builder, Id),
    Number(f64),
}

impl<'a> Term<'a> {
    /// The nodes among `args` must have one shape.
    pub fn map(map: Map, args: &[Self]) -> Self {
        match (map, args) {
            (Map::Mul, [Self::Number(1.0), x] | [x, Self::Number(1.0)]) => return *x,
            (Map::Add, [Self::Number(0.0), x] | [x, Self::Number(0.0)]) => return *x,
            (Map::Where, [Self::Number(holds), yes, no]) => return if *holds != 0.0 { *yes } else { *no },
            _ => {}
        }
        let operands: Vec<Operand> = args.iter().map(|arg| arg.operand()).collect();
        if let Some(f) = args.iter().find_map(|arg| if let Self::Node(f, _) = arg { Some(*f) } else { None }) {
            return Self::Node(f, f.map(map, &operands).expect("a rule's arguments have one shape"));
        }
        let numbers = args.iter().filter_map(|arg| if let Self::Number(own) = arg { Some(own) } else { None });
        let mut value = [0.0];
        map.values(&numbers.map(std::slice::from_ref).collect::<Vec<_>>(), &mut value);
        Self::Number(value[0])
    }

    pub fn operand(self) -> Operand {
        match self {
            Self::Node(_, id) => id.into(),
            Self::Number(number) => number.into(),
        }
    }
}

impl From<f64> for Term<'_> {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Term<'_> {
    fn from(holds: bool) -> Self {
        Self::Number(holds.into())
    }
}

impl<'a> Flag<Term<'a>> for Term<'a> {
    fn pick(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::map(Map::Where, &[self, yes.into(), no.into()])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $map:ident),*) => {$(
        impl<'a, T: Into<Term<'a>>> $trait<T> for Term<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::map(Map::$map, &[self, other.into()])
            }
        }

        impl<'a> $trait<Term<'a>> for f64 {
            type Output = Term<'a>;

            fn $method(self, other: Term<'a>) -> Term<'a> {
                Term::map(Map::$map, &[self.into(), other])
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand Min, BitOr bitor Max);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::map(Map::Neg, &[self])
    }
}

impl Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.equals(0.0)
    }
}
