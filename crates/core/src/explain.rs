//! Plan search.
use crate::{Error, Result, Tensor, formula::Formula, plan::Plan, verdict::Implementation};
pub struct Found {
    pub plan: Plan,
    pub matched: f64,
    pub ambiguities: Vec<String>,
}
impl Found {
    pub fn summary(&self) -> String {
        String::new()
    }
}
#[derive(Clone, Copy)]
pub struct Language;
impl Language {
    pub fn parse(_: &str) -> Result<Self> {
        Ok(Self)
    }
    pub fn extension(self) -> &'static str {
        ""
    }
}
pub fn explain(
    _: &Formula,
    _: &[Tensor],
    _: &[Tensor],
    _: Option<&mut (dyn Implementation + 'static)>,
) -> Result<Found> {
    Err(Error("not built".into()))
}
pub fn steps(_: &Plan) -> Vec<String> {
    vec![]
}
pub fn differences(_: &Plan, _: &Plan) -> Vec<String> {
    vec![]
}
pub fn emit(_: &Plan, _: Language) -> Result<String> {
    Err(Error("not built".into()))
}
