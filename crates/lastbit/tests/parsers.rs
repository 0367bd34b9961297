//! The fuzz targets on a few thousand seeded mutations of their seed files.

#[path = "../../../fuzz/parsers.rs"]
mod parsers;

use lastbit_core::numbers::random::Key;

const MUTATIONS: u64 = 3000;

/// Pieces that lead parsers to their limits.
const PIECES: [&[u8]; 10] = [
    b"18446744073709551615",
    b"4294967296",
    b"-1",
    b"1e999",
    b"[[[[",
    b"\"",
    b"\n",
    &[0xff; 8],
    &[0; 4],
    "\u{feff}<\u{4e2d}".as_bytes(),
];

fn mutated(mut bytes: Vec<u8>, key: Key) -> Vec<u8> {
    for step in 0..=key.below(0, 3) as u64 {
        let key = key.part(step);
        let at = key.below(1, bytes.len() + 1);
        let end = bytes.len().min(at + 1 + key.below(2, 2) * key.below(3, 16));
        let new = match key.below(4, 6) {
            0 => Vec::new(),
            1 => bytes[at..end].repeat(2),
            2 => PIECES[key.below(5, PIECES.len())].to_vec(),
            3 => vec![b'0' + key.below(5, 10) as u8; end - at],
            4 => vec![key.bits(5) as u8; end - at],
            _ => return bytes[..at].to_vec(),
        };
        bytes.splice(at..end, new);
    }
    bytes
}

fn survives_mutations(name: &str, accepts: fn(&[u8]) -> bool) {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds").join(name);
    let files = lastbit::tree::Tree::of(&folder).unwrap().files;
    let seeds: Vec<Vec<u8>> = files.iter().map(|file| std::fs::read(file).unwrap()).collect();
    for (file, seed) in files.iter().zip(&seeds) {
        assert!(accepts(seed), "{} is refused", file.display());
    }
    let mutation = |nth: u64| mutated(seeds[nth as usize % seeds.len()].clone(), Key::new(nth).named(name));
    let accepted = (0..MUTATIONS).filter(|&nth| accepts(&mutation(nth))).count() as u64;
    assert!((1..MUTATIONS).contains(&accepted), "{accepted} were accepted: the mutations reach only one outcome");
}

macro_rules! properties {
    ($($name:ident)*) => {
        $(#[test]
        fn $name() {
            survives_mutations(stringify!($name), parsers::$name);
        })*
    };
}

properties!(cases paddle npy npz safetensors checkpoint pickle rule results plan dump workloads ttir);
