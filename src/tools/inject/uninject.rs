//! `uninject`: restores each object from its record, and says how to bring a cluster back to that.

use indexmap::IndexSet;

use super::earlier::Earlier;
use super::manifests::{self, Objects};
use super::read;
use super::record::Record;
use crate::policy::yaml::Document;
use crate::tools::manifest::{Id, Kind, Object};
use crate::tools::shell::{kubectl, to_shell};

/// Returns the output, and lines for the operator.
pub(crate) fn uninject(text: &str, documents: &[Document]) -> Result<(String, Vec<String>), String> {
    let (given, mut manifests) = (read(documents), read(documents));
    let Earlier { records, .. } = Earlier::undo(&mut manifests).map_err(|refusal| refusal.to_string())?;
    let names = |is_it: &dyn Fn(Id) -> bool| {
        let found = records.iter().filter(|(id, record)| record.generated_for.is_none() && is_it(**id));
        Some(found.map(|(&id, _)| given.object(id).to_string()).collect::<Vec<_>>().join(", "))
            .filter(|it| !it.is_empty())
    };
    let steps = [
        ("apply the Service first", Kind::Service, "so that callers no longer depend on failopen"),
        ("apply", Kind::Workload, "and wait for the rollout"),
        ("apply the NetworkPolicy last", Kind::NetworkPolicy, "once no pod with failopen is left"),
    ];
    let heading =
        if records.is_empty() { "nothing here was injected" } else { "restored the originals; in this order:" };
    let mut report = vec![heading.to_owned()];
    for (action, kind, why) in steps {
        let names = names(&|id| given.kind(id) == Some(kind));
        report.extend(names.map(|names| format!("{}. {action}: {names}, {why}", report.len())));
    }
    let deletions: IndexSet<_> = records.iter().flat_map(|(&id, record)| deletions(given.object(id), record)).collect();
    if !deletions.is_empty() {
        report
            .push(format!("{}. delete what failopen added, which kubectl apply leaves in the cluster:", report.len()));
        report.extend(deletions.iter().map(|command| format!("  {command}")));
    }
    report.extend(names(&|id| manifests::resists_apply(given.object(id))).map(|names| {
        format!(
            "warning: use kubectl replace -f - for {names}: kubectl apply removes only what it added itself, and would \
             leave failopen in place"
        )
    }));
    Ok((Objects::restored(&manifests, records.keys().copied()).write_over(text, documents, &manifests), report))
}

/// The commands that delete this object if `inject` made it, and the role that it names, which need not be in the input.
fn deletions(object: Object<'_>, record: &Record) -> Vec<String> {
    let delete = |namespace: &str, reference: String| to_shell(&kubectl(namespace, &["delete", &reference]));
    let own = record.generated_for.iter().map(|_| delete(object.namespace(), object.reference()));
    // Before the record named the role, its name followed from a namespace, which a rendered chart may leave out.
    let role =
        record.role_of(object, object.namespace()).filter(|_| record.role.is_some() || !object.namespace().is_empty());
    let roles = role
        .into_iter()
        .flat_map(|name| ["clusterrolebinding", "clusterrole"].map(|kind| delete("", format!("{kind}/{name}"))));
    own.chain(roles).collect()
}
