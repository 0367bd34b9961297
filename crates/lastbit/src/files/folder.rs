//! The tensors of every file below a folder, named by their paths, and the files that were left out.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use lastbit_core::{Result, ensure};

use super::{Bytes, Contents, Format, Hints, Omission, is_binary, parse_as};
use crate::cases::has_extension;
use crate::text::in_file;
use crate::tree::Tree;

/// A file with one of these that cannot be read is an error.
const READABLE: &[&str] = &["npy", "npz", "safetensors", "pt", "pth", "bin", "raw"];
const RAW: &[&str] = &["bin", "raw"];

/// A file with one of these holds tensors, even if it is in no known format.
const OF_TENSORS: &[&str] = &[
    "ckpt",
    "distcp",
    "gguf",
    "h5",
    "hdf5",
    "mat",
    "msgpack",
    "onnx",
    "pb",
    "pdiparams",
    "pdopt",
    "pdparams",
    "pdtensor",
    "pkl",
    "tar",
    "tflite",
];

/// A file with one of these holds no tensor, although it is no text.
const OF_OTHER_THINGS: &[&str] = &["gif", "jpeg", "jpg", "log", "o", "pdf", "png", "pyc", "so", "txt"];

/// Where a tensor is.
#[derive(Clone)]
pub struct Origin {
    /// Below the folder that was read.
    pub folder: PathBuf,
    /// Within its file.
    pub name: String,
    /// Its file may be one of several, among which the tensors were split in any way.
    pub is_shard: bool,
}

/// One file of a folder.
struct Member {
    /// Below the folder.
    path: PathBuf,
    contents: Contents,
}

/// For `model-00001-of-00003`: `model` and 3.
fn shard_of(stem: &str) -> Option<(&str, usize)> {
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (whole, nth) = rest.rsplit_once('-')?;
    nth.parse::<usize>().ok().and(count.parse().ok()).map(|count| (whole, count))
}

/// A path without its extension, of which `.pth.tar` is one.
fn stem(path: &Path) -> String {
    let stem = path.with_extension("");
    let is_double = has_extension(path, &["tar"]) && has_extension(&stem, &["pth", "pt", "ckpt"]);
    if is_double { stem.with_extension("") } else { stem }.display().to_string()
}

fn parse(format: Option<Format>, bytes: Bytes, path: &Path, folder: &Path, hints: &Hints) -> Result<Contents> {
    let mut contents = parse_as(format, bytes, hints)?;
    let is_shard = format == Some(Format::Safetensors) || shard_of(&stem(path)).is_some();
    let origin = |name: &String| (name.clone(), Origin { folder: folder.into(), name: name.clone(), is_shard });
    contents.origins = contents.tensors.keys().map(origin).collect();
    Ok(contents)
}

/// A file that was named by itself, which is raw data if it is nothing else.
pub(super) fn lone(path: &Path, hints: &Hints) -> Result<Contents> {
    let bytes = Bytes::open(path)?;
    parse(Format::of(bytes.as_ref(), path, hints)?, bytes, path, "".as_ref(), hints)
}

/// Nothing, if the file is in no known format.
fn member(file: &Path, path: &Path, hints: &Hints) -> Result<Option<Contents>> {
    // Opening a pipe would wait for ever.
    if !file.is_file() && !has_extension(file, READABLE) {
        return Ok(None);
    }
    ensure!(file.is_file(), "it is no regular file, or a link to nothing");
    let bytes = Bytes::open(file)?;
    let format = Format::of(bytes.as_ref(), file, hints)?;
    let is_known = format.is_some() || has_extension(file, RAW);
    is_known.then(|| parse(format, bytes, path, path.parent().unwrap_or(path), hints)).transpose()
}

impl Member {
    /// A shard's tensors are named as the whole file's would be. A file's only tensor takes the file's name.
    fn name_of(&self, inner: &str, in_full: bool) -> String {
        let stem = if in_full { self.path.display().to_string() } else { stem(&self.path) };
        match shard_of(&stem).filter(|_| !in_full && !inner.is_empty()) {
            Some((whole, _)) => format!("{whole}/{inner}"),
            None if self.contents.tensors.len() == 1 => stem,
            None => format!("{stem}/{inner}"),
        }
    }

    fn names(&self) -> impl Iterator<Item = String> {
        self.contents.tensors.keys().map(|inner| self.name_of(inner, false))
    }
}

fn missing_shards(members: &[Member]) -> Vec<Omission> {
    let mut present: IndexMap<(String, usize), usize> = IndexMap::new();
    for member in members {
        if let Some((whole, count)) = shard_of(&stem(&member.path)) {
            *present.entry((whole.into(), count)).or_default() += 1;
        }
    }
    let omission = |((whole, count), found): ((String, usize), usize)| {
        (found < count).then(|| Omission::unread(&whole, &format!("only {found} of its {count} shards are there")))
    };
    present.into_iter().filter_map(omission).collect()
}

/// The files that an index such as `model.safetensors.index.json` names.
pub fn shards_in_index(index: &[u8]) -> BTreeSet<String> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    serde_json::from_slice(index).map(|index: Index| index.weight_map.into_values().collect()).unwrap_or_default()
}

/// Those that their names do not give away. An index without any of its files is for a format that was left behind.
fn shards_missing_beside(index: &Path) -> Vec<PathBuf> {
    let is_index = index.to_string_lossy().ends_with(".index.json");
    let Some(bytes) = is_index.then(|| regular(index)).flatten() else { return Vec::new() };
    let shards = shards_in_index(bytes.as_ref()).into_iter().map(|name| index.with_file_name(name));
    let (present, missing): (Vec<_>, Vec<_>) = shards.partition(|shard| shard.exists());
    missing.into_iter().filter(|shard| !present.is_empty() && shard_of(&stem(shard)).is_none()).collect()
}

