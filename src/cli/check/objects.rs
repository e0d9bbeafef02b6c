//! The objects that `failopen check --url` sends, from files and folders.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use crate::cli::input::Input;
use crate::cli::process::{Failure, tell};
use crate::manifest::Object;
use crate::simulate::is_built_in;

pub(super) struct Source {
    pub file: String,
    /// Its kind and name.
    pub name: String,
    pub object: Value,
}

impl Source {
    pub fn new(file: &str, object: Value) -> Self {
        let prefix = object
            .pointer("/metadata/generateName")
            .and_then(Value::as_str)
            .filter(|_| Object(&object).name().is_empty());
        Self { file: file.to_owned(), name: format!("{}{}", Object(&object), prefix.unwrap_or_default()), object }
    }
}

pub(super) fn read(paths: &[PathBuf]) -> Result<Vec<Source>, Failure> {
    let mut sources = Vec::new();
    for path in paths {
        let known = sources.len();
        if path.is_dir() {
            read_folder(path, &mut sources)?;
        } else {
            read_file(path, &mut sources)?;
        }
        if sources.len() == known {
            return Err(Failure::unusable(format!("{}: there is no Kubernetes object here", path.display())));
        }
    }
    let custom: BTreeSet<_> =
        sources.iter().filter(|it| !is_built_in(&it.object)).map(|it| Object(&it.object).kind_name()).collect();
    for kind in custom {
        tell(&format!("failopen: warning: {kind} is not built in, so it is sent without the defaults of its schema"));
    }
    Ok(sources)
}

fn read_folder(folder: &Path, sources: &mut Vec<Source>) -> Result<(), Failure> {
    let is_shown =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let entry = entry.map_err(|error| Failure::unusable(error.to_string()))?;
        let extension = entry.path().extension().unwrap_or_default().to_ascii_lowercase();
        let is_kustomization = entry.path().file_stem().is_some_and(|stem| stem == "kustomization");
        if entry.file_type().is_file()
            && ["yaml", "yml", "json"].iter().any(|known| extension == *known)
            && !is_kustomization
        {
            read_file(entry.path(), sources)?;
        }
    }
    Ok(())
}

fn read_file(path: &Path, sources: &mut Vec<Source>) -> Result<(), Failure> {
    let (input, documents) = Input::read_manifests(path)?;
    for document in documents {
        let objects = input.objects(document.line, &document.value)?;
        sources.extend(objects.into_iter().map(|object| Source::new(&input.name, object.0.clone())));
    }
    Ok(())
}
