//! Paddle's API config lines. The syntax looks like Python and is not; nothing here is evaluated.

use lastbit_core::{DType, Error, Result};

use super::{Argument, Call, DEEPEST, TensorSpec, Value};
use crate::record::Real;

struct Parser<'a> {
    line: &'a str,
    rest: &'a str,
    depth: usize,
}

pub fn parse(line: &str) -> Result<Call> {
    let mut parser = Parser { line, rest: line, depth: 0 };
    let api = parser.word();
    if !api.starts_with("paddle.") || !parser.eat("(") {
        return Err(Error::Invalid(format!(
            "neither a JSON case nor a call of a paddle function: {:.60?}",
            line.chars().take(60).collect::<String>()
        )));
    }
    let arguments = parser.items(")", Parser::argument)?;
    if !parser.rest.trim().is_empty() {
        return parser.expected("the end of the line");
    }
    Ok(Call { api: Some(api.into()), arguments })
}

/// Paddle reads Python's types as NumPy does, and has long called bfloat16 `uint16`.
fn dtype_name(name: &str) -> String {
    let name = match name {
        "int" => "int64",
        "float" => "float64",
        "bool_" => "bool",
        "uint16" => "bfloat16",
        name => name,
    };
    DType::parse(name).map_or(name.into(), String::from)
}

