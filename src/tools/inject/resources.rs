//! The requests and limits of the failopen container.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::options::{Amounts, Options};
use super::plan::Plan;
use super::pod_resources::{self, nanos};
use super::refusal::Result;
use crate::tools::manifest::Id;
use crate::tools::manifest::value::set;

const MEBIBYTE: usize = 1 << 20;

type AmountByResource = BTreeMap<String, String>;

/// The container's `resources`. `memory_bound` is the most that it may need, in bytes.
pub(super) fn reserve(
    plan: &mut Plan<'_>,
    workload: Id,
    options: &Options,
    needs_cpu_limit: bool,
    memory_bound: usize,
) -> Result<Value> {
    let bound = format!("{}Mi", memory_bound.div_ceil(MEBIBYTE));
    let over = |defaults: &[(&str, &str)], given: &Option<Amounts>| -> AmountByResource {
        let defaults = defaults.iter().map(|&(name, amount)| (name.to_owned(), amount.to_owned()));
        defaults.chain(given.iter().flat_map(|amounts| amounts.0.clone())).collect()
    };
    let cpu = needs_cpu_limit.then_some(("cpu", "1"));
    let mut limits = over(&Vec::from_iter(cpu.into_iter().chain([("memory", &*bound)])), &options.limits);
    let mut requests = over(&[("cpu", "25m"), ("memory", "32Mi")], &options.requests);
    let exceeds = |name: &str, amount: &str| limits.get(name).is_some_and(|limit| nanos(amount) > nanos(limit));
    if let Some((name, _)) = requests.iter().find(|(name, amount)| exceeds(name, amount)) {
        return Err(
            format!("failopen's request for {name} is above its limit: give both --requests and --limits").into()
        );
    }
    if exceeds("memory", &bound) {
        let advice = "lower MAX_BUFFERED or MAX_CONNECTIONS";
        plan.notes.warn("", format!("under load failopen may need {bound}, which is above its limit; {advice}"));
    }
    for resource in ["cpu", "memory"] {
        let (request, limit) = (requests.get(resource), limits.get(resource).or(requests.get(resource)));
        raise(plan, workload, "requests", resource, request)?;
        // Under a limit of the pod's, a container's request would replace the default for the pod's own request.
        if raise(plan, workload, "limits", resource, limit)? {
            requests.remove(resource);
            limits.remove(resource);
        }
    }
    let mut resources = json!({});
    for (field, amounts) in [("requests", requests), ("limits", limits)] {
        set(&mut resources, field, (!amounts.is_empty()).then(|| json!(amounts)));
    }
    Ok(resources)
}

/// Says whether the pod states such an amount.
fn raise(plan: &mut Plan<'_>, workload: Id, field: &str, resource: &str, share: Option<&String>) -> Result<bool> {
    let Some(share) = share else { return Ok(false) };
    let Some(raised) = pod_resources::raise(plan.value_mut(workload)?, field, resource, share)? else {
        return Ok(false);
    };
    plan.record(workload).raised.push(raised);
    let who = plan.manifests.object(workload);
    plan.notes
        .add(who, "the pod's own resources are raised by failopen's share, so that the webhook keeps what it had");
    Ok(true)
}
