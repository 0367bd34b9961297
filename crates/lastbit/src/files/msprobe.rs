//! A dump of msprobe or `lastbit.record`: `dump.json` lists each call's tensors, in the order of execution.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use lastbit_core::{Error, Result, Tensor, bail, ensure};
use serde_json::{Map, Value};

use super::statistics::{Statistics, float_dtype};
use super::{Contents, Hints, Omission, mindspore};
use crate::text::{self, in_file};
use crate::tree::Tree;

const FILE_NAME: &str = "dump.json";

/// The limits on a dump's JSON files: their bytes, their nesting, and the bytes of a tensor's name.
const LONGEST: u64 = 1 << 30;
const DEEPEST: usize = 64;
const MAX_NAME: usize = 4096;

/// A call's fields in the order that their tensors arise. Any other holds a parameter's gradient.
const FIELDS: [(&str, &str); 5] = [
    ("parameters", "parameters"),
    ("input_args", "input"),
    ("input", "input"),
    ("input_kwargs", "kwargs"),
    ("output", "output"),
];

pub struct Dump {
    folder: PathBuf,
    /// What `dump.json` says of each tensor, by name.
    entries: Vec<(String, Map<String, Value>)>,
}

fn ensure_shallow(text: &str) -> Result<()> {
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    for byte in text.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        ensure!(depth <= DEEPEST, TooLarge: "it nests deeper than {DEEPEST} levels");
    }
    Ok(())
}

/// The text of one of a dump's JSON files, if it is within the limits.
pub fn text_of(path: &Path) -> Result<String> {
    let text = text::read_up_to(path, LONGEST)?;
    in_file(path, ensure_shallow(&text)).map(|()| text)
}

/// Python writes `NaN` and `Infinity` bare, which is no JSON. This makes strings of them.
fn with_quoted_specials(text: &str) -> String {
    let (mut quoted, mut rest, mut in_string) = (String::new(), text, false);
    while let Some(first) = rest.chars().next() {
        let special = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word));
        let escaped = if in_string && first == '\\' { rest[1..].chars().next().map_or(0, char::len_utf8) } else { 0 };
        let (part, after) = rest.split_at(special.map_or(first.len_utf8() + escaped, str::len));
        let quote = if special.is_some() { "\"" } else { "" };
        quoted.extend([quote, part, quote]);
        (rest, in_string) = (after, in_string != (first == '"'));
    }
    quoted
}

fn collect(name: String, value: &Value, entries: &mut Vec<(String, Map<String, Value>)>) -> Result<()> {
    ensure!(name.len() <= MAX_NAME, TooLarge: "the name {name:.40}... is longer than {MAX_NAME} bytes");
    match value {
        Value::Object(fields) => match fields.get("type").and_then(Value::as_str) {
            // Also a subclass, such as `DTensor`.
            Some(kind) if kind.ends_with("Tensor") => entries.push((name, fields.clone())),
            Some(_) => {}
            None => fields.iter().try_for_each(|(key, item)| collect(format!("{name}.{key}"), item, entries))?,
        },
        Value::Array(items) => {
            items.iter().enumerate().try_for_each(|(nth, item)| collect(format!("{name}.{nth}"), item, entries))?
        }
        _ => {}
    }
    Ok(())
}

fn file_of(entry: &Map<String, Value>) -> Option<&std::ffi::OsStr> {
    entry.get("data_name")?.as_str().filter(|name| *name != "-1").and_then(|name| Path::new(name).file_name())
}

/// NumPy has no bfloat16, so MindSpore's tensors of it are saved as float32.
fn in_own_dtype(saved: Tensor, entry: &Map<String, Value>) -> Tensor {
    let own = float_dtype(entry).filter(|own| saved.dtype().is_float() && own.size() < saved.dtype().size());
    own.map_or(saved.clone(), |own| saved.cast(own))
}

impl Dump {
    /// The dump in or below a folder. None if there is none.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let mut files = if path.is_dir() { Tree::of(path)?.files } else { vec![path.into()] };
        files.retain(|file| file.file_name().is_some_and(|name| name == FILE_NAME));
        let file = match &files[..] {
            [] => return Ok(None),
            [file] => file,
            [first, ..] => {
                let (count, example) = (files.len(), first.with_file_name(""));
                bail!("{} holds {count} dumps: name one, such as {}", path.display(), example.display())
            }
        };
        in_file(file, Self::parse(&text_of(file)?, file.with_file_name("dump_tensor_data"))).map(Some)
    }

    /// The text of `dump.json`, whose tensors lie in `folder`.
    pub fn parse(text: &str, folder: PathBuf) -> Result<Self> {
        let json: Value =
            serde_json::from_str(&with_quoted_specials(text)).map_err(|cause| Error::Invalid(cause.to_string()))?;
        let Some(calls) = json.get("data").and_then(Value::as_object) else { bail!("it has no object named \"data\"") };
        let mut entries = Vec::new();
        for (key, call) in calls {
            let Some(fields) = call.as_object() else { continue };
            let known = FIELDS.iter().filter_map(|(field, label)| Some((*label, fields.get(*field)?)));
            let others = fields.iter().filter(|(field, _)| FIELDS.iter().all(|(known, _)| known != field));
            for (label, value) in known.chain(others.map(|(field, value)| (&field[..], value))) {
                collect(format!("{key}.{label}"), value, &mut entries)?;
            }
        }
        Ok(Self { folder, entries })
    }

    /// Whether it holds more than each tensor's statistics.
    pub fn has_tensors(&self) -> bool {
        self.entries.iter().any(|(_, entry)| file_of(entry).is_some())
    }

    fn is_of_mindspore(&self) -> bool {
        self.entries.iter().any(|(_, entry)| entry["type"].as_str().is_some_and(|kind| kind.starts_with("mindspore")))
    }

    /// Whether both come from one framework.
    pub fn is_named_like(&self, other: &Self) -> bool {
        self.is_of_mindspore() == other.is_of_mindspore()
    }

    /// Where one dump is MindSpore's and the other PyTorch's, gives each tensor the name of its partner in `other`.
    pub fn named_like(mut self, other: &Self) -> Self {
        if !self.is_named_like(other) {
            let [ours, theirs] =
                [other, &self].map(|dump| dump.entries.iter().map(|entry| &entry.0[..]).collect::<Vec<_>>());
            let mut partners = mindspore::partners(&ours, &theirs);
            self.entries.iter_mut().for_each(|(name, _)| *name = partners.remove(name).unwrap_or(name.clone()));
        }
        self
    }

    pub fn statistics(&self) -> HashMap<String, Statistics> {
        self.entries.iter().filter_map(|(name, entry)| Some((name.clone(), Statistics::of(entry)?))).collect()
    }

    pub fn contents(&self, only_statistics: bool, hints: &Hints) -> Contents {
        let mut contents = Contents::default();
        for (name, entry) in &self.entries {
            let tensor = match file_of(entry) {
                _ if only_statistics => {
                    Statistics::of(entry).map(|own| own.tensor()).ok_or(Error::Invalid("it has no statistics".into()))
                }
                None => Err(Error::Invalid("it was not saved".into())),
                Some(file) => super::read(&self.folder.join(file), hints).and_then(|file| {
                    let tensor = file.tensors.into_values().next().map(|tensor| in_own_dtype(tensor, entry));
                    tensor.ok_or(Error::Invalid("its file holds no tensor".into()))
                }),
            };
            match tensor {
                Ok(tensor) => drop(contents.tensors.insert(name.clone(), tensor)),
                Err(cause) => contents.omitted.push(Omission::unread(name, &cause.to_string())),
            }
        }
        contents
    }
}
