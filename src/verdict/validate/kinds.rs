//! Which tables apply to which kind and subresource.

use super::{claim, config, custom, metadata, pod, service, workload};
use crate::verdict::case::Case;
use crate::verdict::json::Json;
use crate::verdict::rule::{Check, Extent, Violation};

pub(super) fn violations<'a>(
    case: &'a Case<'a>,
    object: Json<'a>,
    old: Json<'a>,
    extent: Extent,
) -> Vec<Violation<'a>> {
    let mut check = Check::new(case, old, extent);
    let subresource = case.review.field("subResource").text();
    match (&*case.gvk.group, &*case.gvk.kind, &*subresource) {
        // These are questions or commands. Nothing is stored, and their metadata is not validated.
        ("authentication.k8s.io" | "authorization.k8s.io", ..) | ("", "Binding", _) => {}
        ("", "Pod", "status") => metadata::check(&mut check, object, &[metadata::LABELS, metadata::IDENTITY]),
        ("", "Pod", "ephemeralcontainers") => {
            metadata::check(&mut check, object, &[metadata::IDENTITY]);
            pod::check_ephemeral_containers(&mut check, object);
        }
        ("", "Pod", "resize") => pod::check_resize(&mut check, object.get("spec")),
        (group, kind, "") if !case.review.field("operation").is("CONNECT") => {
            metadata::check(&mut check, object, &[metadata::LABELS, metadata::RULES, metadata::IDENTITY]);
            match (group, kind) {
                ("", "Pod") => pod::check_pod(&mut check, object),
                ("", "ConfigMap" | "Secret") => check.run(config::RULES, object),
                ("", "Service") => {
                    for rules in [service::RULES, service::TYPE, service::UPDATE] {
                        check.run(rules, object.get("spec"));
                    }
                }
                ("", "PersistentVolumeClaim") => {
                    check.run(claim::RULES, object);
                    check.run(claim::UPDATE, object.get("spec"));
                }
                _ if case.is_built_in => workload::check(&mut check, object),
                _ => custom::check(&mut check, object, false),
            }
        }
        (_, _, "status") => custom::check(&mut check, object, true),
        _ => {}
    }
    check.finish()
}
