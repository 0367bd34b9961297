//! The types of TTIR, and its constants.

use lastbit_core::Format;

/// Triton's own limit is 2^20.
const MAX_LANES: usize = 1 << 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// With its bits. A lane holds it with the sign extended, so `true` is -1.
    Int(u32),
    /// A lane holds the bits of a float64.
    Float(Format),
    /// With the bytes of what it points at.
    Pointer(usize),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Type {
    pub element: Element,
    pub shape: Vec<usize>,
    /// It is a block pointer or a descriptor, and the other fields describe its block.
    pub is_window: bool,
    /// Only descriptors say this of their integers.
    pub is_unsigned: bool,
}

impl Element {
    pub fn bits(self) -> u32 {
        match self {
            Self::Int(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Pointer(_) => 64,
        }
    }

    pub fn size(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn format(self) -> Option<Format> {
        if let Self::Float(format) = self { Some(format) } else { None }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(inner) = inside(text, "!tt.ptr<") {
            let pointee = inner.split(',').next()?;
            return Some(Self::Pointer(if pointee.starts_with('!') { 8 } else { Self::parse(pointee)?.size() }));
        }
        Some(match text.trim_start_matches(['s', 'u']) {
            "i1" => Self::Int(1),
            "i8" => Self::Int(8),
            "i16" => Self::Int(16),
            "i32" => Self::Int(32),
            "i64" | "index" => Self::Int(64),
            "f64" => Self::Float(Format::Float64),
            "f32" => Self::Float(Format::Float32),
            "f16" => Self::Float(Format::Float16),
            "bf16" => Self::Float(Format::BFloat16),
            "f8E4M3FN" => Self::Float(Format::Float8E4M3),
            "f8E5M2" => Self::Float(Format::Float8E5M2),
            "f8E4M3FNUZ" => Self::Float(Format::Float8E4M3Fnuz),
            "f8E5M2FNUZ" => Self::Float(Format::Float8E5M2Fnuz),
            _ => return None,
        })
    }

    /// The lane for an attribute such as `3 : i32` or `dense<0xFF80> : tensor<16xbf16>`.
    pub fn constant(self, attribute: &str) -> Option<u64> {
        let literal = attribute.split(' ').next()?;
        let literal = inside(literal, "dense<").unwrap_or(literal);
        match (self, literal) {
            (Self::Float(format), _) => Some(f64::to_bits(match literal.strip_prefix("0x") {
                Some(digits) => format.decode(u64::from_str_radix(digits, 16).ok()?),
                None => format.round(literal.parse().ok()?),
            })),
            (_, "true") => Some(u64::MAX),
            (_, "false") => Some(0),
            _ => Some(signed(literal.parse::<i128>().ok()? as u64, self.bits())),
        }
    }
}

/// The low bits of a word, with their sign extended.
#[inline(always)]
pub fn signed(word: u64, bits: u32) -> u64 {
    (((word << (64 - bits)) as i64) >> (64 - bits)) as u64
}

#[inline(always)]
pub fn unsigned(word: u64, bits: u32) -> u64 {
    word & (u64::MAX >> (64 - bits))
}

fn inside<'a>(text: &'a str, opening: &str) -> Option<&'a str> {
    text.strip_prefix(opening)?.strip_suffix('>')
}

impl Type {
    pub fn scalar(element: Element) -> Self {
        Self { element, shape: Vec::new(), is_window: false, is_unsigned: false }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The sizes before, along and after an axis.
    pub fn around(&self, axis: usize) -> [usize; 3] {
        [self.shape[..axis].iter().product(), self.shape[axis], self.shape[axis + 1..].iter().product()]
    }

    pub fn parse(text: &str) -> Option<Self> {
        let block = inside(text, "!tt.ptr<").filter(|inner| inner.starts_with("tensor<"));
        let window = block.or_else(|| inside(text, "!tt.tensordesc<"));
        let text = window.unwrap_or(text);
        let (mut rest, mut shape) = (inside(text, "tensor<").unwrap_or(text), Vec::new());
        while let Some((size, after)) = rest.split_once('x').and_then(|(size, after)| Some((size.parse().ok()?, after)))
        {
            shape.push(size);
            rest = after;
        }
        shape
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size).filter(|n| (1..=MAX_LANES).contains(n)))?;
        let (is_window, is_unsigned) = (window.is_some(), rest.starts_with('u'));
        Some(Self { element: Element::parse(rest)?, shape, is_window, is_unsigned })
    }
}
