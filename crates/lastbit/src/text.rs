//! Text files as people save them: in any common encoding, with any line ends.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use lastbit_core::{Error, Result, ensure};

/// Names the file in an error.
pub fn in_file<T, E: std::fmt::Display>(path: &Path, result: Result<T, E>) -> Result<T> {
    result.map_err(|cause| Error::Invalid(format!("{}: {cause}", path.display())))
}

/// Text from a user's file without the control characters that a terminal or XML would act on.
pub fn printable(text: &str) -> String {
    let is_harmless = |c: char| (!c.is_control() || c == '\n' || c == '\t') && !matches!(c, '\u{fffe}' | '\u{ffff}');
    text.chars().map(|c| if is_harmless(c) { c } else { '\u{fffd}' }).collect()
}

/// Writes a message to standard error.
pub fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "lastbit: {}", printable(text));
}

/// A path that a worker can be sent. Those travel as JSON, which holds only Unicode.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let whole = in_file(path, std::path::absolute(path))?;
    ensure!(whole.to_str().is_some(), "{}: the path is not UTF-8: rename it", whole.display());
    Ok(whole)
}

/// The detector is slow, so it sees this many blocks from the first that is not ASCII.
const BLOCKS_DETECTED: usize = 16;

fn encoding_of(file: &mut impl Read) -> std::io::Result<&'static Encoding> {
    let (mut detector, mut block, mut left) =
        (EncodingDetector::new(Iso2022JpDetection::Deny), Vec::new(), BLOCKS_DETECTED);
    while left > 0 && file.by_ref().take(1 << 16).read_to_end(&mut block)? > 0 {
        // The detector knows no UTF-16, and only a byte-order mark tells the decoder of it.
        match block[..] {
            [1..=127, 0, _, 0, ..] => return Ok(UTF_16LE),
            [0, 1..=127, 0, _, ..] => return Ok(UTF_16BE),
            _ => left -= usize::from(detector.feed(&block, false)),
        }
        block.clear();
    }
    // A few words fit many encodings. Most case files that are not UTF-8 come from China.
    Ok(detector.guess(Some(b"cn"), Utf8Detection::Allow))
}

/// Makes every line end a line feed. Carriage returns before a line feed belong to it, however many.
struct LineFeeds<R> {
    text: R,
    returns: usize,
}

impl<R: BufRead> Read for LineFeeds<R> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        while self.text.fill_buf()?.starts_with(b"\r") {
            self.text.consume(1);
            self.returns += 1;
        }
        let ahead = self.text.fill_buf()?;
        if self.returns > 0 && !ahead.starts_with(b"\n") {
            let count = self.returns.min(out.len());
            out[..count].fill(b'\n');
            self.returns -= count;
            return Ok(count);
        }
        let count = ahead.iter().take(out.len()).take_while(|&&byte| byte != b'\r').count();
        out[..count].copy_from_slice(&ahead[..count]);
        self.text.consume(count);
        self.returns = 0;
        Ok(count)
    }
}

/// A reader of UTF-8 lines. Bytes that do not fit the encoding become U+FFFD, and spoil only their own line.
pub fn decoded(mut file: impl Read + Seek) -> std::io::Result<impl BufRead> {
    let encoding = encoding_of(&mut file)?;
    file.rewind()?;
    let text = DecodeReaderBytesBuilder::new().encoding(Some(encoding)).bom_override(true).strip_bom(true).build(file);
    Ok(BufReader::new(LineFeeds { text: BufReader::new(text), returns: 0 }))
}

pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    in_file(path, File::open(path).and_then(decoded))
}

/// Refuses a longer file without reading it.
pub fn read_up_to(path: &Path, limit: u64) -> Result<String> {
    let file = in_file(path, path.metadata())?;
    ensure!(file.is_file(), "{}: it is no regular file", path.display());
    ensure!(file.len() <= limit, TooLarge: "{}: it is longer than {} MiB", path.display(), limit >> 20);
    read(path)
}

pub fn read(path: &Path) -> Result<String> {
    in_file(path, std::io::read_to_string(open(path)?))
}
