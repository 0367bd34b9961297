//! Text files as people save them: UTF-8 or UTF-16, with or without a byte-order mark, or GBK.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use encoding_rs::{DecoderResult, Encoding, GB18030, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use lastbit_core::{Error, Result, ensure};

/// Names the file in an error.
pub fn in_file<T, E: std::fmt::Display>(path: &Path, result: Result<T, E>) -> Result<T> {
    result.map_err(|cause| Error(format!("{}: {cause}", path.display())))
}

/// A path that a worker can be sent. Those travel as JSON, which holds only Unicode.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let whole = in_file(path, std::path::absolute(path))?;
    ensure!(whole.to_str().is_some(), "{}: the path is not UTF-8: rename it", whole.display());
    Ok(whole)
}

fn is_valid(file: &mut (impl Read + Seek), encoding: &'static Encoding) -> std::io::Result<bool> {
    let (mut decoder, mut bytes, mut text) = (encoding.new_decoder(), vec![0; 1 << 14], vec![0; 1 << 17]);
    file.rewind()?;
    loop {
        let count = file.read(&mut bytes)?;
        match decoder.decode_to_utf8_without_replacement(&bytes[..count], &mut text, count == 0).0 {
            DecoderResult::Malformed(..) => return Ok(false),
            _ if count == 0 => return Ok(true),
            _ => {}
        }
    }
}

/// A reader of UTF-8. Bytes that fit no encoding become U+FFFD, and spoil only their own line.
pub fn decoded(mut file: impl Read + Seek) -> std::io::Result<impl BufRead> {
    let mut start = Vec::new();
    file.by_ref().take(4).read_to_end(&mut start)?;
    let encoding = match start[..] {
        [1..=127, 0, _, 0] => UTF_16LE,
        [0, 1..=127, 0, _] => UTF_16BE,
        _ if !is_valid(&mut file, UTF_8)? && is_valid(&mut file, GB18030)? => GB18030,
        _ => UTF_8,
    };
    file.rewind()?;
    Ok(BufReader::new(
        DecodeReaderBytesBuilder::new().encoding(Some(encoding)).bom_override(true).strip_bom(true).build(file),
    ))
}

pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    in_file(path, File::open(path).and_then(decoded))
}

pub fn read(path: &Path) -> Result<String> {
    in_file(path, std::io::read_to_string(open(path)?))
}
