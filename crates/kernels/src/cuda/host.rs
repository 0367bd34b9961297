//! Builds the CUDA source with the C++ compiler (`CXX`, or `c++`), and runs its threads in a loop.
#![expect(unsafe_code, reason = "it loads and calls the library that it has just built")]

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use libloading::Library;

use super::Variant;
use crate::{DType, Error, Result};

fn failed(reason: impl std::fmt::Display) -> Error {
    Error::Cuda(format!("the host build failed: {reason}"))
}

pub(super) fn launch(variant: Variant, kernel: &str, blocks: u32, threads: u32, arguments: &[u64]) -> Result<()> {
    static LIBRARIES: [[OnceLock<Result<Library>>; 2]; DType::ALL.len()] =
        [const { [const { OnceLock::new() }; 2] }; _];
    let library =
        LIBRARIES[variant.dtype as usize][usize::from(variant.wide_index)].get_or_init(|| build(&variant.source()));
    let library = library.as_ref().map_err(Error::clone)?;
    // SAFETY: `HOST_ENTRY` gives every kernel this signature. The walks stay inside the tensors' layouts.
    unsafe {
        let run = library.get::<unsafe extern "C" fn(*const u64, u32, u32)>(format!("run_{kernel}")).map_err(failed)?;
        run(arguments.as_ptr(), blocks, threads);
    }
    Ok(())
}

pub(super) fn build(source: &str) -> Result<Library> {
    static BUILDS: AtomicUsize = AtomicUsize::new(0);
    let (build, time) = (BUILDS.fetch_add(1, Ordering::Relaxed), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let folder = std::env::temp_dir().join(format!("lastbit-{}-{build}-{}", std::process::id(), time.as_nanos()));
    // The folder is new and private, so nobody else can have put a library there.
    let mut creator = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut creator, 0o700);
    creator.create(&folder).map_err(failed)?;
    let path = folder.join(libloading::library_filename("kernels"));
    // SAFETY: the library has no initialisers.
    let library = compile(source, &path).and_then(|()| unsafe { Library::new(&path) }.map_err(failed));
    let _ = std::fs::remove_dir_all(&folder);
    library
}

fn compile(source: &str, library: &Path) -> Result<()> {
    let compiler = std::env::var_os("CXX").unwrap_or_else(|| "c++".into());
    let mut child = Command::new(&compiler)
        .args(["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-", "-o"])
        .arg(library)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| failed(format!("cannot run {}: {error}", compiler.display())))?;
    let written = child
        .stdin
        .take()
        .expect("stdin is piped")
        .write_all([include_str!("source/host.h"), source].concat().as_bytes());
    let output = child.wait_with_output().map_err(failed)?;
    if output.status.success() { written.map_err(failed) } else { Err(failed(String::from_utf8_lossy(&output.stderr))) }
}
