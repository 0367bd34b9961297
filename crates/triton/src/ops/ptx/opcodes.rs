//! What each instruction of PTX computes.

use lastbit_core::{Cast, Format, Mode};

use crate::ops::Comparison;
use crate::ops::library::permute_bytes;
use crate::types::{signed, unsigned};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    /// With its bits, and whether it has a sign.
    Int(u32, bool),
    /// With how many of them a register holds.
    Float(Format, u32),
}

#[derive(Debug, Clone, Copy)]
enum Action {
    /// Of the words, each extended from the type's bits; and of those bits, and whether the type has a sign.
    OnInts(fn([u64; 4], u32, bool) -> u64),
    OnFloats(fn([f64; 3]) -> f64),
    Move,
    Select,
    Compare(Comparison),
    Convert,
}

#[derive(Debug, Clone)]
pub struct Opcode {
    action: Action,
    arity: usize,
    result: Kind,
    source: Kind,
    mode: Mode,
    /// It rounds to a whole number.
    is_whole: bool,
    saturates: bool,
    /// `ftz`: float32's subnormals count as zero.
    flushes: bool,
    /// `tanh.approx` has a relative error of 2^-11.
    is_coarse: bool,
}

fn kind(name: &str) -> Option<Kind> {
    let (single, count) = name.strip_suffix("x2").map_or((name, 1), |single| (single, 2));
    let format = match single {
        "f64" => Format::Float64,
        "f32" => Format::Float32,
        "tf32" => Format::Tf32,
        "f16" => Format::Float16,
        "bf16" => Format::BFloat16,
        "e4m3" => Format::Float8E4M3,
        "e5m2" => Format::Float8E5M2,
        "e2m1" => Format::Float4E2M1,
        "ue8m0" => Format::Float8E8M0,
        "pred" => return Some(Kind::Int(1, false)),
        _ => {
            let bits =
                name.strip_prefix(['b', 'u', 's'])?.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
            return Some(Kind::Int(bits, name.starts_with('s')));
        }
    };
    (count == 1 || format.bits() <= 32).then_some(Kind::Float(format, count))
}

fn on_floats(name: &str) -> Option<(usize, Action)> {
    let (arity, function): (usize, fn([f64; 3]) -> f64) = match name {
        "add" => (2, |[a, b, _]| a + b),
        "sub" => (2, |[a, b, _]| a - b),
        "mul" => (2, |[a, b, _]| a * b),
        "div" => (2, |[a, b, _]| a / b),
        "min" => (2, |[a, b, _]| a.min(b)),
        "max" => (2, |[a, b, _]| a.max(b)),
        "copysign" => (2, |[a, b, _]| b.copysign(a)),
        "fma" | "mad" => (3, |[a, b, c]| a.mul_add(b, c)),
        "abs" => (1, |[x, ..]| x.abs()),
        "neg" => (1, |[x, ..]| -x),
        "rcp" => (1, |[x, ..]| 1.0 / x),
        "sqrt" => (1, |[x, ..]| x.sqrt()),
        "rsqrt" => (1, |[x, ..]| 1.0 / x.sqrt()),
        "ex2" => (1, |[x, ..]| x.exp2()),
        "lg2" => (1, |[x, ..]| x.log2()),
        "sin" => (1, |[x, ..]| x.sin()),
        "cos" => (1, |[x, ..]| x.cos()),
        "tanh" => (1, |[x, ..]| x.tanh()),
        _ => return None,
    };
    Some((arity, Action::OnFloats(function)))
}

/// Each bit of `table` is the result for one combination of the three operands' bits.
fn look_up([a, b, c, table]: [u64; 4]) -> u64 {
    let term =
        |row: u64| [(a, 4), (b, 2), (c, 1)].iter().fold(!0, |all, &(x, bit)| all & if row & bit != 0 { x } else { !x });
    (0..8).filter(|row| table >> row & 1 == 1).fold(0, |word, row| word | term(row))
}

