//! What the built-in plugins may put right when they run again after a webhook.
//!
//! A review does not say which are on. But they have run once already, so the request's object shows which cannot be.

use std::cell::LazyCell;
use std::collections::HashMap;

use crate::verdict::json::Json;
use crate::verdict::rule::Check;

/// The toleration that PodTolerationRestriction gives most pods.
const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";

/// The pod's containers as the webhook got them. A workload's template gets nothing from a plugin.
fn given<'a>(check: &Check<'a>) -> impl Iterator<Item = Json<'a>> + use<'a> {
    let spec = if check.kind() == "Pod" { check.case.review.field("object").get("spec") } else { Json::ABSENT };
    spec.get("containers").items()
}

/// AlwaysPullImages acts on a create, and on an update that brings a new image.
pub(super) fn may_set_pull_policy(check: &Check<'_>) -> bool {
    let images = |spec: Json<'_>| {
        let containers = spec.get("containers").items().chain(spec.get("initContainers").items());
        containers.map(|container| container.get("image").text().into_owned()).collect::<Vec<_>>()
    };
    given(check).any(|container| container.get("imagePullPolicy").is("Always"))
        && (!check.old.exists() || images(check.pod.spec) != images(check.old.get("spec")))
}

/// LimitRanger gives its defaults to every container of a new pod.
pub(super) fn may_default(check: &Check<'_>, field: &str, resource: &str) -> bool {
    !check.is_update() && given(check).any(|container| container.at(&["resources", field]).has(resource))
}

/// Whether a plugin adds this toleration to a pod that lacks it. It is given as key, operator, value and effect.
pub(super) fn may_add_toleration(spec: Json<'_>, toleration: [&str; 4]) -> bool {
    match toleration {
        // DefaultTolerationSeconds, unless another one covers it.
        [key @ ("node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable"), "Exists", "", "NoExecute"] => {
            !spec.get("tolerations").items().any(|other| {
                (other.get("key").is_empty() || other.get("key").is(key))
                    && matches!(&*other.get("effect").text(), "" | "NoExecute")
            })
        }
        // PodTolerationRestriction.
        [MEMORY_PRESSURE, "Exists", "", "NoSchedule"] => true,
        // ExtendedResourceToleration.
        [resource, "Exists", "", "NoSchedule"] => {
            let mut containers = spec.get("containers").items().chain(spec.get("initContainers").items());
            containers.any(|it| ["requests", "limits"].iter().any(|field| it.at(&["resources", field]).has(resource)))
        }
        _ => false,
    }
}

/// Tells the tolerations that PodTolerationRestriction may drop before they are validated, because another covers them.
pub(super) fn merged_tolerations<'a>(spec: Json<'a>) -> impl Fn(Json<'a>) -> bool {
    let is_wide = |toleration: &Json<'_>| toleration.get("operator").is("Exists");
    let wide = LazyCell::new(move || {
        let mut wide = HashMap::<_, usize>::new();
        for toleration in spec.get("tolerations").items().filter(is_wide) {
            *wide.entry(toleration.get("key").text()).or_default() += 1;
        }
        wide
    });
    move |toleration| {
        let (count, key) = (|key: &str| wide.get(key).copied().unwrap_or(0), toleration.get("key").text());
        let covering = count(&key) + if key.is_empty() { 0 } else { count("") };
        count(MEMORY_PRESSURE) > 0 && covering > usize::from(is_wide(&toleration))
    }
}
