//! Positions in tensors, as sums of the digits of a stage's integer values, such as `row / 8 * 64 + col`.

/// `of / span % size * stride`, where `of` is an integer value that is below `range`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Digit {
    pub of: usize,
    pub span: usize,
    pub size: usize,
    pub stride: isize,
    range: usize,
}

impl Digit {
    /// Whether `% size` changes nothing.
    pub fn is_highest(self) -> bool {
        self.span * self.size >= self.range
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Index {
    pub offset: isize,
    pub digits: Vec<Digit>,
}

impl Index {
    /// Joins neighbouring digits and drops those that are always zero, so that equal positions compare equal.
    fn new(offset: isize, mut all: Vec<Digit>) -> Self {
        let mut digits: Vec<Digit> = Vec::new();
        all.sort();
        for digit in all.into_iter().filter(|digit| digit.size > 1 && digit.stride != 0) {
            let next_of = |low: &Digit| (low.of, low.span * low.size, low.stride * low.size as isize);
            match digits.last_mut() {
                Some(low) if next_of(low) == (digit.of, digit.span, digit.stride) => {
                    low.size = (low.size * digit.size).min(low.range.div_ceil(low.span))
                }
                _ => digits.push(digit),
            }
        }
        Self { offset, digits }
    }

    pub fn constant(offset: usize) -> Self {
        Self::new(offset as isize, Vec::new())
    }

    /// An integer value that is below `range`.
    pub fn of(value: usize, range: usize) -> Self {
        Self::new(0, vec![Digit { of: value, span: 1, size: range, stride: 1, range }])
    }

    /// `self + other * stride`.
    pub fn plus(&self, other: &Self, stride: isize) -> Self {
        let scaled = other.digits.iter().map(|&digit| Digit { stride: digit.stride * stride, ..digit });
        Self::new(self.offset + other.offset * stride, self.digits.iter().copied().chain(scaled).collect())
    }

    /// The position of `[outer, along, within]` in a shape `[_, size, inner]`.
    pub fn joined([outer, along, within]: [&Self; 3], size: usize, inner: usize) -> Self {
        within.plus(along, inner as isize).plus(outer, (size * inner) as isize)
    }

    /// A lower and an upper bound.
    pub fn bounds(&self) -> [isize; 2] {
        let reaches = || self.digits.iter().map(|digit| (digit.size as isize - 1) * digit.stride);
        [isize::min, isize::max].map(|pick| self.offset + reaches().map(|reach| pick(reach, 0)).sum::<isize>())
    }

    /// The quotient and the remainder, if they are sums of digits too.
    pub fn divided(&self, divisor: usize) -> Option<[Self; 2]> {
        let (divisor, mut high, mut low) = (divisor as isize, Vec::new(), Vec::new());
        for &digit in &self.digits {
            let below = (divisor / digit.stride).unsigned_abs();
            let is_cut = divisor % digit.stride == 0 && below < digit.size;
            if digit.stride % divisor == 0 {
                high.push(Digit { stride: digit.stride / divisor, ..digit });
            } else if is_cut && (digit.size.is_multiple_of(below) || digit.is_highest()) {
                let (span, size) = (digit.span * below, digit.size.div_ceil(below));
                high.push(Digit { span, size, stride: digit.stride.signum(), ..digit });
                low.push(Digit { size: below, ..digit });
            } else {
                low.push(digit);
            }
        }
        let remainder = Self::new(self.offset.rem_euclid(divisor), low);
        let fits = remainder.bounds().iter().all(|bound| (0..divisor).contains(bound));
        fits.then(|| [Self::new(self.offset.div_euclid(divisor), high), remainder])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(index: &Index, values: [usize; 2]) -> isize {
        let digit = |digit: &Digit| (values[digit.of] / digit.span % digit.size) as isize * digit.stride;
        index.offset + index.digits.iter().map(digit).sum::<isize>()
    }

    #[test]
    fn a_division_agrees_with_that_of_numbers() {
        for (strides, divisor) in
            [[12, 1], [1, 10], [12, -1], [-24, 2], [3, 2]].into_iter().flat_map(|own| (1..30).map(move |n| (own, n)))
        {
            let index = Index::constant(239).plus(&Index::of(0, 10), strides[0]).plus(&Index::of(1, 12), strides[1]);
            let Some([high, low]) = index.divided(divisor) else { continue };
            for values in (0..120).map(|nth| [nth / 12, nth % 12]) {
                let (whole, divisor) = (value(&index, values), divisor as isize);
                assert_eq!([value(&high, values), value(&low, values)], [whole / divisor, whole % divisor]);
            }
        }
        let [row, col] = [Index::of(0, 10), Index::of(1, 12)];
        assert!(col.plus(&row, 12).divided(12) == Some([row, col]));
    }
}
