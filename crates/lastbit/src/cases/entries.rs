//! Cuts a case file into entries: one per line, or one per object where JSON spans lines.

use std::collections::VecDeque;
use std::io::{BufRead, Read};

use lastbit_core::{Error, Result};

/// The longest entry, in bytes.
const LONGEST: usize = 1 << 20;

pub struct Entry {
    /// Where it starts.
    pub line: usize,
    pub number: usize,
    pub text: Result<String>,
}

/// Follows JSON's nesting without parsing it.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_comment: bool,
    text: Vec<u8>,
    start: usize,
}

pub struct Entries<R> {
    reader: R,
    line: usize,
    count: usize,
    /// Whether entries span lines; the first one decides.
    spans_lines: Option<bool>,
    scanner: Scanner,
    ready: VecDeque<Entry>,
    ended: bool,
}

fn is_comment(line: &str) -> bool {
    line.starts_with('#') || line.starts_with("//")
}

fn too_long() -> Error {
    Error::TooLarge(format!("the case is longer than {} MiB", LONGEST >> 20))
}

impl<R: BufRead> Entries<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            line: 1,
            count: 0,
            spans_lines: None,
            scanner: Scanner::default(),
            ready: VecDeque::new(),
            ended: false,
        }
    }

    fn push(&mut self, line: usize, text: Result<String>) {
        self.count += 1;
        self.ready.push_back(Entry {
            line,
            number: if self.spans_lines == Some(true) { self.count } else { line },
            text,
        });
    }

    fn flush(&mut self) {
        let bytes = std::mem::take(&mut self.scanner.text);
        let text = String::from_utf8_lossy(&bytes).trim().to_string();
        if !text.is_empty() {
            self.push(self.scanner.start, if bytes.len() > LONGEST { Err(too_long()) } else { Ok(text) });
        }
    }

    fn scan(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let scanner = &mut self.scanner;
            let between = scanner.depth == 0 && scanner.text.is_empty();
            scanner.in_comment = byte != b'\n' && (scanner.in_comment || (!scanner.in_string && b"#/".contains(&byte)));
            if scanner.in_comment || (between && (byte.is_ascii_whitespace() || b"[],".contains(&byte))) {
                continue;
            }
            if scanner.depth == 0 && byte == b'{' {
                self.flush();
            }
            let scanner = &mut self.scanner;
            scanner.start = if scanner.text.is_empty() { self.line } else { scanner.start };
            if scanner.text.len() <= LONGEST {
                scanner.text.push(byte);
            }
            match byte {
                _ if scanner.escaped => scanner.escaped = false,
                b'\\' => scanner.escaped = scanner.in_string,
                b'"' => scanner.in_string = !scanner.in_string,
                b'\n' => scanner.in_string = false,
                b'{' if !scanner.in_string => scanner.depth += 1,
                b'}' if !scanner.in_string && scanner.depth > 0 => {
                    scanner.depth -= 1;
                    if scanner.depth == 0 {
                        self.flush();
                    }
                }
                _ => {}
            }
        }
    }

    fn read_line(&mut self) -> std::io::Result<()> {
        let mut bytes = Vec::new();
        self.ended = self.reader.by_ref().take(LONGEST as u64 + 1).read_until(b'\n', &mut bytes)? == 0;
        let (text, mut is_whole) = (String::from_utf8_lossy(&bytes), bytes.ends_with(b"\n"));
        // Joined files have a byte-order mark in the middle.
        let line = text.trim().trim_start_matches('\u{feff}');
        if self.spans_lines.is_none() && !line.is_empty() && !is_comment(line) {
            let continues_indented = self.reader.fill_buf()?.first().is_some_and(|next| b" \t".contains(next));
            let opens = line.starts_with('{')
                && (line == "{" || line.ends_with(['[', '{']) || (continues_indented && line.ends_with(',')));
            self.spans_lines = Some(
                opens
                    || line == "["
                    || line.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', '['])),
            );
        }
        if self.spans_lines == Some(true) {
            self.scan(&bytes);
        } else if bytes.len() > LONGEST {
            if !is_whole {
                is_whole = self.reader.skip_until(b'\n')? > 0;
            }
            self.push(self.line, Err(too_long()));
        } else if !line.is_empty() && !is_comment(line) {
            self.push(self.line, Ok(line.strip_suffix("},").map_or(line.into(), |object| format!("{object}}}"))));
        }
        self.line += usize::from(is_whole);
        Ok(())
    }
}

impl<R: BufRead> Iterator for Entries<R> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        while self.ready.is_empty() && !self.ended {
            if let Err(cause) = self.read_line() {
                self.ended = true;
                self.push(self.line, Err(Error::System(format!("cannot read on: {cause}"))));
            }
            if self.ended {
                self.flush();
            }
        }
        self.ready.pop_front()
    }
}
