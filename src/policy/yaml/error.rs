//! Where a stream is unusable, and why.

use std::fmt;

#[derive(Debug)]
pub(crate) struct Error {
    /// Documents and lines count from 1.
    pub document: usize,
    pub line: usize,
    pub cause: String,
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "document {}, line {}: {}", self.document, self.line, self.cause)
    }
}
