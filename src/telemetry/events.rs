//! `EVENTS`: the bounded queue of `WebhookSkipped` Events. Repeats are counted here, and `cluster/` sends them.

use std::collections::HashMap;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::eviction::first_to_drop;
use super::incident::{Incident, ObjectReference};
use super::metrics::Metrics;
use crate::policy::Skip;
use crate::verdict::names::is_dns_label;
use crate::verdict::printable;

const MAX_EVENTS: usize = 1000;
/// The most that the `events.k8s.io` API allows.
const MAX_MESSAGE: usize = 1024;

pub(crate) struct Events {
    series: Mutex<HashMap<Key, Series>>,
    /// Wakes the sender.
    recorded: Notify,
    dropped: Counter,
    /// This pod's name.
    instance: String,
}

/// Skips that have all of this in common are counted on one Event.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    object: ObjectReference,
    /// The message, less the fault's details.
    summary: String,
    reason: String,
}

struct Series {
    cause: String,
    first: Timestamp,
    last: Timestamp,
    count: u32,
    /// The count that the apiserver has taken, or has refused for good.
    settled: u32,
    last_attempt: Option<Instant>,
}

/// An Event as it is to be written.
pub(crate) struct Event {
    pub namespace: String,
    pub name: String,
    pub body: Value,
    key: Key,
    count: u32,
}

impl Events {
    pub fn new(metrics: &Metrics) -> Self {
        let dropped = metrics.events.get_or_create_owned(&[("result", "dropped")]);
        let instance = std::env::var("HOSTNAME").unwrap_or_default();
        Self { series: Mutex::default(), recorded: Notify::new(), dropped, instance }
    }

    /// `host` is the name that the apiserver called the webhook by.
    pub fn record(&self, Incident { about, reason, message, .. }: &Incident, skip: Skip, host: &str) {
        // The namespace goes into a URL, and whoever can reach our port can make a review up.
        let object = about.subject.as_ref().filter(|it| it.namespace.is_empty() || is_dns_label(&it.namespace));
        let Some(object) = object.filter(|_| !about.dry_run).cloned() else { return };
        let request = format!("A request to {} {}", about.operation, about.resource);
        let webhook = format!("the webhook at {}{}", printable(host, 253), about.path);
        let summary = match skip {
            Skip::Certain => format!("{request} went on without {webhook}"),
            Skip::Possible => format!(
                "{request} may have gone on without {webhook}: the call failed, and the hook's failurePolicy decides"
            ),
        };
        let (key, now) =
            (Key { object, summary: printable(&summary, MAX_MESSAGE), reason: reason.clone() }, Timestamp::now());
        let mut all = self.series.lock();
        let fresh = || Series { cause: String::new(), first: now, last: now, count: 0, settled: 0, last_attempt: None };
        let series = all.entry(key).or_insert_with(fresh);
        (series.cause, series.last, series.count) =
            (printable(message, MAX_MESSAGE), now, series.count.saturating_add(1));
        if all.len() > MAX_EVENTS {
            self.make_room(&mut all);
        }
        self.recorded.notify_one();
    }

    /// Forgetting an Event that has been sent costs only that a repeat starts a new one.
    fn make_room(&self, all: &mut HashMap<Key, Series>) {
        let sent = all.iter().filter(|(_, it)| !it.is_due()).min_by_key(|(_, it)| it.last).map(|(key, _)| key);
        let unsent = || {
            self.dropped.inc();
            first_to_drop(all.iter().map(|(key, series)| (&*key.object.namespace, series.last, key)))
        };
        if let Some(key) = sent.or_else(unsent).cloned() {
            all.remove(&key);
        }
    }

    /// Waits for an Event with news. They take turns, and one that has never been tried goes first.
    pub async fn next(&self) -> Event {
        loop {
            let due = {
                let mut all = self.series.lock();
                let due =
                    all.iter_mut().filter(|(_, it)| it.is_due()).min_by_key(|(_, it)| (it.last_attempt, it.first));
                due.map(|(key, series)| {
                    series.last_attempt = Some(Instant::now());
                    self.event(key, series)
                })
            };
            match due {
                Some(event) => return event,
                None => self.recorded.notified().await,
            }
        }
    }

    /// The Event is not offered again until it has a repeat.
    pub fn settle(&self, event: &Event) {
        if let Some(series) = self.series.lock().get_mut(&event.key) {
            series.settled = event.count;
        }
    }

    fn event(&self, key: &Key, series: &Series) -> Event {
        let name = format!("failopen.{:x}", series.first.as_nanosecond());
        let time = |time: Timestamp| time.strftime("%FT%TZ").to_string();
        let body = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name},
            "involvedObject": key.object,
            "type": "Warning",
            "reason": "WebhookSkipped",
            "message": printable(&format!("{}. Cause: {}", key.summary, series.cause), MAX_MESSAGE),
            "count": series.count.min(i32::MAX.unsigned_abs()),
            "firstTimestamp": time(series.first),
            "lastTimestamp": time(series.last),
            "source": {"component": "failopen"},
            "reportingComponent": "failopen",
            "reportingInstance": self.instance,
        });
        // The apiserver keeps the Events of objects that have no namespace in `default`.
        let namespace = if key.object.namespace.is_empty() { "default" } else { &key.object.namespace };
        Event { namespace: namespace.to_owned(), name, body, key: key.clone(), count: series.count }
    }
}

impl Series {
    fn is_due(&self) -> bool {
        self.count != self.settled
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn skip(events: &Events, namespace: &str, name: &str) {
        let mut incident = Incident::default();
        let subject = ObjectReference { namespace: namespace.into(), name: name.into(), ..Default::default() };
        incident.about.subject = Some(subject);
        events.record(&incident, Skip::Certain, "");
    }

    fn send_all(events: &Events) -> Vec<Event> {
        std::iter::from_fn(|| events.next().now_or_never()).inspect(|event| events.settle(event)).collect()
    }

    #[test]
    fn a_repeat_during_a_write_is_counted_on_the_same_event() {
        let events = Events::new(&Metrics::new());
        skip(&events, "shop", "web");
        let first = events.next().now_or_never().unwrap();
        skip(&events, "shop", "web");
        events.settle(&first);
        let again: Vec<_> = send_all(&events).into_iter().map(|event| (event.name, event.count)).collect();
        assert_eq!(again, [(first.name, 2)]);
    }

    #[test]
    fn a_full_queue_forgets_what_was_sent_and_then_drops_from_the_busiest_namespace() {
        let events = Events::new(&Metrics::new());
        skip(&events, "done", "web");
        send_all(&events);
        skip(&events, "quiet", "web");
        skip(&events, "../up", "web");
        (0..MAX_EVENTS + 9).for_each(|index| skip(&events, "busy", &index.to_string()));
        let sent = send_all(&events);
        assert_eq!((sent.len(), &*sent.first().unwrap().namespace, events.dropped.get()), (MAX_EVENTS, "quiet", 10));
    }
}
