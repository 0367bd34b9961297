//! Each parser, with what must hold for whatever it accepts. A function returns whether the bytes were
//! accepted, and panics on a bug. The fuzz targets and the quick property test both call these.

use std::io::{Cursor, Write};

use lastbit::cases::{self, Body};
use lastbit::files::{self, Bytes, Hints};
use lastbit::report::{self, Summary};
use lastbit::rules::Rule;
use lastbit_core::compare::rule::Sides;
use lastbit_core::{DType, Tensor};

/// The text's encoding, the cutting into cases, and the JSON format.
pub fn cases(bytes: &[u8]) -> bool {
    let decoded = || lastbit::text::decoded(Cursor::new(bytes)).expect("memory can be read");
    assert!(!std::io::read_to_string(decoded()).expect("it is UTF-8").contains('\r'), "a line end was missed");
    let text = decoded();
    let (mut last, mut accepted) = (0, false);
    for case in cases::parse("cases".as_ref(), text) {
        assert!(case.number > last, "two cases would share an id");
        last = case.number;
        if let Body::Call(call) = case.body {
            std::hint::black_box((call.bytes(), call.summary()));
            if call.api.is_none() {
                let again = cases::npu::parse(&call.line()).expect("a reproducer's line can be read");
                assert_eq!(again.to_string(), call.to_string(), "a reproducer would draw other values");
            }
            accepted = true;
        }
    }
    accepted
}

pub fn paddle(bytes: &[u8]) -> bool {
    let Ok(call) = cases::paddle::parse(&String::from_utf8_lossy(bytes)) else { return false };
    std::hint::black_box((call.bytes(), call.summary()));
    let again = cases::paddle::parse(&call.line()).expect("a reproducer's line can be read");
    assert_eq!(again.to_string(), call.to_string(), "a reproducer would draw other values");
    true
}

/// Every tensor that is accepted can be read from end to end.
fn tensors(bytes: &[u8], name: &str) -> bool {
    let Ok(contents) = files::parse(Bytes::new(bytes.to_vec()), name.as_ref(), &Hints::default()) else { return false };
    for tensor in contents.tensors.values().filter(|tensor| tensor.count() > 0) {
        let (count, end) = (tensor.count(), tensor.count().min(64));
        tensor.read(0, &mut vec![0.0; end]);
        assert_eq!(tensor.bytes(count - end, end).len(), end * tensor.dtype().size());
    }
    true
}

pub fn npy(bytes: &[u8]) -> bool {
    tensors(bytes, "x.npy")
}

pub fn npz(bytes: &[u8]) -> bool {
    tensors(bytes, "x.npz")
}

/// A file, or the index of a model's shards.
pub fn safetensors(bytes: &[u8]) -> bool {
    tensors(bytes, "x.safetensors") || !files::folder::shards_in_index(bytes).is_empty()
}

/// Both formats of `torch.save`, and the bare pickles of `paddle.save` and `pickle.dump`.
pub fn checkpoint(bytes: &[u8]) -> bool {
    tensors(bytes, "x.pt")
}

/// The pickle alone, in a sound archive, so that no change is lost to the zip format's checks.
pub fn pickle(bytes: &[u8]) -> bool {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, content) in [("x/data.pkl", bytes), ("x/data/0", &[7; 96]), ("x/data/1", &[9; 48])] {
        archive.start_file(name, stored).expect("the name is new");
        archive.write_all(content).expect("memory can be written");
    }
    checkpoint(&archive.finish().expect("memory can be written").into_inner())
}

/// No rule fails a tensor of ordinary numbers against itself, unless it asks for an error below zero.
pub fn rule(bytes: &[u8]) -> bool {
    let Ok(rule) = Rule::from_toml("rule", &String::from_utf8_lossy(bytes)) else { return false };
    for dtype in [DType::Float16, DType::Float32, DType::Int8] {
        let x = &Tensor::from_values(dtype, &[3], &[0.0, 1.0, -3.0]).expect("three values");
        let sides = Sides { candidate: x, other: x, truth: Some(x), from_floats: true };
        for pair in ["output", "grad_x"].into_iter().flat_map(|name| rule.for_output(name).apply(sides)) {
            assert!(pair.failures.iter().all(|failure| failure.ends_with(">= 0")), "{:?}", pair.failures);
        }
    }
    true
}

/// A line of results.jsonl, and the reports that are made of it.
pub fn results(bytes: &[u8]) -> bool {
    let Ok(record) = lastbit::sweep::store::parse(bytes) else { return false };
    let line = serde_json::to_vec(&record).expect("a record can be written");
    lastbit::sweep::store::parse(&line).expect("what was written can be read");
    let mut summary = Summary::default();
    summary.add(record.clone());
    std::hint::black_box(report::terminal::text(&summary, None));
    let markdown = report::markdown::report(&summary);
    assert!(!markdown.contains('<'), "text became markup");
    std::hint::black_box(report::markdown::analysis(&record, None));
    true
}

/// The `dump.json` of msprobe or `lastbit.record`.
pub fn dump(bytes: &[u8]) -> bool {
    let Ok(dump) = files::msprobe::Dump::parse(&String::from_utf8_lossy(bytes), "".into()) else { return false };
    std::hint::black_box(dump.has_tensors());
    assert!(dump.contents(true, &Hints::default()).tensors.values().all(|statistics| statistics.count() == 4));
    true
}

/// A solution; or a definition on the first line, and a workload after it.
pub fn workloads(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(solution) = lastbit::implementations::solution::Solution::parse(&text) {
        assert!(solution.entry().0.split('/').all(|part| part != ".."), "a file would leave the folder");
        return true;
    }
    let (definition, line) = text.split_once('\n').unwrap_or_default();
    let read = cases::workloads::Definition::parse(definition).and_then(|definition| definition.workload(line));
    let Ok(workload) = read else { return false };
    std::hint::black_box((workload.call.bytes(), workload.call.summary()));
    let sent = serde_json::to_string(&workload).expect("a workload can be written");
    serde_json::from_str::<cases::workloads::Workload>(&sent).expect("a worker can read it");
    true
}

pub fn plan(bytes: &[u8]) -> bool {
    let Ok(plan) = lastbit_core::plan::Plan::from_json(&String::from_utf8_lossy(bytes)) else { return false };
    lastbit_core::plan::Plan::from_json(&plan.to_json()).expect("what was written can be read");
    true
}

/// Triton's IR, with the inline PTX in it.
pub fn ttir(bytes: &[u8]) -> bool {
    lastbit_triton::Kernel::read(&String::from_utf8_lossy(bytes), "triton/").is_ok()
}