fn on_ints(name: &str) -> Option<(usize, Action)> {
    type Function = fn([u64; 4], u32, bool) -> u64;
    let (arity, function): (usize, Function) = match name {
        "add" => (2, |[a, b, ..], _, _| a.wrapping_add(b)),
        "sub" => (2, |[a, b, ..], _, _| a.wrapping_sub(b)),
        "mul.lo" => (2, |[a, b, ..], _, _| a.wrapping_mul(b)),
        "mad.lo" => (3, |[a, b, c, _], _, _| a.wrapping_mul(b).wrapping_add(c)),
        "min" => (2, |[a, b, ..], _, sign| if sign { (a as i64).min(b as i64) as u64 } else { a.min(b) }),
        "max" => (2, |[a, b, ..], _, sign| if sign { (a as i64).max(b as i64) as u64 } else { a.max(b) }),
        "neg" => (1, |[a, ..], _, _| a.wrapping_neg()),
        "abs" => (1, |[a, ..], _, _| (a as i64).unsigned_abs()),
        "and" => (2, |[a, b, ..], _, _| a & b),
        "or" => (2, |[a, b, ..], _, _| a | b),
        "xor" => (2, |[a, b, ..], _, _| a ^ b),
        "not" => (1, |[a, ..], _, _| !a),
        "popc" => (1, |[a, ..], _, _| a.count_ones().into()),
        "clz" => (1, |[a, ..], bits, _| u64::from(a.leading_zeros() + bits).wrapping_sub(64)),
        "lop3" => (4, |words, _, _| look_up(words)),
        "prmt" => (3, |[a, b, selector, _], _, _| permute_bytes(a, b, selector)),
        "shl" => (2, |[a, by, ..], _, _| a.unbounded_shl(by as u32)),
        "shr" => (2, |[a, by, ..], _, sign| match sign {
            true => (a as i64).unbounded_shr(by as u32) as u64,
            false => a.unbounded_shr(by as u32),
        }),
        "shf.l.wrap" => (3, |[a, b, by, _], _, _| (b << 32 | a) << (by & 31) >> 32),
        "shf.r.wrap" => (3, |[a, b, by, _], _, _| (b << 32 | a) >> (by & 31)),
        "bfe" => (3, |[a, first, length, _], _, sign| match (length & 255).min(64) as u32 {
            0 => 0,
            length if sign => signed((a as i64).unbounded_shr(first as u32 & 255) as u64, length),
            length => unsigned(a.unbounded_shr(first as u32 & 255), length),
        }),
        _ => return None,
    };
    Some((arity, Action::OnInts(function)))
}

impl Kind {
    /// Of one number. A TF32 number lies in a float32.
    fn width(self) -> u32 {
        match self {
            Self::Int(bits, _) => bits,
            Self::Float(Format::Tf32, _) => 32,
            Self::Float(format, _) => format.bits(),
        }
    }

    fn count(self) -> u32 {
        if let Self::Float(_, count) = self { count } else { 1 }
    }

    fn extended(self, word: u64) -> u64 {
        if let Self::Int(bits, true) = self { signed(word, bits) } else { unsigned(word, self.width()) }
    }
}

impl Opcode {
    /// None for an instruction or a modifier that is not known.
    pub fn read(text: &str) -> Option<Self> {
        let (kinds, mut words): (Vec<&str>, Vec<&str>) = text.split('.').partition(|word| kind(word).is_some());
        let (result, source) = (kind(kinds.first()?)?, kind(kinds.last()?)?);
        let mut take = |name: &str| words.iter().position(|word| *word == name).map(|at| words.remove(at)).is_some();
        let (mut mode, mut is_whole) = (Mode::TiesToEven, false);
        for (name, own) in
            [("rn", mode), ("rna", Mode::TiesAway), ("rz", Mode::TowardZero), ("rm", Mode::Down), ("rp", Mode::Up)]
        {
            let whole = take(&format!("{name}i"));
            if whole || take(name) {
                (mode, is_whole) = (own, whole);
            }
        }
        let [saturates, flushes, is_approximate, _] = ["satfinite", "ftz", "approx", "full"].map(take);
        let is_float = matches!(source, Kind::Float(..));
        let (arity, action) = match words[..] {
            ["mov"] => (1, Action::Move),
            ["selp"] => (3, Action::Select),
            ["cvt"] => ((result.count() / source.count()).max(1) as usize, Action::Convert),
            ["setp", how] => (2, Action::Compare(Comparison::named(how.trim_end_matches('u'), how.ends_with('u'))?)),
            [name] if is_float => on_floats(name)?,
            _ if is_float => return None,
            _ => on_ints(&words.join("."))?,
        };
        let is_coarse = is_approximate && words == ["tanh"] && result == Kind::Float(Format::Float32, 1);
        Some(Self { action, arity, result, source, mode, is_whole, saturates, flushes, is_coarse })
    }

