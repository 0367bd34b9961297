//! The command line's grammar.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use lastbit_core::DType;
use lastbit_core::verdict::Precision;

use crate::files::Hints;

const EXAMPLES: &str = "Examples:
  lastbit check cases.json --op group_norm --impl torch --impl my_kernel.py
  lastbit explain cases.json --op p_norm --grad --impl torch --emit cuda
  lastbit audit cases.json --op group_norm --only 63 --impl torch --impl my_kernel.py --draw npu-benchmark
  lastbit locate port.py original.py
  lastbit diff npu.safetensors cpu.pt --rule torch
  lastbit judge --op group_norm --inputs inputs.npz --attr num_groups=8 --output npu=y.npy

Exit status: 0 all passed; 1 a failing verdict, a crash or a time-out; 2 bad usage or unreadable input.";

/// Is this kernel right, which side is at fault, why, and what makes the bits match?
#[derive(Parser)]
#[command(name = "lastbit", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Judge implementations against the truth, on every case of some files
    #[command(after_help = "Examples:
  lastbit check cases.json --op group_norm --impl torch --impl kernel.py
  lastbit check task.py --impl candidate.py --grad
  lastbit check task.py --impl candidate.py --hunt --cast bfloat16
  lastbit check configs.txt --impl paddle:gpu --devices 0-7 --out nightly --resume")]
    Check(Sweep),
    /// Find the rounding points that reproduce an implementation's bits
    #[command(after_help = "Examples:
  lastbit explain cases.json --op p_norm --grad --only 2 --impl kernel.py --impl torch
  lastbit explain paddle_lines.txt
  lastbit explain --op group_norm --inputs inputs.safetensors --output y.npy --emit triton
  lastbit explain 11_GroupNorm.json --only 63 --inputs input/ --output output/y.bin")]
    Explain {
        #[command(flatten)]
        sweep: Sweep,
        #[command(flatten)]
        saved: Saved,
        /// Also print the plan as source code
        #[arg(long, value_parser = ["cuda", "c", "triton", "torch"])]
        emit: Option<String>,
        /// Let a plan call the framework's own exp, erf or the like, where no known library has its bits
        #[arg(long)]
        borrow: bool,
    },
    /// Say whether a case is fair under a rule, over many seeds
    #[command(after_help = "Example:
  lastbit audit cases.json --op group_norm --only 63 --impl torch --impl kernel.py --draw npu-benchmark")]
    Audit {
        #[command(flatten)]
        sweep: Sweep,
        /// How many seeds to try
        #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(2..))]
        seeds: u32,
    },
    /// Find the faulty modules of a whole model
    #[command(after_help = "Examples:
  lastbit locate port.py original.py --grad
  lastbit locate npu_dump/step0 original.py

A file defines `model`, or a class `Model` (in PORT also `ModelNew`) and perhaps `get_init_inputs()`.
The inputs come from --inputs, from the dump, or from `get_inputs()` or `inputs` in ORIGINAL.")]
    Locate(Locate),
    /// Compare the tensors of two files or folders
    #[command(after_help = "Examples:
  lastbit diff actual.npy expected.pt
  lastbit diff npu_dump/ cpu_dump/ --rule 'allclose(1e-3,1e-5)' --json
  lastbit diff npu_dump/step0 gpu_dump/step0 --first
  lastbit diff y.bin golden.npy --dtype bfloat16 --shape 2,64,56,56")]
    Diff(Diff),
    /// Judge saved outputs against the truth
    #[command(after_help = "Examples:
  lastbit judge --op group_norm --inputs inputs.npz --attr num_groups=8 --output npu=y.npy --output cpu=y.pt
  lastbit judge --reference model.py --inputs inputs.safetensors --output y.safetensors
  lastbit judge 11_GroupNorm.json --only 63 --inputs input/ --output output/y.bin")]
    Judge {
        /// A JSON case file. It gives the attributes, and the dtypes and shapes of raw .bin files
        #[arg(value_name = "CASE")]
        case: Option<PathBuf>,
        /// The line of the case, if the file has several
        #[arg(long, value_name = "N", requires = "case")]
        only: Option<usize>,
        #[command(flatten)]
        judging: Judging,
        #[command(flatten)]
        saved: Saved,
    },
    /// Render the reports of a results folder, or compare it with an earlier one
    #[command(after_help = "Examples:\n  lastbit report results\n  lastbit report tonight --baseline last-night")]
    Report {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Say what got worse and what got better since this run; exit with 1 on a regression
        #[arg(long, value_name = "DIR")]
        baseline: Option<PathBuf>,
    },
    /// Print the JSON Schema of a line of results.jsonl
    Schema,
}

