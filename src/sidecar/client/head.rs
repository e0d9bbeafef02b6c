//! Rewrites the head of an answer that Go reads into one that hyper reads too.
//!
//! Go takes any HTTP version, folded lines, names with spaces, any number of headers and 10 MB in all. A denial must
//! not be lost to one of those.

use std::io;

use hyper::header::{HeaderName, HeaderValue};

/// Go's limit.
const MAX_READ: usize = 10 << 20;
/// Past these, only the headers that bear on the answer's meaning are kept.
const KEPT_BYTES: usize = 256 << 10;
const KEPT_HEADERS: usize = MAX_HEADERS - 10;
const KEPT_REASON: usize = 100;
/// What a rewritten head stays within.
pub(super) const MAX_BYTES: usize = 2 * KEPT_BYTES;
/// What hyper has room for on its stack.
const MAX_HEADERS: usize = 100;
const MEANINGFUL: [&str; 7] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "location",
    "retry-after",
    "transfer-encoding",
];

#[derive(Default)]
pub(super) struct Rewriter {
    read: usize,
    /// The line being read, with the lines that it continues, cut off past what could be kept.
    line: Vec<u8>,
    /// The last byte was a line feed, so the next says whether `line` goes on.
    at_break: bool,
    headers: usize,
    head: Vec<u8>,
}

impl Rewriter {
    /// Takes the next bytes of an answer. Once the final head has ended, returns it with the bytes that followed.
    pub fn push(&mut self, mut bytes: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.read += bytes.len();
        self.head.reserve(bytes.len().min(KEPT_BYTES));
        while let Some(&first) = bytes.first() {
            let is_folded = matches!(first, b' ' | b'\t') && !self.head.is_empty();
            if std::mem::take(&mut self.at_break) && !is_folded {
                self.end_line()?;
            }
            let end = memchr::memchr(b'\n', bytes);
            let (piece, rest) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
            self.line.extend_from_slice(piece.get(..KEPT_BYTES.saturating_sub(self.line.len())).unwrap_or(piece));
            bytes = rest;
            if matches!(&*self.line, b"\n" | b"\r\n") && !self.head.is_empty() {
                if !self.is_interim() {
                    self.head.extend_from_slice(b"\r\n");
                    self.head.extend_from_slice(rest);
                    return Ok(Some(std::mem::take(&mut self.head)));
                }
                *self = Self { read: self.read, ..Self::default() };
            } else if end.is_some() {
                self.line.truncate(self.line.trim_ascii_end().len());
                self.at_break = true;
            }
        }
        let start = if self.head.is_empty() { &self.line } else { &self.head };
        if self.read > MAX_READ || !start.iter().zip(b"HTTP/").all(|(ours, wanted)| ours == wanted) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(None)
    }

    fn end_line(&mut self) -> io::Result<()> {
        if self.head.is_empty() {
            self.status_line().ok_or(io::ErrorKind::InvalidData)?;
        } else if self.keeps_line() {
            self.head.extend_from_slice(&self.line);
            self.headers += 1;
        } else {
            self.line.clear();
            return Ok(());
        }
        self.head.extend_from_slice(b"\r\n");
        self.line.clear();
        Ok(())
    }

    fn status_line(&mut self) -> Option<()> {
        let (version, rest) = self.line.strip_prefix(b"HTTP/")?.split_at_checked(3)?;
        let (status, reason) = rest.trim_ascii_start().split_at_checked(3)?;
        self.head.extend_from_slice(if version < b"1.1".as_slice() { b"HTTP/1.0 " } else { b"HTTP/1.1 " });
        self.head.extend_from_slice(status);
        let is_text = |byte: &&u8| **byte == b' ' || byte.is_ascii_graphic();
        self.head.extend(reason.iter().filter(|_| reason.starts_with(b" ")).take_while(is_text).take(KEPT_REASON));
        Some(())
    }

    /// A name that hyper refuses means nothing to Go either, and nor does chunking in HTTP/1.0.
    fn keeps_line(&self) -> bool {
        let Some((name, value)) = memchr::memchr(b':', &self.line).map(|colon| self.line.split_at(colon)) else {
            return false;
        };
        let (Ok(name), Ok(_)) = (HeaderName::from_bytes(name), HeaderValue::from_bytes(value)) else { return false };
        let (bytes, headers) =
            if MEANINGFUL.contains(&name.as_str()) { (MAX_BYTES, MAX_HEADERS) } else { (KEPT_BYTES, KEPT_HEADERS) };
        let is_ignored = name == "transfer-encoding" && self.head.starts_with(b"HTTP/1.0");
        !is_ignored && self.headers < headers && self.head.len() + self.line.len() + 4 < bytes
    }

    fn is_interim(&self) -> bool {
        matches!(self.head.get(9..12), Some(status @ [b'1', ..]) if status != b"101")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same however the bytes arrive.
    fn rewritten(answer: &str) -> Option<String> {
        let [whole, by_byte] = [answer.len(), 1].map(|size| {
            let (mut rewriter, mut pieces) = (Rewriter::default(), answer.as_bytes().chunks(size));
            let head = pieces.find_map(|piece| rewriter.push(piece).transpose())?.ok()?;
            String::from_utf8(head.into_iter().chain(pieces.flatten().copied()).collect()).ok()
        });
        assert_eq!(whole, by_byte);
        whole
    }

    #[test]
    fn a_head_comes_out_as_go_understands_it() {
        for (answer, expected) in [
            ("HTTP/1.1 200 OK\r\nA: b\r\n\r\nbody\r\n\r\n", "HTTP/1.1 200 OK\r\nA: b\r\n\r\nbody\r\n\r\n"),
            ("HTTP/2.0   200 \x01\nX Trace: 1\nContent-Length : 9\n\n", "HTTP/1.1 200 \r\n\r\n"),
            ("HTTP/1.1 200\r\nA: b\r\n c\r\n\td\r\nE:\r\n\r\n", "HTTP/1.1 200\r\nA: b c\td\r\nE:\r\n\r\n"),
            ("HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "HTTP/1.0 200 OK\r\n\r\n"),
            ("HTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.1 200 OK\r\nA B: c\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n"),
        ] {
            assert_eq!(rewritten(answer).as_deref(), Some(expected));
        }
        assert_eq!(rewritten("SSH-2.0\r\n\r\n"), None);
    }

    #[test]
    fn a_huge_head_keeps_what_frames_the_body() {
        for filler in ["A: b\r\n".repeat(5000), format!("A: {}\r\n", "b".repeat(1 << 20))] {
            let head = rewritten(&format!("HTTP/1.1 200 OK\r\n{filler}Content-Length: 2\r\n\r\n")).unwrap();
            assert!(head.ends_with("\r\nContent-Length: 2\r\n\r\n"));
            assert!(head.len() < MAX_BYTES && head.lines().count() < MAX_HEADERS);
        }
    }
}
