//! What `--impl` can name, and the implementations that need no Python.

pub mod kernels;
pub mod solution;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lastbit_core::formula::Formula;
use lastbit_core::plan::Plan;
use lastbit_core::verdict::Implementation;
use lastbit_core::{Error, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use crate::text::in_file;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Spec {
    Torch {
        device: String,
        compile: bool,
    },
    Paddle {
        device: String,
        flags: Vec<(String, String)>,
    },
    /// Without a function, its `ModelNew`.
    File {
        path: PathBuf,
        function: Option<String>,
    },
    Kernels {
        compatible: bool,
    },
    /// The formula under a plan that [`Plan::named`] knows.
    NamedPlan {
        name: String,
    },
    SavedPlan {
        path: PathBuf,
    },
    /// Outputs in a file.
    Saved {
        path: PathBuf,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    pub spec: Spec,
}

/// Splits `NAME=REST`, where a name has none of the characters of a path or a spec.
pub fn split_name(text: &str) -> (Option<&str>, &str) {
    let named = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty() && !name.contains([':', '/', '\\']) && !Path::new(text).exists());
    named.map_or((None, text), |(name, rest)| (Some(name), rest))
}

pub fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into()
}

fn existing(path: &str) -> Result<PathBuf> {
    in_file(path.as_ref(), std::fs::metadata(path)).and_then(|_| crate::text::absolute(path.as_ref()))
}

fn paddle(options: &[&str]) -> Spec {
    let flag = |option: &&str| match *option {
        "compatible" => Some(("FLAGS_use_accuracy_compatible_kernel".into(), "1".into())),
        _ => option.split_once('=').map(|(name, value)| (name.into(), value.into())),
    };
    let device: Vec<&str> = options.iter().copied().filter(|option| flag(option).is_none()).collect();
    Spec::Paddle {
        device: if device.is_empty() { "cpu".into() } else { device.join(":") },
        flags: options.iter().filter_map(flag).collect(),
    }
}

impl Named {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, text) = split_name(text);
        let (own_name, spec) = match text.split(':').collect::<Vec<_>>()[..] {
            ["torch", ref options @ ..] => {
                let device: Vec<&str> = options.iter().copied().filter(|option| *option != "compile").collect();
                let compile = device.len() < options.len();
                (
                    text.into(),
                    Spec::Torch { device: if device.is_empty() { "cpu".into() } else { device.join(":") }, compile },
                )
            }
            ["paddle", ref options @ ..] => (text.into(), paddle(options)),
            ["lastbit"] => (text.into(), Spec::Kernels { compatible: false }),
            ["lastbit", "compatible"] => (text.into(), Spec::Kernels { compatible: true }),
            ["plan", _, ..] if !text.ends_with(".json") => {
                let name = &text["plan:".len()..];
                Plan::check_name(name)
                    .map_err(|cause| Error::Invalid(format!("{cause}; a saved plan is plan:FILE.json")))?;
                (name.into(), Spec::NamedPlan { name: name.into() })
            }
            ["plan", _, ..] => {
                let path = existing(&text["plan:".len()..])?;
                read_plan(&path)?;
                (stem(&path), Spec::SavedPlan { path })
            }
            _ if text.ends_with(".py") => (stem(text.as_ref()), Spec::File { path: existing(text)?, function: None }),
            _ if text.ends_with(".json") => {
                let path = existing(text)?;
                let solution = solution::Solution::read(&path)?;
                (solution.name.clone(), Spec::File { path, function: Some(solution.entry().1.into()) })
            }
            [.., function] if text.contains(".py:") => (
                function.into(),
                Spec::File {
                    path: existing(&text[..text.len() - function.len() - 1])?,
                    function: Some(function.into()),
                },
            ),
            _ => bail!(
                "unknown implementation {text:?}: use torch[:DEVICE|:compile], paddle[:DEVICE], lastbit[:compatible], plan:NAME, FILE.py, FILE.py:function or SOLUTION.json"
            ),
        };
        Ok(Self { name: name.map_or(own_name, String::from), spec })
    }
}

impl Spec {
    pub fn needs_python(&self) -> bool {
        matches!(self, Self::Torch { .. } | Self::Paddle { .. } | Self::File { .. })
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File { path, .. } | Self::SavedPlan { path } | Self::Saved { path } => Some(path),
            _ => None,
        }
    }

    /// What `--impl` takes to mean this.
    pub fn text(&self) -> String {
        match self {
            Self::Torch { device, compile } => format!("torch:{device}{}", if *compile { ":compile" } else { "" }),
            Self::Paddle { device, flags } => {
                flags.iter().fold(format!("paddle:{device}"), |text, (name, value)| format!("{text}:{name}={value}"))
            }
            Self::File { path, function: Some(function) } => format!("{}:{function}", path.display()),
            Self::File { path, .. } | Self::Saved { path } => path.display().to_string(),
            Self::Kernels { compatible } => if *compatible { "lastbit:compatible" } else { "lastbit" }.into(),
            Self::NamedPlan { name } => format!("plan:{name}"),
            Self::SavedPlan { path } => format!("plan:{}", path.display()),
        }
    }
}

fn read_plan(path: &Path) -> Result<Plan> {
    in_file(
        path,
        Plan::from_json(&crate::text::read_up_to(path, Plan::MAX_BYTES as u64)?)
            .and_then(|plan| plan.check_borrowed().map(|()| plan)),
    )
}

/// Like a kernel that is generic over its dtype, it rounds to whatever its inputs are stored as.
pub fn named_plan(name: &str, formula: Arc<Formula>) -> Box<dyn Implementation> {
    let name = name.to_string();
    Box::new(move |inputs: &[Tensor]| Plan::named(&name, formula.retyped(inputs))?.run(inputs))
}

pub fn saved_plan(path: &Path) -> Result<Box<dyn Implementation>> {
    let plan = read_plan(path)?;
    Ok(Box::new(move |inputs: &[Tensor]| plan.run_with_ones(inputs)))
}
