//! The running pods, in groups that one dry run can speak for.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Value, json};

use super::cure::Cure;
use super::owners::{Origin, Owners};
use super::parts::Parts;
use super::submitted;
use crate::tools::manifest::value::{at, list, set, set_metadata, text};
use crate::tools::manifest::{
    ANNOTATIONS, GENERATED_LABELS, LABELS, Object, POD_INDEX_LABEL, POD_NAME_LABEL, REVISION_LABEL, Volume,
};
use crate::verdict::{MIRROR_ANNOTATION, pointer};

#[derive(Default)]
pub(crate) struct Groups(BTreeMap<Key, Group>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    namespace: String,
    owner: String,
    source: Source,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Template {
        controller: String,
        revision: Option<String>,
    },
    /// The whole text of a copy, with its controller.
    Copy(Rc<str>),
}

pub(crate) struct Group {
    pub(super) namespace: String,
    pub(super) owner: String,
    pub(super) cure: Cure,
    /// The pod to dry-run, as text and with no name.
    pod: Rc<str>,
    /// What its name starts with, unless the apiserver is to generate one.
    name: Option<String>,
    /// The names of the pods, by what they have.
    pub(super) pods: BTreeMap<Parts, Vec<String>>,
}

impl Groups {
    pub fn add(&mut self, owners: &Owners, value: &Value) {
        let pod = Object(value);
        // The kubelet runs a static pod from a file, whatever admission makes of its mirror.
        let is_static = pod.annotation(MIRROR_ANNOTATION).is_some();
        let is_ending = !at(value, "/metadata/deletionTimestamp").is_null();
        if is_static || is_ending {
            return;
        }
        let Origin { owner, cure, template, claims } = owners.origin(pod);
        let source = match template.and(pod.controller_reference()) {
            Some(it) => {
                Source::Template { controller: it.uid().into(), revision: pod.label(REVISION_LABEL).map(Into::into) }
            }
            None => Source::Copy(new_pod(&submitted::copy(value), pod).to_string().into()),
        };
        let key = Key { namespace: pod.namespace().to_owned(), owner, source };
        let group = self.0.entry(key).or_insert_with_key(|Key { namespace, owner, source }| Group {
            namespace: namespace.clone(),
            owner: owner.clone(),
            cure,
            pod: match source {
                Source::Copy(copy) => copy.clone(),
                Source::Template { .. } => from_template(template.unwrap_or_default(), claims, pod).to_string().into(),
            },
            name: name_stem(pod),
            pods: BTreeMap::new(),
        });
        group.pods.entry(Parts::of(value)).or_default().push(pod.name().to_owned());
    }

    pub fn into_vec(self) -> Vec<Group> {
        self.0.into_values().collect()
    }
}

impl Group {
    /// A name that is in use is refused even in a dry run. Each run has its own, so that what is made of it is noise.
    pub(super) fn pod(&self, run: u8) -> Value {
        let mut pod: Value = serde_json::from_str(&self.pod).unwrap_or_default();
        let Some(stem) = &self.name else { return pod };
        let index = format!("9990{run}");
        let name = format!("{stem}-{index}");
        set_metadata(&mut pod, "name", name.as_str());
        // The dry run speaks for every replica, so it must not get what a webhook gives only to the first.
        if is_of_stateful_set(Object(&pod)) {
            let label = |key| pointer::child(LABELS, key);
            for (field, value) in
                [(label(POD_NAME_LABEL), &name), (label(POD_INDEX_LABEL), &index), ("/spec/hostname".to_owned(), &name)]
            {
                pod.pointer_mut(&field).into_iter().for_each(|slot| *slot = value.as_str().into());
            }
        }
        pod
    }

    pub(super) fn workload(&self) -> (&str, &str) {
        (&self.namespace, &self.owner)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.pods.values().flatten().map(String::as_str)
    }
}

/// A StatefulSet names its pods itself, and a webhook may look for the number at the end. The stem leaves room for
/// that in a label's value.
fn name_stem(pod: Object<'_>) -> Option<String> {
    let stem = match text(pod.0, "/metadata/generateName") {
        "" => pod.name(),
        prefix if is_of_stateful_set(pod) => prefix,
        _ => return None,
    };
    Some(format!("{stem:.57}").trim_end_matches(['-', '.']).to_owned())
}

fn is_of_stateful_set(pod: Object<'_>) -> bool {
    pod.controller_reference().is_some_and(|it| it.kind() == "StatefulSet")
}

/// With what the controller added to the template when it made `live`.
fn from_template(template: &str, claims: &[String], live: Object<'_>) -> Value {
    let mut template: Value = serde_json::from_str(template).unwrap_or_default();
    let mut labels = at(&template, LABELS).as_object().cloned().unwrap_or_default();
    labels.extend(GENERATED_LABELS.iter().filter_map(|&key| Some((key.to_owned(), live.label(key)?.into()))));
    set_metadata(&mut template, "labels", labels);
    if let Some(spec) = template.get_mut("spec").filter(|_| is_of_stateful_set(live)) {
        let is_claim = |volume: &&Value| claims.iter().any(|claim| claim == Volume(volume).name());
        let volumes =
            list(live.0, "/spec/volumes").filter(is_claim).chain(list(spec, "/volumes").filter(|it| !is_claim(it)));
        let volumes: Value = volumes.cloned().collect();
        set(spec, "volumes", volumes);
        ["hostname", "subdomain"]
            .into_iter()
            .for_each(|field| set(spec, field, at(live.0, "/spec").get(field).cloned()));
    }
    new_pod(&template, live)
}

/// Webhooks look at a pod's owner, so it has the same controller as `live`.
fn new_pod(template: &Value, live: Object<'_>) -> Value {
    let mut owner = live.controller_reference().map(|reference| reference.0.clone());
    // On OpenShift this takes a permission on the owner.
    owner.iter_mut().for_each(|owner| set(owner, "blockOwnerDeletion", Value::Null));
    let metadata = json!({
        "generateName": at(live.0, "/metadata/generateName"),
        "labels": at(template, LABELS),
        "annotations": at(template, ANNOTATIONS),
        "ownerReferences": Vec::from_iter(owner),
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": at(template, "/spec")})
}
