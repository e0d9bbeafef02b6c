//! Takes one object through a webhook as a cluster would, and judges each answer.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST};
use hyper::{Request, Response};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio_rustls::rustls::pki_types::ServerName;

use super::definitions::Definitions;
use super::encode::encode;
use super::review::{self, Attributes};
use super::stages;
use crate::policy::{Assessment, Choice, Judge, reply};
use crate::sidecar::client::{Blame, CallError, Caller, Upstream};
use crate::sidecar::config::values::Origin;
use crate::sidecar::tls::{Authority, ClientTls};
use crate::tools::manifest::Object;
use crate::verdict::envelope::{self, Answer, Envelope};
use crate::verdict::review::Head;
use crate::verdict::{self, Fault, Reason, pointer, printable};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Step {
    /// The create
    Create,
    /// The same, without its optional maps and lists
    Bare,
    /// The patched object again, as when another webhook has changed it
    Reinvocation,
    /// An update of the patched object
    Update,
    /// The update that removes its finalizers during deletion
    Finalizer,
}

/// What came of one step.
pub(crate) struct Outcome {
    pub step: Step,
    pub choice: Choice,
    pub assessment: Assessment,
    /// Pointers to what the patch adds, and the apiserver drops.
    pub unknown: Vec<String>,
    /// A pointer to what a reinvocation changed again.
    pub changed_again: Option<String>,
    pub has_changed_object: bool,
    pub denial: Option<Denial>,
}

/// What the requester is told. Here that is whoever runs the command.
#[derive(Serialize)]
pub(crate) struct Denial {
    pub code: Option<i64>,
    pub message: String,
}

pub(crate) struct Sequence<'s> {
    pub judge: Arc<Judge>,
    pub path: &'s str,
    pub definitions: &'s Definitions,
    pub skipped: &'s [Step],
    pub client: WebhookClient,
    pub runtime: tokio::runtime::Runtime,
    pub calls: u64,
}

impl Sequence<'_> {
    /// Fails if the apiserver could not decode the object. Otherwise gives the fields that it would drop from it.
    pub fn vet(&self, given: &Value) -> Result<Vec<String>, String> {
        let (created, unknown) = stages::created(given, self.definitions);
        let review = self.review(&json!({"apiVersion": created.get("apiVersion"), "kind": created.get("kind")}), None);
        match self.judge_whole(&review, &created) {
            Some(Assessment::BadAnswer { fault, .. }) if fault.reason == Reason::PatchDecode => {
                Err(fault.by(None).to_string())
            }
            _ => Ok(unknown),
        }
    }

    pub fn run(&mut self, given: &Value) -> Vec<Outcome> {
        let (created, bare) = (stages::created(given, self.definitions).0, stages::bare(given, self.definitions));
        let mut outcomes = Vec::new();
        let admitted = self.step(Step::Create, &created, None, &mut outcomes);
        if bare != created && !outcomes.iter().any(Outcome::has_no_answer) {
            self.step(Step::Bare, &bare, None, &mut outcomes);
        }
        // An object whose creation is refused is never updated.
        let Some(mut admitted) = admitted else { return outcomes };
        if admitted != created {
            let again = self.step(Step::Reinvocation, &admitted, None, &mut outcomes);
            if let Some((again, outcome)) = again.zip(outcomes.last_mut()).filter(|(again, _)| *again != admitted) {
                outcome.changed_again = Some(printable(&first_difference("", &admitted, &again), 200));
            }
        }
        admitted = stages::stored(&admitted, given, self.definitions);
        self.step(Step::Update, &admitted, Some(&admitted), &mut outcomes);
        let (new, old) = stages::finalized(&admitted);
        self.step(Step::Finalizer, &new, Some(&old), &mut outcomes);
        outcomes
    }

    /// Returns the object as the apiserver would go on with it, or `None` if it would not.
    fn step(&mut self, step: Step, object: &Value, old: Option<&Value>, outcomes: &mut Vec<Outcome>) -> Option<Value> {
        if self.skipped.contains(&step) {
            return Some(object.clone());
        }
        self.calls += 1;
        let review = self.review(object, old);
        let (outcome, patched) = match self.runtime.block_on(self.client.post(&review)) {
            Ok(response) => self.judge_answer(step, &review, reply::answer(&response, &**response.body()), object),
            Err(error) => (Outcome::new(step, self.judge.fallback(), Assessment::NoAnswer(*error.fault)), None),
        };
        outcomes.push(outcome);
        patched
    }

    fn judge_answer(
        &self,
        step: Step,
        review: &str,
        answer: Answer<&[u8]>,
        object: &Value,
    ) -> (Outcome, Option<Value>) {
        let too_large = || {
            (Choice::FORWARD, Assessment::Unjudged(Fault::plain(Reason::CheckLimit, "too deep or too large to check")))
        };
        let (choice, assessment) = self.judge.judge(self.path, review.as_bytes(), answer).unwrap_or_else(too_large);
        let mut outcome = Outcome::new(step, choice, assessment);
        let patched = match Head::read(review.as_bytes()).map(|head| envelope::read(&head, answer)) {
            Some(Envelope::Allowed { patch }) if outcome.assessment.reason() == Reason::Ok => {
                patched(review, &patch, object)
            }
            Some(Envelope::Denied { code, message }) => {
                outcome.denial = Some(Denial { code, message });
                None
            }
            _ => None,
        };
        let Some(mut patched) = patched else { return (outcome, None) };
        outcome.unknown = encode(&mut patched, self.definitions);
        outcome.has_changed_object = patched != *object;
        // What the apiserver fills in again is not lost.
        if let Assessment::Notable(effects) = &mut outcome.assessment
            && !effects.removed.is_empty()
            && let Some(lasting) = self.judge_whole(review, &patched).filter(|it| it.reason() == Reason::Ok)
        {
            effects.removed = lasting.removed().to_vec();
        }
        (outcome, Some(patched))
    }

    fn review(&self, object: &Value, old: Option<&Value>) -> String {
        let (view, uid) = (Object(object), format!("00000000-0000-4000-8000-{:012}", self.calls));
        let namespace = if view.kind_name() == "Namespace" { view.name() } else { view.namespace() };
        let attributes = Attributes {
            uid: &uid,
            api_version: view.api_version(),
            kind: view.kind_name(),
            plural: self.definitions.of(object).map(|version| version.plural.as_str()),
            name: view.name(),
            namespace,
        };
        review::of_objects(&attributes, &review::text(object), old.map(review::text).as_deref())
    }

    /// The assessment of a patch that replaces the review's object with this one.
    fn judge_whole(&self, review: &str, object: &Value) -> Option<Assessment> {
        let patch = review::text(&json!([{"op": "replace", "path": "", "value": object}]));
        let answer = review::of_patch(&Head::read(review.as_bytes())?.uid, &patch);
        Some(self.judge.judge(self.path, review.as_bytes(), Answer::ok(answer.as_bytes()))?.1)
    }
}

