#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    lastbit_fuzz::ttir(bytes);
});
