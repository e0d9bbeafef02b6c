//! The objects that `failopen check --url` sends, from files and folders.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use super::definitions::Definitions;
use super::pods::pod_of;
use super::review::is_built_in;
use crate::tools::input::Input;
use crate::tools::manifest::{Definition, Kind, Object};

pub(crate) struct Source {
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

    fn with_its_pod(self) -> impl Iterator<Item = Self> {
        let name = format!("Pod of {}", self.name);
        let pod = pod_of(&self.object).map(|object| Self { file: self.file.clone(), name, object });
        [self].into_iter().chain(pod)
    }
}

/// The objects to send, and the definitions among the files. `kinds` is `--kind`.
pub(crate) fn read(paths: &[PathBuf], kinds: &[String], warn: fn(&str)) -> Result<(Vec<Source>, Definitions), String> {
    let mut sources = Vec::new();
    for path in paths {
        let known = sources.len();
        if path.is_dir() {
            read_folder(path, &mut sources)?;
        } else {
            read_file(path, &mut sources)?;
        }
        if sources.len() == known {
            return Err(format!("{}: there is no Kubernetes object here", path.display()));
        }
    }
    let is_definition = |source: &Source| Object(&source.object).kind() == Some(Kind::Definition);
    let mut definitions = Definitions::default();
    for Source { file, name, object } in sources.iter().filter(|it| is_definition(it)) {
        definitions.add(Definition(object)).map_err(|problem| format!("{file}: {name}: {problem}"))?;
    }
    // Definitions that come with a custom resource are there for its sake.
    if kinds.is_empty() && sources.iter().any(|source| definitions.has(&source.object)) {
        sources.retain(|source| !is_definition(source));
    }
    let sources = of_kinds(sources.into_iter().flat_map(Source::with_its_pod).collect(), kinds)?;
    let undefined = sources.iter().map(|it| &it.object).filter(|it| !is_built_in(it) && !definitions.has(it));
    for (kind, version) in
        undefined.map(|it| (Object(it).kind_name(), Object(it).api_version())).collect::<BTreeSet<_>>()
    {
        warn(&format!(
            "no CustomResourceDefinition among the files serves {kind} in {version}, so it is sent \
             without the defaults of its schema"
        ));
    }
    Ok((sources, definitions))
}

/// All of them if no kind is given.
pub(crate) fn of_kinds(mut sources: Vec<Source>, kinds: &[String]) -> Result<Vec<Source>, String> {
    let is_of = |source: &Source, kind: &String| Object(&source.object).kind_name().eq_ignore_ascii_case(kind);
    if let Some(absent) = kinds.iter().find(|kind| !sources.iter().any(|source| is_of(source, kind))) {
        return Err(format!("--kind: no object is of the kind {absent:?}"));
    }
    sources.retain(|source| kinds.is_empty() || kinds.iter().any(|kind| is_of(source, kind)));
    Ok(sources)
}

fn read_folder(folder: &Path, sources: &mut Vec<Source>) -> Result<(), String> {
    let is_shown =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let entry = entry.map_err(|error| error.to_string())?;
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

fn read_file(path: &Path, sources: &mut Vec<Source>) -> Result<(), String> {
    let (input, documents) = Input::read_manifests(path)?;
    for document in documents {
        let objects = input.objects(document.line, &document.value)?;
        sources.extend(objects.into_iter().map(|object| Source::new(&input.name, object.0.clone())));
    }
    Ok(())
}