impl Outcome {
    fn new(step: Step, choice: Choice, assessment: Assessment) -> Self {
        let (unknown, changed_again, has_changed_object, denial) = Default::default();
        Self { step, choice, assessment, unknown, changed_again, has_changed_object, denial }
    }

    pub fn has_no_answer(&self) -> bool {
        matches!(self.assessment, Assessment::NoAnswer(_))
    }
}

fn patched(review: &str, patch: &[u8], object: &Value) -> Option<Value> {
    if patch.is_empty() {
        return Some(object.clone());
    }
    let mut patched = serde_json::from_str(&verdict::patched(review, patch)?).ok()?;
    // A built-in kind may be left without these.
    super::fill::set_absent(&mut patched, json!({"apiVersion": object.get("apiVersion"), "kind": object.get("kind")}));
    Some(patched)
}

fn first_difference(pointer: &str, before: &Value, after: &Value) -> String {
    let inside = match (before, after) {
        (Value::Object(old), Value::Object(new)) => {
            let key = new.keys().chain(old.keys()).find(|key| old.get(*key) != new.get(*key));
            key.map(|key| (pointer::child(pointer, key), old.get(key), new.get(key)))
        }
        (Value::Array(old), Value::Array(new)) => {
            let index = (0..old.len().max(new.len())).find(|&index| old.get(index) != new.get(index));
            index.map(|index| (format!("{pointer}/{index}"), old.get(index), new.get(index)))
        }
        _ => None,
    };
    match inside {
        Some((pointer, Some(old), Some(new))) => first_difference(&pointer, old, new),
        Some((pointer, ..)) => pointer,
        None => pointer.to_owned(),
    }
}

// Calls one webhook as the apiserver would, one call at a time.

const MAX_ANSWER: usize = 64 << 20;
const DIAL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct WebhookClient {
    upstream: Upstream,
    resolved: OnceCell<()>,
    target: String,
    timeout: Duration,
}

impl WebhookClient {
    /// With no `authority`, the webhook is not verified.
    pub fn new(
        origin: Origin,
        path: &str,
        name: &str,
        authority: Option<Authority>,
        timeout: Duration,
    ) -> Result<Self, String> {
        let name = ServerName::try_from(name.to_lowercase()).map_err(|_| format!("{name:?} is not a host name"))?;
        let target = format!("{path}?timeout={}s", timeout.as_secs_f64().ceil());
        target.parse::<hyper::Uri>().map_err(|_| "the URL's path has a character that must be escaped")?;
        let tls = Arc::new(ArcSwapOption::from_pointee(ClientTls::new(authority, name.clone(), None)?));
        Ok(Self { upstream: Upstream::new(origin, name, false, tls), resolved: OnceCell::new(), target, timeout })
    }

    /// Dials until the webhook listens, or `limit` has passed. The calls that follow report any other trouble.
    pub async fn wait_until_listening(&self, limit: Duration) {
        let is_up = async || {
            self.upstream.addresses.refresh().await;
            let dialled = self.upstream.dial::<String>(&Caller::default(), Default::default()).await;
            dialled.err().is_none_or(|error| matches!(error.blame, Blame::Tls | Blame::Untrusted))
        };
        let wait = async {
            while !is_up().await {
                tokio::time::sleep(DIAL_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(limit, wait).await;
    }

    async fn post(&self, review: &str) -> Result<Response<Bytes>, CallError> {
        tokio::time::timeout(self.timeout, self.send(review)).await.map_err(|_| CallError::timed_out(self.timeout))?
    }

    /// Each call has a connection of its own, so that none can race with the close of the one before.
    async fn send(&self, review: &str) -> Result<Response<Bytes>, CallError> {
        self.resolved.get_or_init(|| self.upstream.addresses.refresh()).await;
        let mut connection = self.upstream.dial(&Caller::default(), Default::default()).await?;
        let request = Request::post(&self.target)
            .header(HOST, self.upstream.origin.authority())
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, */*")
            .body(review.to_owned());
        let request = request.map_err(|_| CallError::new(Blame::Us, Reason::Internal, "the URL is unusable"))?;
        let (head, body) = connection.send(request).await.map_err(|failure| failure.error)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        let body = body
            .map_err(|_| CallError::new(Blame::Webhook, Reason::Hangup, "the answer was cut off, or is over 64 MiB"))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}
