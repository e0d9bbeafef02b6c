//! `EVENTS`: the bounded queue of `WebhookSkipped` Events. Repeats are counted here, and `cluster/` sends them.

use std::num::NonZeroUsize;
use std::time::Instant;

use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::fair_map::FairMap;
use super::incident::{Incident, ObjectReference};
use super::metrics::Metrics;
use crate::policy::Skip;
use crate::verdict::names::is_dns_label;
use crate::verdict::printable;

const MAX_EVENTS: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
/// The most that the `events.k8s.io` API allows.
const MAX_MESSAGE: usize = 1024;

pub(crate) struct Events {
    state: Mutex<State>,
    /// Wakes the sender.
    recorded: Notify,
    dropped: Counter,
    /// This pod's name.
    instance: String,
}

struct State {
    /// Those whose count the apiserver does not have yet.
    due: FairMap<Key, Series>,
    /// Forgetting one of these costs only that a repeat starts a new Event.
    settled: LruCache<Key, Series>,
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
        let state = Mutex::new(State { due: FairMap::new(MAX_EVENTS.get()), settled: LruCache::new(MAX_EVENTS) });
        Self { state, recorded: Notify::new(), dropped, instance }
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
        let (namespace, now) = (object.namespace.clone(), Timestamp::now());
        let key = Key { object, summary: printable(&summary, MAX_MESSAGE), reason: reason.clone() };
        let mut series =
            Series { cause: printable(message, MAX_MESSAGE), first: now, last: now, count: 1, last_attempt: None };
        let mut state = self.state.lock();
        if let Some(Series { first, count, last_attempt, .. }) =
            state.due.remove(&namespace, &key).or_else(|| state.settled.pop(&key))
        {
            series = Series { first, count: count.saturating_add(1), last_attempt, ..series };
        }
        self.dropped.inc_by(state.due.insert(&namespace, key, series).into());
        self.recorded.notify_one();
    }

    /// Waits for an Event with news.
    pub async fn next(&self) -> Event {
        loop {
            match self.take_turn() {
                Some(event) => return event,
                None => self.recorded.notified().await,
            }
        }
    }

    /// The Event that was tried longest ago. One that has never been tried goes first.
    fn take_turn(&self) -> Option<Event> {
        let mut state = self.state.lock();
        let (key, series) = state.due.iter_mut().min_by_key(|(_, series)| (series.last_attempt, series.first))?;
        series.last_attempt = Some(Instant::now());
        Some(self.event(key, series))
    }

    /// The apiserver has taken the Event, or has refused it for good. It is not offered again until it has a repeat.
    pub fn settle(&self, Event { key, count, .. }: &Event) {
        let mut state = self.state.lock();
        match state.due.remove(&key.object.namespace, key) {
            Some(series) if series.count == *count => _ = state.settled.put(key.clone(), series),
            Some(series) => _ = state.due.insert(&key.object.namespace, key.clone(), series),
            None => {}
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
    fn a_full_queue_drops_from_the_busiest_namespace() {
        let events = Events::new(&Metrics::new());
        skip(&events, "done", "web");
        send_all(&events);
        skip(&events, "quiet", "web");
        skip(&events, "../up", "web");
        (0..MAX_EVENTS.get() + 9).for_each(|index| skip(&events, "busy", &index.to_string()));
        let sent = send_all(&events);
        assert_eq!(
            (sent.len(), &*sent.first().unwrap().namespace, events.dropped.get()),
            (MAX_EVENTS.get(), "quiet", 10)
        );
    }
}
