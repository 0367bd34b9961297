//! Arithmetic on named sizes, in Python's syntax, as in `(seq_len + 127) // 128`.

use lastbit_core::{Error, Result, bail, ensure};

use super::DEEPEST;

struct Parser<'a> {
    rest: &'a str,
    size_of: &'a mut dyn FnMut(&str) -> Result<usize>,
}

impl Parser<'_> {
    fn take(&mut self, signs: &[&'static str]) -> Option<&'static str> {
        let rest = self.rest.trim_start();
        let sign = signs.iter().find(|sign| rest.starts_with(**sign))?;
        self.rest = &rest[sign.len()..];
        Some(sign)
    }

    fn sum(&mut self, depth: usize) -> Result<f64> {
        let mut total = self.product(depth)?;
        while let Some(sign) = self.take(&["+", "-"]) {
            total += self.product(depth)? * if sign == "+" { 1.0 } else { -1.0 };
        }
        Ok(total)
    }

    fn product(&mut self, depth: usize) -> Result<f64> {
        let mut left = self.power(depth)?;
        while let Some(sign) = self.take(&["*", "//", "/", "%"]) {
            let right = self.power(depth)?;
            left = match sign {
                "*" => left * right,
                "/" => left / right,
                "//" => (left / right).floor(),
                _ => left - right * (left / right).floor(),
            };
        }
        Ok(left)
    }

    fn power(&mut self, depth: usize) -> Result<f64> {
        ensure!(depth < DEEPEST, "it nests deeper than {DEEPEST} levels");
        let base = match self.take(&["(", "+", "-"]) {
            Some("(") => {
                let inner = self.sum(depth + 1)?;
                ensure!(self.take(&[")"]).is_some(), "a parenthesis is not closed");
                inner
            }
            Some(sign) => return Ok(self.power(depth + 1)? * if sign == "+" { 1.0 } else { -1.0 }),
            None => self.word()?,
        };
        Ok(if self.take(&["**"]).is_some() { base.powf(self.power(depth + 1)?) } else { base })
    }

    fn word(&mut self) -> Result<f64> {
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) =
            rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && !"_.".contains(c)).unwrap_or(rest.len()));
        match word.chars().next() {
            None => bail!("a name or a number is missing before {rest:.20}"),
            Some('0'..='9' | '.') => word.parse().map_err(|_| Error::Invalid(format!("{word:.20} is no number"))),
            Some(_) => (self.size_of)(word).map(|size| size as f64),
        }
    }
}

pub(super) fn size(text: &str, size_of: &mut dyn FnMut(&str) -> Result<usize>) -> Result<usize> {
    let mut parser = Parser { rest: text, size_of };
    let value = parser.sum(0)?;
    ensure!(parser.rest.trim().is_empty(), "{:.20} cannot be read", parser.rest.trim());
    ensure!((0.0..=2f64.powi(53)).contains(&value), "it gives {value}, which is no size");
    Ok(value as usize)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_computes_as_python_does() {
        let size = |text| super::size(text, &mut |_| Ok(10)).ok();
        let texts = ["(n + 127) // 128", "n - 2 - 3", "2 * 3 ** 2", "-2 ** 2 + n", "-n % 4", "n / 2 * 3"];
        assert_eq!(texts.map(size), [1, 5, 18, 6, 2, 15].map(Some));
        assert_eq!(["n // 0", "1 - n", "(n", "n n", ""].map(size), [None; 5]);
    }
}
