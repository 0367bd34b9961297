//! From the options about workers to a pool of them, here or on a Ray cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use lastbit_core::{Error, Result, ensure};

use super::options::Workers;
use crate::implementations::{Named, Spec};
use crate::job::Job;
use crate::sweep::{Launch, Pool, Worker};

/// Of this machine, or of its container.
pub fn total_memory() -> usize {
    let number = |text: &str| text.split_whitespace().find_map(|word| word.parse::<usize>().ok());
    let read = |path| std::fs::read_to_string(path).ok().as_deref().and_then(number);
    [read("/proc/meminfo").map(|kib| kib << 10), read("/sys/fs/cgroup/memory.max")]
        .into_iter()
        .flatten()
        .min()
        .unwrap_or(16 << 30)
}

#[derive(serde::Deserialize)]
struct Cluster {
    address: String,
    resource: String,
    slots: usize,
}

/// What a worker takes from a Ray cluster: the first of these that the cluster has.
fn ray_resources(implementations: &[Named]) -> &'static [&'static str] {
    let of = |named: &Named| match &named.spec {
        Spec::Torch { device, .. } | Spec::Paddle { device, .. } if device.starts_with("npu") => Some(&["NPU"][..]),
        Spec::Torch { device, .. } | Spec::Paddle { device, .. } if device != "cpu" => Some(&["GPU"][..]),
        // Only the worker that loads a file can tell which device it is for.
        Spec::File { .. } => Some(&["NPU", "GPU", "CPU"][..]),
        _ => None,
    };
    implementations.iter().filter_map(of).min_by_key(|choices| choices.len()).unwrap_or(&["CPU"])
}

/// The workers, and the process that keeps a Ray cluster up for them.
pub fn pool(workers: &Workers, job: &Job, python: PathBuf, dossiers: usize) -> Result<(Pool, Option<Worker>)> {
    let devices: Vec<usize> = workers.devices.iter().flat_map(|range| range.clone().take(1024)).collect();
    let timeout = Duration::from_secs_f64(workers.timeout.unwrap_or(300.0));
    let count = workers.jobs.map(usize::from);
    let mut pool = Pool {
        python,
        workers: count.unwrap_or(devices.len().max(1)),
        devices,
        ray: None,
        timeout,
        dossiers: Arc::new([dossiers; 2].map(AtomicUsize::new)),
        stopping: Arc::default(),
    };
    let Some(address) = &workers.ray else { return Ok((pool, None)) };
    let arguments = [&["lastbit._ray", "cluster", address], ray_resources(&job.implementations)].concat();
    let arguments = arguments.into_iter().map(String::from).collect();
    let (keeper, greeting) =
        Worker::greet(&Launch { python: pool.python.clone(), arguments, environment: Vec::new() })?;
    let Cluster { address, resource, slots } =
        serde_json::from_str(&greeting).map_err(|cause| Error(cause.to_string()))?;
    ensure!(slots > 0, "the Ray cluster has no {resource}");
    pool.workers = count.map_or(slots, |count| count.min(slots));
    keeper.spare();
    pool.ray = Some((address, resource));
    Ok((pool, Some(keeper)))
}
