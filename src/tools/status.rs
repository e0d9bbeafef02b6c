//! The status of a running failopen, and one status from those of several replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;

use hyper::StatusCode;
use serde::Deserialize;

use super::input::Input;
use crate::sidecar::client::connection::{AdminError, get};
use crate::sidecar::telemetry::admin::{DIAL, PRIVATE, Status};
use crate::sidecar::telemetry::{FAILED_CALLS, Incident, RecentCalls, Splicing, Workloads};
use crate::verdict::Reason;

/// With no call since, an older failure says nothing of the webhook as it is now.
const RECENT_SECONDS: i64 = 5 * 60;
const NOT_FAILOPEN: &str = "what listens there is not failopen";

pub(crate) async fn fetch(address: SocketAddr) -> Result<Status, AdminError> {
    let (code, body) = get(address, "/status").await?;
    if code == StatusCode::FORBIDDEN && body == PRIVATE {
        return Err(PRIVATE.trim_end().into());
    }
    let status = serde_json::from_slice::<Status>(&body).ok().filter(Status::is_whole);
    status.ok_or_else(|| NOT_FAILOPEN.into())
}

/// Has the server dial its webhook. The inner error says why that failed.
pub(crate) async fn dial(address: SocketAddr) -> Result<Result<(), String>, AdminError> {
    match get(address, DIAL).await? {
        (StatusCode::OK, body) if body == "ok\n" => Ok(Ok(())),
        (StatusCode::SERVICE_UNAVAILABLE, why) => Ok(Err(String::from_utf8_lossy(&why).trim_end().to_owned())),
        _ => Err(NOT_FAILOPEN.into()),
    }
}

/// The newest call that failed.
pub(crate) fn last_failure(status: &Status) -> Option<&Incident> {
    status.faults.iter().rfind(|fault| FAILED_CALLS.iter().any(|reason| reason.label() == fault.reason))
}

/// Whether the webhook fails its calls now, although a dial has just succeeded. `now` is in seconds since the epoch.
pub(crate) fn is_failing(status: &Status, now: i64) -> bool {
    let is_current = |Incident { time, reason, .. }: &Incident| {
        let is_recent = time.parse::<jiff::Timestamp>().is_ok_and(|time| now - time.as_second() < RECENT_SECONDS);
        is_recent && reason != Reason::Unreachable.label()
    };
    status.recent_calls.failed_in_a_row > 0 && last_failure(status).is_some_and(is_current)
}

/// One status after another, or a list of them.
pub(crate) fn read(path: &Path) -> Result<Vec<Status>, String> {
    let (input, mut all) = (Input::read(path)?, Vec::new());
    for document in input.documents()?.into_iter().filter(|document| !document.value.is_null()) {
        for value in document.value.as_array().map_or(std::slice::from_ref(&document.value), Vec::as_slice) {
            let problem = |cause: &dyn Display| {
                input.unusable(format!("line {}: this is not what status -o json prints: {cause}", document.line))
            };
            let status = Status::deserialize(value).map_err(|error| problem(&error))?;
            all.push(Some(status).filter(Status::is_whole).ok_or_else(|| problem(&"it has no state"))?);
        }
    }
    // An empty pipe means that no replica answered, which must not read as "No faults".
    if all.is_empty() { Err(input.unusable("there is no status here")) } else { Ok(all) }
}

/// Counts are added. What only some replicas say is followed by how many do.
pub(crate) fn merge(all: &[Status]) -> Status {
    let said =
        |field: &dyn Fn(&Status) -> Option<&String>| distinct(all.iter().filter_map(field), all.len()).join(", ");
    let sum =
        |field: fn(&RecentCalls) -> u32| all.iter().map(|it| field(&it.recent_calls)).fold(0, u32::saturating_add);
    let names: BTreeSet<_> = all.iter().flat_map(|it| it.settings.keys()).collect();
    let mut workloads = Workloads::new(usize::MAX);
    all.iter().flat_map(|it| &it.workloads).for_each(|group| workloads.add(group.clone()));
    let mut faults: Vec<_> = all.iter().flat_map(|it| it.faults.clone()).collect();
    faults.sort_by(|a, b| a.time.cmp(&b.time));
    Status {
        version: said(&|it| Some(&it.version)),
        pid: 0,
        state: said(&|it| Some(&it.state)),
        webhook_unreachable: all.iter().any(|it| it.webhook_unreachable),
        recent_calls: RecentCalls {
            count: sum(|it| it.count),
            failed: sum(|it| it.failed),
            failed_in_a_row: sum(|it| it.failed_in_a_row),
        },
        workloads: workloads.groups(),
        workloads_dropped: all.iter().map(|it| it.workloads_dropped).fold(0, u64::saturating_add),
        splicing: by_cause(all.iter().flat_map(|it| &it.splicing)),
        file_rules: distinct(all.iter().flat_map(|it| &it.file_rules), all.len()),
        rules_file_error: Some(said(&|it| it.rules_file_error.as_ref())).filter(|errors| !errors.is_empty()),
        settings: names.into_iter().map(|name| (name.clone(), said(&|it| it.settings.get(name)))).collect(),
        faults,
    }
}

/// Each text once, in the order in which they first come.
fn distinct<'t>(texts: impl Iterator<Item = &'t String>, replicas: usize) -> Vec<String> {
    let mut seen = BTreeMap::<_, (usize, usize)>::new();
    for (position, text) in texts.enumerate() {
        seen.entry(text).or_insert((position, 0)).1 += 1;
    }
    let mut seen: Vec<_> = seen.into_iter().collect();
    seen.sort_by_key(|(_, (position, _))| *position);
    let show = |(text, (_, count)): (&String, (usize, usize))| {
        if count < replicas { format!("{text} (on {count} of {replicas})") } else { text.clone() }
    };
    seen.into_iter().map(show).collect()
}

fn by_cause<'s>(all: impl Iterator<Item = &'s Splicing>) -> Vec<Splicing> {
    let mut causes = BTreeMap::new();
    for Splicing { cause, open, total, advice } in all {
        let fresh = || Splicing { cause: cause.clone(), open: 0, total: 0, advice: advice.clone() };
        let sum = causes.entry(cause).or_insert_with(fresh);
        (sum.open, sum.total) = (sum.open.saturating_add(*open), sum.total.saturating_add(*total));
    }
    causes.into_values().collect()
}
