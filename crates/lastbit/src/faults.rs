//! Tells from an error's message whether the process that raised it can go on.

/// After these errors a device refuses all further work from the process.
const DEVICE_FAULTS: &[&str] = &[
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    // PyTorch ends harmless CUDA errors too with advice on "device-side assertions".
    "device-side assert triggered",
    "launch failure",
    "launch timed out",
    "aicore exception",
    "aicore execution is abnormal",
    "aicore execution times out",
    "aicore trap",
    "vector core exception",
    "vector core execution is abnormal",
    "vector core execution times out",
    "vector core trap",
];

/// After these the process may go on, but what it has leaked or fragmented would fail later cases too.
const MEMORY_ERRORS: &[&str] =
    &["memoryerror", "out of memory", "allocate memory", "unable to allocate", "bad_alloc", "resourceexhausted"];

fn mentions(message: &str, phrases: &[&str]) -> bool {
    let message = message.to_lowercase();
    phrases.iter().any(|phrase| message.contains(phrase))
}

pub fn is_device_fault(message: &str) -> bool {
    mentions(message, DEVICE_FAULTS)
}

pub fn is_out_of_memory(message: &str) -> bool {
    mentions(message, MEMORY_ERRORS)
}