/// What says which result is right.
#[derive(Args, Clone, Default)]
pub struct Judging {
    /// A built-in operator: p_norm, adaptive_avg_pool2d or group_norm
    #[arg(long, value_name = "NAME", conflicts_with = "reference")]
    pub op: Option<String>,
    /// A Python file with a PyTorch `Model` [default: the .py beside the case file]
    #[arg(long, value_name = "FILE.py")]
    pub reference: Option<PathBuf>,
    /// Judge each gradient too, under a random and an all-ones upstream gradient
    #[arg(long)]
    pub grad: bool,
    /// Fail `rounded` too
    #[arg(long)]
    pub strict: bool,
    /// The format that intermediates may be rounded to [default: the narrowest in the case], or the scheme that the kernel quantises by, such as fp8, mxfp4 or int8
    #[arg(long, value_name = "DTYPE", value_parser = Precision::parse)]
    pub precision: Option<Precision>,
    /// Let an acceptance rule decide the exit status: npu-verifier, bitwise, torch, paddle-api-test, kernelbench, flash-attention, cann-single, cann-mixed, cann-l0, cann-l1, cann-l2, allclose(RTOL,ATOL) or a .toml file
    #[arg(long)]
    pub rule: Option<String>,
    /// Judge a result of another dtype than the reference's, in that dtype
    #[arg(long)]
    pub no_check_dtype: bool,
    /// Seeds the inputs and the reference's parameters
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// The folder for results and reports [default: a new lastbit-results folder]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Replace the results in the folder
    #[arg(long)]
    pub overwrite: bool,
    /// Print one JSON object with a status for each case and implementation, in place of the summary
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Clone, Default)]
pub struct Sweep {
    /// JSON case files, Paddle config files, KernelBench tasks, definitions or workloads of FlashInfer-Bench and SOL-ExecBench, folders of them, or `opinfo` for PyTorch's own operator database
    #[arg(value_name = "CASES")]
    pub cases: Vec<PathBuf>,
    /// torch[:DEVICE|:compile], paddle[:DEVICE][:FLAG=VALUE], lastbit[:compatible], plan:NAME, FILE.py, FILE.py:function or SOLUTION.json
    #[arg(long = "impl", value_name = "[NAME=]SPEC")]
    pub implementations: Vec<String>,
    /// Fills the first float tensor: normal, normal(MEAN,STD), uniform(LOW,HIGH), shifted, small, large, ones, ties, special, npu-benchmark or all
    #[arg(long = "draw", value_name = "DRAW")]
    pub draws: Vec<String>,
    #[command(flatten)]
    pub judging: Judging,
    /// Also try other shapes, layouts, values and parameters on each case, and report the smallest call that fails
    #[arg(long, value_name = "TRIES", num_args = 0..=1, default_missing_value = "300")]
    pub hunt: Option<usize>,
    /// What a hunt may change [default: all of these]
    #[arg(long, value_name = "KINDS", value_delimiter = ',', requires = "hunt")]
    #[arg(value_parser = ["shapes", "layouts", "values", "specials", "scalars", "parameters", "calls"])]
    pub vary: Vec<String>,
    /// Convert the models and the float inputs to this dtype, as KernelBench does
    #[arg(long, value_name = "DTYPE", value_parser = float_dtype, conflicts_with = "op")]
    pub cast: Option<DType>,
    /// Go on with an interrupted run
    #[arg(long, conflicts_with = "overwrite")]
    pub resume: bool,
    /// Write each case's inputs and outputs, for `lastbit judge` on another machine
    #[arg(long)]
    pub save: bool,
    /// How many failing cases get a folder with an analysis and a shrunk reproducer; as many others may too
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub case_folders: usize,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub workers: Workers,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Choosing cases")]
pub struct Filter {
    /// Only these cases, by line
    #[arg(long, value_name = "63,70-73", value_delimiter = ',', value_parser = range)]
    pub only: Vec<RangeInclusive<usize>>,
    /// Only these Paddle functions or `opinfo` operators: a full name, its last part, or a pattern with *
    #[arg(long = "api", value_name = "NAME", value_delimiter = ',')]
    pub apis: Vec<String>,
    /// Only cases whose first tensor has one of these dtypes
    #[arg(long = "dtype", value_name = "DTYPE", value_delimiter = ',', value_parser = DType::parse)]
    pub dtypes: Vec<DType>,
    /// Only cases whose every tensor has at least this many elements
    #[arg(long, value_name = "N")]
    pub min_elements: Option<usize>,
    /// Only cases whose every tensor has at most this many elements
    #[arg(long, value_name = "N")]
    pub max_elements: Option<usize>,
    /// Only every Nth case, starting with the Ith
    #[arg(long, value_name = "I/N", value_parser = shard)]
    pub shard: Option<(usize, usize)>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Workers")]
pub struct Workers {
    /// How many run at once [default: one, or one per device]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub jobs: Option<u16>,
    /// Pin each worker to one of these devices, counted among those that are visible
    #[arg(long, value_name = "0-15", value_delimiter = ',', value_parser = range, conflicts_with = "ray")]
    pub devices: Vec<RangeInclusive<usize>>,
    /// The longest that one call may take [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<f64>,
    /// Skip cases whose tensors take more, such as 512M or 8G [default: a fifth of a worker's share of memory]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory_limit: Option<usize>,
    /// Run the workers on a Ray cluster; without an address, on a local one
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "local")]
    pub ray: Option<String>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Saved tensors")]
pub struct Saved {
    /// The input tensors, by name: a file, or a folder of files such as x.bin
    #[arg(long, value_name = "FILE", requires = "outputs")]
    pub inputs: Option<PathBuf>,
    /// One implementation's outputs
    #[arg(long = "output", value_name = "[NAME=]FILE", num_args = 1.., requires = "inputs")]
    pub outputs: Vec<String>,
    /// An argument that is no tensor, such as num_groups=8 or dim=0,1
    #[arg(long = "attr", value_name = "KEY=VALUE", num_args = 1..)]
    pub attributes: Vec<String>,
    /// The parameters and buffers of the reference's `Model`, by name
    #[arg(long, value_name = "FILE", requires_all = ["inputs", "reference"])]
    pub weights: Option<PathBuf>,
    /// Take the weights of this module, such as model.layers.3.mlp, from a whole model's file
    #[arg(long, value_name = "PATH", requires = "weights")]
    pub weights_prefix: Option<String>,
    /// The dtype of raw data; with a case file, of the outputs alone [default there: the reference's]
    #[arg(long, value_name = "DTYPE", value_parser = DType::parse)]
    pub raw_dtype: Option<DType>,
    /// The shape of raw data
    #[arg(long, value_name = "2,3,4", value_parser = shape)]
    pub shape: Option<Shape>,
}

#[derive(Args, serde::Serialize)]
pub struct Locate {
    /// A Python file with a PyTorch or Paddle model, or a folder of dumps
    pub port: PathBuf,
    /// A Python file with the PyTorch model that says what is right
    pub original: PathBuf,
    /// The model's input tensors, by name or position
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// Judge each module's gradients too
    #[arg(long)]
    pub grad: bool,
    /// Fail `rounded` too
    #[arg(long)]
    pub strict: bool,
    /// Pair a module of the port, and those below it, with one of the original
    #[arg(long = "map", value_name = "PORT_PATH=ORIGINAL_PATH", value_parser = two_paths)]
    pub mapping: Vec<(String, String)>,
    /// Judge only the port's modules whose paths match, such as 'layers.7*'
    #[arg(long, value_name = "PATTERN")]
    pub only: Vec<String>,
    /// Do not judge the port's modules whose paths match
    #[arg(long, value_name = "PATTERN")]
    pub skip: Vec<String>,
    /// The scheme that the port quantises by, such as int8, or the format that it may round to
    #[arg(long, value_name = "DTYPE")]
    pub precision: Option<String>,
    /// Explain the rounding of the N passing modules that differ most
    #[arg(long, value_name = "N", num_args = 0..=1, default_value_t = 0, default_missing_value = "3")]
    pub explain: usize,
    /// Seeds both models' parameters, and the inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// The folder for results and reports [default: a new lastbit-results folder]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Replace the results in the folder
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Args)]
pub struct Diff {
    /// A file of NumPy, safetensors, torch.save or paddle.save, raw data, a folder of them, or a dump of msprobe
    pub actual: PathBuf,
    /// The golden side
    pub expected: PathBuf,
    /// A rule's name (see `lastbit check --help`), allclose(RTOL,ATOL) or a .toml file
    #[arg(long, default_value = crate::rules::DEFAULT)]
    pub rule: String,
    /// For a rule that weighs the errors of ACTUAL against those of EXPECTED: the true tensors
    #[arg(long, value_name = "FILE")]
    pub truth: Option<PathBuf>,
    /// List the tensors in the order of execution, and name the first at which the error jumps or a NaN starts
    #[arg(long)]
    pub first: bool,
    /// Print one JSON object that maps each tensor's name to its figures
    #[arg(long)]
    pub json: bool,
    /// The dtype of raw data
    #[arg(long, value_parser = DType::parse)]
    pub dtype: Option<DType>,
    /// The shape of raw data [default: the other side's]
    #[arg(long, value_name = "2,3,4", value_parser = shape)]
    pub shape: Option<Shape>,
}

