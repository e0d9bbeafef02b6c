//! Reads the files that a command is given.

use std::io::Read;
use std::path::Path;

use super::process::Failure;
use crate::yaml::{self, Encoding, MAX_INPUT};

pub(super) struct Input {
    /// For messages.
    pub name: String,
    pub text: String,
    pub encoding: Encoding,
}

impl Input {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let name = if is_stdin(path) { "standard input".to_owned() } else { path.display().to_string() };
        let unusable = |cause: &dyn std::fmt::Display| Failure::unusable(format!("{name}: {cause}"));
        let source: Box<dyn Read> = if is_stdin(path) {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path).map_err(|error| unusable(&error))?)
        };
        let mut bytes = Vec::new();
        source.take(MAX_INPUT as u64 + 1).read_to_end(&mut bytes).map_err(|error| unusable(&error))?;
        if bytes.len() > MAX_INPUT {
            return Err(unusable(&"this is over 64 MiB"));
        }
        let (text, encoding) = yaml::decode(&bytes).map_err(|error| unusable(&error))?;
        Ok(Self { name, text, encoding })
    }

    pub fn documents(&self) -> Result<Vec<yaml::Document>, Failure> {
        yaml::read(&self.text).map_err(|error| self.unusable(error))
    }

    pub fn unusable(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::unusable(format!("{}: {cause}", self.name))
    }
}

pub(super) fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
