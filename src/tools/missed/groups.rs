//! The running pods, in groups that one dry run can speak for.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Map, Value, json};

use super::cure::Cure;
use super::fields::Digest;
use super::owners::{Origin, Owners};
use crate::policy::MARK;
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
    /// Whether that is a copy of a running pod, for want of a template.
    is_copy: bool,
    /// What its name starts with, unless the apiserver is to generate one.
    name: Option<String>,
    /// The names of the pods, by what they have.
    pub(super) pods: BTreeMap<Digest, Vec<String>>,
    /// The names of those that have failopen's mark.
    pub(super) marked: Vec<String>,
}

impl Groups {
    pub fn add(&mut self, owners: &Owners, value: &Value) {
        let pod = Object(value);
        // The kubelet runs a static pod from a file, whatever admission makes of its mirror.
        let is_static = pod.annotation(MIRROR_ANNOTATION).is_some();
        if is_static || pod.is_being_deleted() {
            return;
        }
        let Origin { owner, cure, template, claims } = owners.origin(pod);
        let source = match template.and(pod.controller_reference()) {
            Some(it) => {
                Source::Template { controller: it.uid().into(), revision: pod.label(REVISION_LABEL).map(Into::into) }
            }
            None => Source::Copy(new_pod(&copy(value), pod).to_string().into()),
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
            is_copy: matches!(source, Source::Copy(_)),
            name: name_stem(pod),
            pods: BTreeMap::new(),
            marked: Vec::new(),
        });
        group.pods.entry(Digest::of(value)).or_default().push(pod.name().to_owned());
        group.marked.extend(pod.label(MARK).map(|_| pod.name().to_owned()));
    }

    /// The namespace and the owner of each group.
    pub fn workloads(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.values().map(Group::workload)
    }

    pub fn into_vec(self) -> Vec<Group> {
        self.0.into_values().collect()
    }
}

impl Group {
    pub(super) fn first_pod(&self) -> Value {
        self.named(serde_json::from_str(&self.pod).unwrap_or_default(), 1)
    }

    /// `admitted` is what came of the first.
    ///
    /// A copy may have a webhook's values already, such as an image with a mirror's prefix. So the values of the first
    /// run are sent again: if the webhook changes those too, the runs differ, and the change counts for nothing.
    pub(super) fn second_pod(&self, admitted: &Value) -> Value {
        let from_template = || serde_json::from_str(&self.pod).unwrap_or_default();
        self.named(if self.is_copy { new_pod(&copy(admitted), Object(admitted)) } else { from_template() }, 2)
    }

    /// A name that is in use is refused even in a dry run. Each run has its own, so that what is made of it differs.
    fn named(&self, mut pod: Value, run: u8) -> Value {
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

// A pod as its creator submitted it, for one that has no template.
//
// The apiserver records who set each field before it calls any webhook. So a field with no manager was added in
// admission. Sent again, such fields would make a careless injector add its container twice, and would let one webhook
// change a container that another had added after it.

/// Its labels, annotations and spec, in the form of a template.
fn copy(pod: &Value) -> Value {
    let entries = list(pod, "/metadata/managedFields").filter(|entry| text(entry, "/subresource").is_empty());
    let managed = extract(pod, &entries.map(|entry| at(entry, "/fieldsV1")).collect::<Vec<_>>());
    // The record can be cleared, and is left out of an object that would be too large with it.
    let source = if list(&managed, "/spec/containers").len() > 0 { &managed } else { pod };
    let mut spec = at(source, "/spec").clone();
    // These are refused in a new pod, or are filled in from classes that may have changed.
    for field in ["ephemeralContainers", "priority", "preemptionPolicy", "overhead"] {
        set(&mut spec, field, Value::Null);
    }
    serde_json::json!({"metadata": at(source, "/metadata"), "spec": spec})
}

/// The part of `value` that is in any of these field sets. A set with no members stands for the whole value.
fn extract(value: &Value, sets: &[&Value]) -> Value {
    let members = || sets.iter().filter_map(|set| set.as_object()).flatten().filter(|(key, _)| *key != ".");
    match value {
        _ if members().next().is_none() => value.clone(),
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| {
                let member = format!("f:{key}");
                let inner: Vec<_> = sets.iter().filter_map(|set| set.get(&member)).collect();
                (!inner.is_empty()).then(|| (key.clone(), extract(value, &inner)))
            };
            fields.iter().filter_map(field).collect()
        }
        Value::Array(items) => {
            let parse = |(key, set): (&String, _)| Some((serde_json::from_str(key.strip_prefix("k:")?).ok()?, set));
            let keyed: Vec<(Map<String, Value>, &Value)> = members().filter_map(parse).collect();
            let item = |item: &Value| {
                let has_key = |key: &Map<_, _>| key.iter().all(|(field, value)| item.get(field) == Some(value));
                let inner: Vec<_> = keyed.iter().filter(|(key, _)| has_key(key)).map(|(_, set)| *set).collect();
                // `kubectl set image` manages one field of an injected container, and not the container itself.
                let is_whole = |set: &&Value| set.as_object().is_some_and(|it| it.is_empty() || it.contains_key("."));
                inner.iter().any(is_whole).then(|| extract(item, &inner))
            };
            items.iter().filter_map(item).collect()
        }
        _ => value.clone(),
    }
}