#[derive(Clone)]
pub struct Shape(pub Vec<usize>);

pub fn hints(dtype: Option<DType>, shape: Option<&Shape>) -> Hints {
    Hints { dtype, shape: shape.map(|shape| shape.0.clone()), ..Hints::default() }
}

fn float_dtype(text: &str) -> Result<DType, String> {
    let is_usual = |dtype: &DType| dtype.is_float() && dtype.size() > 1;
    DType::parse(text).ok().filter(is_usual).ok_or("expected float16, bfloat16, float32 or float64".into())
}

fn shape(text: &str) -> Result<Shape, String> {
    let sizes = text.split([',', 'x', '[', ']', '(', ')', ' ']).filter(|size| !size.is_empty());
    sizes.map(str::parse).collect::<Result<_, _>>().map(Shape).map_err(|_| "expected sizes such as 2,64,56".into())
}

fn two_paths(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(port, original)| (port.into(), original.into())).ok_or("expected two paths and =".into())
}

fn range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a number, or a range such as 70-73".into()),
    }
}

/// Shards may be counted from 0 or from 1: the last of one count is the first of the other.
fn shard(text: &str) -> Result<(usize, usize), String> {
    match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
        Some((Ok(index), Ok(count))) if count > 0 && index <= count => Ok((index, count)),
        _ => Err("expected I/N, with I at most N".into()),
    }
}

fn seconds(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|seconds| *seconds > 0.0 && *seconds < 1e9)
        .ok_or("expected a positive number of seconds".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    let upper = text.to_uppercase();
    let bare = upper.trim_end_matches('B').trim_end_matches('I');
    let power = "KMGT".chars().position(|unit| bare.ends_with(unit)).map_or(0, |position| position + 1);
    let number = bare[..bare.len() - power.min(1)].trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    number
        .map(|number| (number * 1024f64.powi(power as i32)) as usize)
        .ok_or("expected a size such as 512M or 8G".into())
}
