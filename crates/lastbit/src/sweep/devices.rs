//! `--devices`: which device each worker sees.

use lastbit_core::{Result, bail};

const VISIBILITY: [&str; 5] = [
    "CUDA_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "XPU_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];

/// Where a variable lists the devices that this process was given, a number counts among those, as it does in a
/// framework. Numbers that only make sense as entries of the list are taken so.
fn within(devices: &[usize], name: &str, allocation: &str) -> Result<Vec<String>> {
    let given: Vec<&str> = allocation.split(',').map(str::trim).collect();
    let numbers: Vec<String> = devices.iter().map(usize::to_string).collect();
    match devices.iter().map(|&nth| given.get(nth).map(|entry| entry.to_string())).collect() {
        // All devices of this kind were hidden, and stay so.
        _ if matches!(given[..], ["" | "-1" | "NoDevFiles"]) => Ok(vec![allocation.into(); devices.len()]),
        Some(counted) => Ok(counted),
        None if numbers.iter().all(|number| given.contains(&&number[..])) => Ok(numbers),
        None => bail!("--devices must be from 0 to {}: {name}={allocation} allows no others", given.len() - 1),
    }
}

/// For each device, the variables that show a worker only that one.
pub fn visibility(devices: &[usize]) -> Result<Vec<Vec<(String, String)>>> {
    let mut environments = vec![Vec::new(); devices.len()];
    for name in VISIBILITY {
        let values = match std::env::var(name) {
            Ok(allocation) => within(devices, name, &allocation)?,
            // HIP reads CUDA's variable too, unless its own is set.
            Err(_) if name == "HIP_VISIBLE_DEVICES" => continue,
            Err(_) => devices.iter().map(usize::to_string).collect(),
        };
        environments.iter_mut().zip(values).for_each(|(environment, value)| environment.push((name.into(), value)));
    }
    Ok(environments)
}