    pub fn arity(&self) -> usize {
        self.arity
    }

    /// Of its result.
    pub fn bits(&self) -> u32 {
        self.result.width() * self.result.count()
    }

    pub fn source_format(&self) -> Option<Format> {
        if let Kind::Float(format, 1) = self.source { Some(format) } else { None }
    }

    pub fn keeps_float32(&self) -> bool {
        match (self.action, self.result) {
            (_, Kind::Float(format, _)) => format >= Format::Float32 || format.is_narrow(),
            (action, _) => !matches!(action, Action::OnInts(_)),
        }
    }

    fn flushed(&self, x: f64) -> f64 {
        if self.flushes && x.abs() < Format::Float32.smallest_normal() { 0f64.copysign(x) } else { x }
    }

    /// The `nth` number of a register.
    fn number(&self, word: u64, nth: u32) -> f64 {
        let word = self.source.extended(word >> (nth * self.source.width()));
        match self.source {
            Kind::Int(_, true) => word as i64 as f64,
            Kind::Int(_, false) => word as f64,
            Kind::Float(Format::Tf32, _) => Format::Float32.decode(word),
            Kind::Float(format, _) => self.flushed(format.decode(word)),
        }
    }

    /// The register that holds some numbers.
    fn register(&self, number: impl Fn(u32) -> f64) -> u64 {
        let bits = |x: f64| match self.result {
            Kind::Int(bits, true) => (x as i64).clamp(i64::MIN >> (64 - bits), i64::MAX >> (64 - bits)) as u64,
            Kind::Int(bits, false) => (x as u64).min(u64::MAX >> (64 - bits)),
            Kind::Float(format, _) => {
                let x = self.flushed(Cast { format, mode: self.mode, saturates: self.saturates }.apply(x));
                if format == Format::Tf32 { Format::Float32 } else { format }.encode(x)
            }
        };
        let whole = |x: f64| if self.is_whole { self.mode.to_whole(x) } else { x };
        (0..self.result.count()).fold(0, |word, nth| word | bits(whole(number(nth))) << (nth * self.result.width()))
    }

    pub fn apply(&self, args: [u64; 4], is_exact: bool) -> u64 {
        let ([a, b, c, _], extended) = (args, args.map(|word| self.source.extended(word)));
        match (self.action, self.source, self.result) {
            (Action::Move, ..) => a,
            (Action::Select, ..) => [b, a][c as usize & 1],
            (Action::Compare(how), Kind::Int(_, true), _) => how.holds(extended[0] as i64, extended[1] as i64).into(),
            (Action::Compare(how), Kind::Int(..), _) => how.holds(extended[0], extended[1]).into(),
            (Action::Compare(how), ..) => how.holds(self.number(a, 0), self.number(b, 0)).into(),
            (Action::OnInts(function), source, _) => {
                function(extended, source.width(), matches!(source, Kind::Int(_, true)))
            }
            (Action::OnFloats(function), ..) => self.register(|nth| {
                let x = function([a, b, c].map(|word| self.number(word, nth)));
                if self.is_coarse && !is_exact { Format::Tf32.round(x) } else { x }
            }),
            (Action::Convert, Kind::Int(..), Kind::Int(..)) => extended[0],
            // Of two sources, the first goes to the upper half.
            (Action::Convert, ..) if self.arity == 2 => self.register(|nth| self.number(args[1 - nth as usize], 0)),
            (Action::Convert, ..) => self.register(|nth| self.number(a, nth)),
        }
    }
}
