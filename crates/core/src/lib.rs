//! Float formats, formulas, error budgets and verdicts.