pub(super) fn read(folder: &Path, hints: &Hints) -> Result<Contents> {
    let (tree, mut all, mut members) = (Tree::of(folder)?, Contents::default(), Vec::new());
    let below = |file: &Path| file.strip_prefix(folder).unwrap_or(file).to_path_buf();
    let mut omit = |file: &Path, cause: &str, hides_tensors| {
        all.omitted.push(Omission { name: below(file).display().to_string(), cause: cause.into(), hides_tensors })
    };
    for file in &tree.files {
        match member(file, &below(file), hints) {
            Ok(Some(contents)) if contents.tensors.is_empty() && contents.omitted.is_empty() => {
                omit(file, "no tensor was found in it", false)
            }
            Ok(Some(contents)) => members.push(Member { path: below(file), contents }),
            Ok(None) if holds_numbers_as_text(file) => omit(file, "it holds numbers as text, which are not read", true),
            Ok(None) => omit(file, "it is in no known tensor format", has_extension(file, OF_TENSORS)),
            Err(cause) if has_extension(file, READABLE) => return in_file(file, Err(cause)),
            Err(cause) => omit(file, &cause.to_string(), true),
        }
        shards_missing_beside(file).iter().for_each(|shard| omit(shard, "an index names it, but it is missing", true));
    }
    for path in &tree.hidden {
        let files = if path.is_dir() { Tree::of(path).unwrap_or_default().files } else { vec![path.clone()] };
        let unread: Vec<&PathBuf> = files.iter().filter(|file| is_tensor_file(file)).collect();
        unread.iter().for_each(|file| omit(file, "it is hidden", true));
        if unread.is_empty() {
            omit(path, "it is hidden", false);
        }
    }
    all.omitted.extend(missing_shards(&members));

    let mut uses: HashMap<String, usize> = HashMap::new();
    members.iter().flat_map(Member::names).for_each(|name| *uses.entry(name).or_default() += 1);
    for member in &members {
        // Files such as `x.npy` and `x.ckpt` keep their extensions.
        let in_full = member.names().any(|name| uses[&name] > 1);
        let Member { path, contents } = member;
        for (inner, tensor) in &contents.tensors {
            let name = member.name_of(inner, in_full);
            all.shapeless.extend(contents.shapeless.iter().map(|_| name.clone()));
            all.origins.insert(name.clone(), contents.origins[inner].clone());
            let is_new = all.tensors.insert(name.clone(), tensor.clone()).is_none();
            ensure!(is_new, "{}: two files hold a tensor named {name}", folder.display());
        }
        let within = |inner: &str| format!("{}/{inner}", stem(path));
        all.values.extend(contents.values.iter().map(|(inner, value)| (within(inner), value.clone())));
        all.others.extend(contents.others.iter().map(|inner| within(inner)));
        all.omitted.extend(contents.omitted.iter().map(|omission| {
            Omission::unread(format!("{}/{}", path.display(), omission.name).trim_end_matches('/'), &omission.cause)
        }));
    }
    Ok(all)
}

fn regular(path: &Path) -> Option<Bytes> {
    path.is_file().then(|| Bytes::open(path).ok()).flatten()
}

fn is_tensor_file(path: &Path) -> bool {
    let is_known = |bytes: Bytes| matches!(Format::of(bytes.as_ref(), path, &Hints::default()), Ok(Some(_)));
    // macOS leaves a `._NAME` beside each file that it copies.
    let is_sidecar = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
    !is_sidecar && has_extension(path, READABLE) && (has_extension(path, RAW) || regular(path).is_some_and(is_known))
}

/// Whether most words at the start of a file are numbers, as from `savetxt`, in a CSV file or in a JSON array.
fn holds_numbers_as_text(path: &Path) -> bool {
    let mut start = Vec::new();
    if path.is_file() && !has_extension(path, &["log"]) {
        let _ = crate::text::open(path).map(|text| text.take(1 << 16).read_to_end(&mut start));
    }
    let is_number = |word: &str| {
        let word = word.trim_matches('"');
        let is_hexadecimal = word.strip_prefix("0x").is_some_and(|digits| u64::from_str_radix(digits, 16).is_ok());
        is_hexadecimal || word.parse::<f64>().is_ok() || (word.ends_with('j') && word.contains(['+', '-']))
    };
    let text = String::from_utf8_lossy(&start);
    let share_in = |text: &str| {
        let words = text.split(|c: char| c.is_whitespace() || ",;:[](){}".contains(c)).filter(|word| !word.is_empty());
        let (numbers, all) = words.fold((0, 0), |(numbers, all), word| (numbers + u32::from(is_number(word)), all + 1));
        f64::from(numbers) / f64::from(all)
    };
    let is_from_a_terminal = start.contains(&0x1b);
    // The first line may name the columns.
    !is_binary(&start)
        && !is_from_a_terminal
        && (share_in(&text) > 0.65 || text.split_once('\n').is_some_and(|(_, rest)| share_in(rest) > 0.9))
}

/// Whether two files have the same bytes.
pub fn are_identical(a: &Path, b: &Path) -> bool {
    regular(a).zip(regular(b)).is_some_and(|(a, b)| a.as_ref() == b.as_ref())
}

/// Whether a file is binary data of an unknown kind, which may well be tensors.
pub fn is_unknown_data(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_unknown = |bytes: &[u8]| matches!(Format::of(bytes, path, &Hints::default()), Ok(None));
    !is_hidden
        && !has_extension(path, OF_OTHER_THINGS)
        && regular(path).is_some_and(|bytes| is_binary(bytes.as_ref()) && is_unknown(bytes.as_ref()))
}
