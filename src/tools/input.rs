//! Reads the files that a command is given.

use std::io::{IsTerminal, Read};
use std::path::Path;

use serde_json::Value;

use crate::policy::yaml::{self, Encoding, MAX_INPUT};
use crate::tools::manifest::{Object, items};

pub(crate) struct Input {
    /// What messages call this input.
    pub name: String,
    pub text: String,
    pub encoding: Encoding,
}

impl Input {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self, String> {
        let name = if is_stdin(path) { "standard input".to_owned() } else { path.display().to_string() };
        let unusable = |cause: &dyn std::fmt::Display| format!("{name}: {cause}");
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

    pub fn read_manifests(path: &Path) -> Result<(Self, Vec<yaml::Document>), String> {
        if is_stdin(path) && std::io::stdin().is_terminal() {
            return Err("give a file, or pipe manifests in".to_owned());
        }
        let mut input = Self::read(path)?;
        if input.text.contains('\r') {
            input.text = yaml::replace_lone_cr(&input.text);
        }
        let documents = input.documents()?;
        if let Some((index, stray)) =
            documents.iter().enumerate().find(|(_, document)| !document.value.is_null() && !document.value.is_object())
        {
            return Err(input.unusable(format!(
                "document {}, line {}: this is not a Kubernetes object",
                index + 1,
                stray.line
            )));
        }
        // An empty pipe usually means that the command before it failed.
        if documents.iter().all(|document| document.value.get("kind").is_none()) {
            return Err(input.unusable("there is no Kubernetes object here"));
        }
        Ok((input, documents))
    }

    /// The objects of the document that starts at `line`, none of which may lack its kind.
    pub fn objects<'v>(&self, line: usize, document: &'v Value) -> Result<Vec<Object<'v>>, String> {
        let objects: Vec<_> =
            items(document).into_iter().map(|(_, object)| object).filter(|object| !object.0.is_null()).collect();
        let is_whole = |object: &Object<'_>| {
            !object.kind_name().is_empty()
                && !object.api_version().is_empty()
                && object.0.get("metadata").is_none_or(Value::is_object)
        };
        if objects.iter().all(is_whole) {
            Ok(objects)
        } else {
            Err(self.unusable(format!("line {line}: an object here lacks its kind, apiVersion or metadata")))
        }
    }

    pub fn documents(&self) -> Result<Vec<yaml::Document>, String> {
        yaml::read(&self.text).map_err(|error| self.unusable(error))
    }

    pub fn unusable(&self, cause: impl std::fmt::Display) -> String {
        format!("{}: {cause}", self.name)
    }
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
