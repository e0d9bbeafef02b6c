//! The objects that `failopen check --url` sends: from files and folders, the pods of workloads, or samples.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use walkdir::WalkDir;

use super::definitions::Definitions;
use super::fill::set_absent;
use super::review::is_built_in;
use super::stages::{UID, job_labels};
use crate::tools::input::Input;
use crate::tools::manifest::value::{at, list, set};
use crate::tools::manifest::{
    ANNOTATIONS, Definition, Kind, LABELS, Object, POD_INDEX_LABEL, POD_NAME_LABEL, REVISION_LABEL, Volume,
};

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

// The pod that a workload's controller would create.

const HASH: &str = "5d4f8c7b6";

/// `None` if the object is no workload.
pub(crate) fn pod_of(workload: &Value) -> Option<Value> {
    let object = Object(workload);
    let own = Some(object.name()).filter(|name| !name.is_empty()).unwrap_or("example");
    let (kind, name, labels) = match (object.api_version(), object.kind_name()) {
        ("apps/v1", "Deployment") => ("ReplicaSet", format!("{own}-{HASH}"), json!({"pod-template-hash": HASH})),
        ("apps/v1", kind @ "ReplicaSet") | ("v1", kind @ "ReplicationController") => (kind, own.to_owned(), json!({})),
        ("apps/v1", kind @ "DaemonSet") => {
            (kind, own.to_owned(), json!({REVISION_LABEL: HASH, "pod-template-generation": "1"}))
        }
        ("apps/v1", kind @ "StatefulSet") => {
            let (revision, pod) = (format!("{own}-{HASH}"), format!("{own}-0"));
            (kind, own.to_owned(), json!({REVISION_LABEL: revision, POD_NAME_LABEL: pod, POD_INDEX_LABEL: "0"}))
        }
        ("batch/v1", "Job") => ("Job", own.to_owned(), job_labels(own)),
        ("batch/v1", "CronJob") => ("Job", format!("{own}-29000000"), job_labels(&format!("{own}-29000000"))),
        _ => return None,
    };
    let template = workload.pointer("/spec/template").or(workload.pointer("/spec/jobTemplate/spec/template"))?;
    let mut all_labels = Value::from(at(template, LABELS).as_object().cloned().unwrap_or_default());
    set_absent(&mut all_labels, labels);
    let owner = json!({"apiVersion": object.api_version(), "kind": kind, "name": name, "uid": UID, "controller": true, "blockOwnerDeletion": true});
    let mut metadata = json!({
        "generateName": format!("{name}-"),
        "namespace": at(workload, "/metadata/namespace"),
        "labels": all_labels,
        "annotations": at(template, ANNOTATIONS),
        "finalizers": (kind == "Job").then_some(["batch.kubernetes.io/job-tracking"]),
        "ownerReferences": [owner],
    });
    let mut spec = at(template, "/spec").clone();
    if kind == "StatefulSet" {
        set(&mut metadata, "name", format!("{own}-0"));
        give_identity(workload, &format!("{own}-0"), &mut spec);
    }
    Some(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// A StatefulSet's pod has a host name and claims of its own.
fn give_identity(stateful_set: &Value, pod: &str, spec: &mut Value) {
    let claims: Vec<_> = list(stateful_set, "/spec/volumeClaimTemplates").map(|claim| Object(claim).name()).collect();
    let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": format!("{claim}-{pod}")}});
    let others = list(spec, "/volumes").filter(|volume| !claims.contains(&Volume(volume).name())).cloned();
    let volumes: Value = claims.iter().map(volume).chain(others).collect();
    set(spec, "volumes", volumes);
    set(spec, "hostname", pod);
    set(spec, "subdomain", at(stateful_set, "/spec/serviceName").clone());
}

// Pods that webhooks often get wrong, for an author who gives none.

/// `hardened` ones meet the restricted Pod Security level, so that only a patch can break it.
pub(crate) fn samples(hardened: bool) -> Vec<Value> {
    let container = |name: &str, more: Value| {
        let mut container = json!({"name": name, "image": format!("{name}:1")});
        let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        set(&mut container, "securityContext", hardened.then_some(context));
        super::fill::set_absent(&mut container, more);
        container
    };
    let pod = |metadata: Value, mut spec: Value| {
        let context = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        super::fill::set_absent(
            &mut spec,
            json!({"containers": [container("app", json!({}))], "securityContext": hardened.then_some(context)}),
        );
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let named =
        |name: &str| json!({"name": name, "labels": {"app": "web"}, "annotations": {"example.test/note": "sample"}});
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d4f", "uid": "1", "controller": true});
    vec![
        pod(json!({"name": "no-labels"}), json!({})),
        pod(json!({"generateName": "web-5d4f-", "labels": {"app": "web"}, "ownerReferences": [owner]}), json!({})),
        pod(
            named("native-sidecar"),
            json!({"initContainers": [container("helper", json!({"restartPolicy": "Always"}))]}),
        ),
        pod(named("ephemeral-container"), json!({"ephemeralContainers": [container("debugger", json!({}))]})),
    ]
}