impl<'a> Parser<'a> {
    fn expected<T>(&self, what: &str) -> Result<T> {
        let column = self.line[..self.line.len() - self.rest.len()].chars().count() + 1;
        let found = if self.rest.is_empty() {
            "the end of the line".into()
        } else {
            format!("{:?}", self.rest.chars().take(20).collect::<String>())
        };
        Err(Error::Invalid(format!("expected {what} at column {column}, found {found}")))
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.expected(&format!("{token:?}")) }
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    /// A dotted name, or nothing.
    fn word(&mut self) -> &'a str {
        self.rest = self.rest.trim_ascii_start();
        self.take(self.rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(byte)).count())
    }

    fn until(&mut self, end: char) -> Result<&'a str> {
        let Some(len) = self.rest.find(end) else { return self.expected(&format!("a closing {end}")) };
        Ok(&self.take(len + 1)[..len])
    }

    fn items<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.depth += 1;
        if self.depth > DEEPEST {
            return self.expected("less nesting");
        }
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && !self.rest.starts_with(close) {
                return self.expected(&format!("\",\" or {close:?}"));
            }
        }
        self.depth -= 1;
        Ok(items)
    }

    fn argument(&mut self) -> Result<Argument> {
        let (start, name) = (self.rest, self.word());
        if !name.is_empty() && self.eat("=") {
            return Ok(Argument { name: Some(name.into()), value: self.value()? });
        }
        self.rest = start;
        Ok(Argument { name: None, value: self.value()? })
    }

    fn number(&mut self) -> Result<Value> {
        let start = self.rest;
        let sign = if self.eat("-") { -1.0 } else { 1.0 };
        if sign > 0.0 {
            self.eat("+");
        }
        for (word, value) in
            [("math.inf", f64::INFINITY), ("inf", f64::INFINITY), ("math.nan", f64::NAN), ("nan", f64::NAN)]
        {
            if self.eat(word) {
                return Ok(Value::Float(Real(sign * value)));
            }
        }
        let bytes = self.rest.as_bytes();
        let in_number = |at: &usize| match bytes[*at] {
            b'+' | b'-' => *at > 0 && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
            byte => byte.is_ascii_digit() || b".eE".contains(&byte),
        };
        let digits = self.take((0..bytes.len()).take_while(in_number).count());
        let whole = digits.parse::<i128>().ok().map(|whole| i64::try_from(whole * sign as i128));
        match (whole, digits.parse::<f64>()) {
            (Some(Ok(whole)), _) => Ok(Value::Int(whole)),
            (_, Ok(number)) => Ok(Value::Float(Real(sign * number))),
            _ => {
                self.rest = start;
                self.expected("a value")
            }
        }
    }

    fn real(&mut self) -> Result<Real> {
        Ok(match self.number()? {
            Value::Int(whole) => Real(whole as f64),
            Value::Float(number) => number,
            _ => Real(f64::NAN),
        })
    }

    fn sizes(&mut self) -> Result<Vec<usize>> {
        self.require("[")?;
        self.items("]", |parser| {
            let start = parser.rest;
            parser.word().parse().or_else(|_| Parser { rest: start, ..*parser }.expected("a size"))
        })
    }

    fn tensor(&mut self) -> Result<Value> {
        let wrapped = self.eat("paddle.Size(");
        let shape = self.sizes()?;
        if wrapped {
            self.require(")")?;
        }
        self.require(",")?;
        self.require("\"")?;
        let dtype = self.until('"')?;
        let mut spec = TensorSpec { dtype: dtype_name(dtype), shape, ..TensorSpec::default() };
        while self.eat(",") {
            if self.eat("strides=") {
                spec.strides = Some(self.sizes()?);
            } else if self.eat("place=Place(") {
                self.until(')')?;
            } else if !self.eat("is_contiguous=False") && !self.eat("is_contiguous=True") && !self.rest.starts_with(')')
            {
                return self.expected("place, is_contiguous or strides");
            }
        }
        if spec.strides.as_ref().is_some_and(|strides| strides.len() != spec.shape.len()) {
            return self.expected("as many strides as axes");
        }
        self.require(")").map(|()| Value::Tensor(spec))
    }

    fn value(&mut self) -> Result<Value> {
        if self.eat("\"") {
            return self.until('"').map(|text| Value::Text(text.into()));
        }
        if self.eat("list[") || self.eat("[") {
            return self.items("]", Self::value).map(Value::List);
        }
        let (start, word) = (self.rest, self.word());
        let is_call = self.eat("(");
        Ok(match (word, is_call) {
            ("None", false) => Value::None,
            ("True", false) => Value::Bool(true),
            ("False", false) => Value::Bool(false),
            ("Ellipsis", false) => Value::Ellipsis,
            ("Tensor", true) => self.tensor()?,
            ("tuple", true) => Value::Tuple(self.items(")", Self::value)?),
            ("Dtype" | "VarType" | "type", true) => {
                Value::Dtype(dtype_name(&self.until(')')?.rsplit('.').next().unwrap_or_default().to_lowercase()))
            }
            ("Place", true) => Value::Place(self.until(')')?.into()),
            ("slice" | "complex" | "float" | "int" | "bool", true) => {
                let items = self.items(")", Self::value)?;
                self.converted(word, items)?
            }
            _ => {
                self.rest = start;
                let first = self.number()?;
                if self.eat("j") {
                    return self.converted("complex", vec![Value::Int(0), first]);
                }
                if !self.rest.starts_with(['+', '-']) {
                    return Ok(first);
                }
                let second = Value::Float(self.real()?);
                self.require("j")?;
                self.converted("complex", vec![first, second])?
            }
        })
    }

    fn converted(&self, function: &str, items: Vec<Value>) -> Result<Value> {
        let number = |value: &Value| match *value {
            Value::Int(whole) => Some(whole as f64),
            Value::Float(Real(number)) => Some(number),
            Value::Bool(flag) => Some(f64::from(flag)),
            _ => None,
        };
        Ok(match (function, &items[..], &items.iter().map(number).collect::<Vec<_>>()[..]) {
            ("slice", [_, _, _], _) => Value::Slice(items),
            ("complex", _, &[Some(re), Some(im)]) => Value::Complex(Real(re), Real(im)),
            ("float", _, &[Some(number)]) => Value::Float(Real(number)),
            ("int", [whole @ Value::Int(_)], _) => whole.clone(),
            ("int", _, &[Some(number)]) => Value::Int(number as i64),
            ("bool", _, &[Some(number)]) => Value::Bool(number != 0.0),
            ("bool", [Value::None], _) => Value::Bool(false),
            ("bool", [Value::Text(text)], _) => Value::Bool(!text.is_empty()),
            _ => return self.expected(&format!("other arguments for the {function}() that ends")),
        })
    }
}
