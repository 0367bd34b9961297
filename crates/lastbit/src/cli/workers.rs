//! From the options about workers to a pool of them, here or on a Ray cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use lastbit_core::{Error, Result, ensure};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::options::Workers;
use crate::implementations::{Named, Spec};
use crate::job::Job;
use crate::sweep::{Launch, Pool, Worker};

/// What Slurm has granted, which a cluster need not enforce through a control group.
fn slurm_memory() -> Option<u64> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok().filter(|&number| number > 0);
    let per_cpu = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(per_cpu)?.checked_mul(1 << 20)
}

/// Of this machine, or of the container or the job that this process is in.
pub fn total_memory() -> Result<usize> {
    let unknown = |cause| Error::System(format!("the size of memory is unknown: {cause}; give --memory-limit"));
    let (mut system, us) = (System::new().map_err(unknown)?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[us]), false, ProcessRefreshKind::nothing());
    let groups = [system.cgroup_limits(), system.process(us).and_then(|us| us.cgroup_limits())];
    let limits = groups.into_iter().flatten().map(|limits| limits.total_memory).chain(slurm_memory());
    Ok(limits.fold(system.total_memory(), u64::min) as usize)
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
pub fn pool(
    workers: &Workers,
    devices: Vec<Vec<(String, String)>>,
    job: &Job,
    python: PathBuf,
    case_folders: usize,
) -> Result<(Pool, Option<Worker>)> {
    let timeout = Duration::from_secs_f64(workers.timeout.unwrap_or(300.0));
    let count = workers.jobs.map(usize::from);
    let mut pool = Pool {
        python,
        workers: count.unwrap_or(devices.len().max(1)),
        devices,
        ray: None,
        timeout,
        case_folders: Arc::new([case_folders; 2].map(AtomicUsize::new)),
        stopping: Arc::default(),
    };
    let Some(address) = &workers.ray else { return Ok((pool, None)) };
    let arguments = [&["lastbit._worker.cluster", "cluster", address], ray_resources(&job.implementations)].concat();
    let arguments = arguments.into_iter().map(String::from).collect();
    let (keeper, greeting) =
        Worker::greet(&Launch { python: pool.python.clone(), arguments, environment: Vec::new() })?;
    let Cluster { address, resource, slots } =
        serde_json::from_str(&greeting).map_err(|cause| Error::System(cause.to_string()))?;
    ensure!(slots > 0, "the Ray cluster has no {resource}");
    pool.workers = count.map_or(slots, |count| count.min(slots));
    keeper.spare();
    pool.ray = Some((address, resource));
    Ok((pool, Some(keeper)))
}
