//! The one sequence from a request and its answer to an assessment: rules, envelope, checks.

use std::cell::LazyCell;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use memchr::memchr_iter;
use memchr::memmem::{self, Finder};

use super::deadline::{Deadline, LEASES};
use super::mark;
use super::rules::{PolicyRule, Rules};
use super::table::{Action, Assessment, Errors, Policy, Skip};
use crate::verdict::envelope::{self, Answer, Envelope};
use crate::verdict::review::{Head, Reach, Review};
use crate::verdict::{self, COPY_LIMIT, Checks, ClusterView, Fault, Forbidden, HooksOnPath, Options, Reason, json};

/// The settings that say how to treat a request, and what the cluster tells us.
#[derive(Clone)]
pub(crate) struct Judge {
    pub default: Policy,
    pub errors: Errors,
    pub rules: Arc<Rules>,
    /// The rules of `RULES_FILE`, which come before those of `RULES`.
    pub file_rules: Arc<ArcSwap<Rules>>,
    pub checks: Checks,
    pub forbidden: Forbidden,
    pub repair: bool,
    pub cluster: Option<Arc<dyn ClusterView>>,
}

/// How to treat one request.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub policy: Policy,
    /// The index of the rule that decided, in `RULES` or in `RULES_FILE`.
    pub rule: Option<usize>,
    pub file_rule: Option<usize>,
    /// The rule that decided, whose own settings replace the global ones.
    settings: Option<Arc<PolicyRule>>,
    hooks: HooksOnPath,
    /// A margin is cut from a timeout that the requester chooses, and could cost a validating hook its denial. So where
    /// one may be calling, only a Lease has a margin that the operator did not set.
    has_default_margin: bool,
}

/// A review whose answer is to be judged.
#[derive(Clone)]
pub(crate) struct Classified<B> {
    pub path: Box<str>,
    pub request: B,
    pub head: Head,
    pub choice: Choice,
}

/// Bytes that large work can take to another thread: borrowed ones, or shared ones.
pub(crate) trait Text: Deref<Target = [u8]> + Clone + Send {}
impl<B: Deref<Target = [u8]> + Clone + Send> Text for B {}

impl Judge {
    /// All of it at once, for a caller that has both sides and time to spare. `None` if the request is no review.
    pub fn judge(self: &Arc<Self>, path: &str, request: &[u8], answer: Answer<&[u8]>) -> Option<(Choice, Assessment)> {
        let review = self.classify(path, request)?;
        Some((review.choice.clone(), self.examine(&review, answer).finish()))
    }

    /// Applies the rules to a request. `None` if it is no review.
    pub fn classify<B: Text>(&self, path: &str, request: B) -> Option<Classified<B>> {
        let (head, by_path) = (Head::read(&request)?, self.choose_by_path(path));
        let choice = match by_path {
            Some(choice) if self.cluster.is_none() => choice,
            // A review that is too deep for the rules must not slip past a stricter one.
            _ => self.choose(path, &request).or(by_path).unwrap_or(Choice::FORWARD),
        };
        Some(Classified { path: path.into(), request, head, choice })
    }

    /// Judges an answer that came whole. Only the check of a patch is left for later, so a denial never waits.
    pub fn examine<'a, B: Text + 'a>(
        self: &Arc<Self>,
        review: &Classified<B>,
        answer: Answer<B>,
    ) -> Work<'a, Assessment> {
        let envelope = envelope::read(&review.head, answer.borrow());
        let memory = match &envelope {
            Envelope::Allowed { patch } if is_large(&review.request, patch) => memory_to_check(&review.request, patch),
            _ => return Work::Done(self.check(review, envelope)),
        };
        let (judge, review) = (self.clone(), review.clone());
        // The patch is decoded again in its turn, so that work in the queue holds only the answer's own bytes.
        Work::Large(memory, Box::new(move || judge.check(&review, envelope::read(&review.head, answer.borrow()))))
    }

    /// Judges a call that the webhook failed, after sending `partial` of its answer's body.
    pub fn examine_failure(review: &Classified<impl Text>, fault: Fault, partial: &[u8]) -> Assessment {
        if envelope::may_be_denial(&review.head, partial) || !is_review(&review.request) {
            Assessment::Unanswerable(fault)
        } else {
            Assessment::NoAnswer(fault)
        }
    }

    /// The patch for an allow, if the rule asks for a mark.
    pub fn mark(review: &Classified<impl Text>, reason: Reason) -> Option<String> {
        review.choice.settings.as_ref().filter(|rule| rule.mark).and_then(|_| mark::patch(&review.request, reason))
    }

    pub fn may_admit(&self) -> bool {
        self.checks == Checks::Admit || self.rules.may_admit()
    }

    pub fn fallback(&self) -> Choice {
        Choice { policy: self.default, ..Choice::FORWARD }
    }

    /// Each policy that the settings can give a request on this path. The last is for what no narrower rule names.
    pub fn policies_on(&self, path: &str) -> Vec<Policy> {
        let (file_rules, mut policies) = (self.file_rules.load(), Vec::new());
        for (_, rule) in file_rules.for_path(path).chain(self.rules.for_path(path)) {
            policies.push(rule.policy);
            if rule.names_only_paths() {
                return policies;
            }
        }
        policies.push(self.default);
        policies
    }

    /// The choice, if the path alone settles it, as it does when there are no rules.
    fn choose_by_path(&self, path: &str) -> Option<Choice> {
        let from_file = self.file_rules.load().for_path(path).next().map(Choice::by_file);
        let choice =
            from_file.or_else(|| self.rules.for_path(path).next().map(Choice::by)).unwrap_or_else(|| self.fallback());
        choice.settings.as_ref().is_none_or(|rule| rule.names_only_paths()).then_some(choice)
    }

    fn choose(&self, path: &str, request: &[u8]) -> Option<Choice> {
        let file_rules = self.file_rules.load();
        let (reach, text) = (self.rules.reach().max(file_rules.reach()), LazyCell::new(|| json::lossy(request)));
        let target = (reach == Reach::Attributes).then(|| Review::read_target(request)).flatten();
        let review = target.or_else(|| Review::read(&text, reach).ok())?;
        self.cluster.iter().for_each(|cluster| cluster.prefetch(&review.gvk()));
        let from_file = file_rules.first_match(path, &review).map(Choice::by_file);
        let choice = from_file
            .or_else(|| self.rules.first_match(path, &review).map(Choice::by))
            .unwrap_or_else(|| self.fallback());
        let hooks = self.cluster.as_ref().map(|cluster| cluster.hooks(path)).unwrap_or_default();
        let policy = if choice.policy == Policy::Inherit && hooks.all_ignore { Policy::Ignore } else { choice.policy };
        Some(Choice { policy, hooks, has_default_margin: !hooks.may_validate || is_lease(&review), ..choice })
    }

    fn check(
        &self,
        Classified { path, request, choice, .. }: &Classified<impl Text>,
        envelope: Envelope,
    ) -> Assessment {
        let rule = choice.settings.as_deref();
        let codes = rule.and_then(|rule| rule.error_codes.as_ref()).unwrap_or(&self.errors.codes);
        let messages = rule.and_then(|rule| rule.error_messages.as_ref()).or(self.errors.messages.as_ref());
        let options = Options {
            checks: rule.and_then(|rule| rule.checks).unwrap_or(self.checks),
            forbidden: &self.forbidden,
            repair: choice.policy == Policy::Repair || (self.repair && choice.policy != Policy::Fail),
            cluster: self.cluster.as_deref(),
            path,
            may_be_reinvoked: choice.hooks.any_reinvoked,
        };
        match Assessment::of(envelope, (codes, messages), |patch| verdict::judge(request, patch, options)) {
            Assessment::FailedCall(_) if !is_review(request) => Assessment::Sound(Reason::NotReview),
            assessment => assessment,
        }
    }
}

impl Choice {
    /// For a review that the rules could not be applied to.
    pub const FORWARD: Self = Self {
        policy: Policy::Fail,
        rule: None,
        file_rule: None,
        settings: None,
        hooks: HooksOnPath { all_ignore: false, all_fail: false, any_reinvoked: false, may_validate: false },
        has_default_margin: true,
    };

    /// How long the webhook gets, out of the apiserver's `timeout`.
    pub fn wait(&self, deadline: Deadline, timeout: Duration) -> Duration {
        let default_margin = if self.has_default_margin { self.policy.default_margin() } else { Duration::ZERO };
        deadline.with_margin(self.settings.as_ref().and_then(|rule| rule.margin)).wait(timeout, default_margin)
    }

    pub fn skip(&self, action: Action, assessment: &Assessment) -> Option<Skip> {
        Skip::of(action, assessment, self.hooks)
    }

    fn by((index, rule): (usize, &Arc<PolicyRule>)) -> Self {
        Self { policy: rule.policy, rule: Some(index), settings: Some(rule.clone()), ..Self::FORWARD }
    }

    fn by_file(found: (usize, &Arc<PolicyRule>)) -> Self {
        Self { rule: None, file_rule: Some(found.0), ..Self::by(found) }
    }
}

fn is_lease(review: &Review<'_>) -> bool {
    let resource = review.field("resource");
    resource.get("group").is(LEASES.group) && resource.get("resource").is(LEASES.name)
}

/// Often only a review's first bytes have been read. Nothing is allowed for a body that merely starts like one.
fn is_review(request: &[u8]) -> bool {
    Review::read(&json::lossy(request), Reach::Attributes).is_ok()
}

// Tells quick work from work that a server should not do on its runtime, and how much memory that may take.

/// Up to these sizes, work takes a fraction of a millisecond whatever the bytes are.
const SMALL_REQUEST: usize = 128 * 1024;
const SMALL_PATCH: usize = 16 * 1024;

/// What a check holds at most for each JSON value in the request and the patch, and for each byte of them. The limits
/// of the checks end one before it takes `MOST_BYTES`. `benches/load` holds the sidecar to these.
const BYTES_PER_VALUE: usize = 384;
const BYTES_PER_BYTE: usize = 3;
const MOST_BYTES: usize = 112 << 20;

/// Escapes that could spell a key or a verb.
const ESCAPES: [&str; 2] = ["\\u006", "\\u007"];

/// A result, or what is left to do for it.
pub(crate) enum Work<'a, T> {
    Done(T),
    /// With the most memory that it takes, in bytes.
    Large(usize, Box<dyn FnOnce() -> T + Send + 'a>),
}

impl<T> Work<'_, T> {
    /// Does the rest on this thread.
    pub fn finish(self) -> T {
        match self {
            Self::Done(result) => result,
            Self::Large(_, work) => work(),
        }
    }
}

fn is_large(request: &[u8], patch: &[u8]) -> bool {
    !patch.is_empty() && (request.len() > SMALL_REQUEST || is_large_patch(patch))
}

/// A few copies can double an object many times over, so `from` counts, and so does any escape that could spell it.
fn is_large_patch(patch: &[u8]) -> bool {
    static SIGNS: LazyLock<[Finder<'_>; 3]> = LazyLock::new(|| ["\"from\"", ESCAPES[0], ESCAPES[1]].map(Finder::new));
    patch.len() > SMALL_PATCH || SIGNS.iter().any(|sign| sign.find(patch).is_some())
}

/// Every value but the outermost comes after a comma or an opening bracket, and a copy at most doubles them.
fn memory_to_check(request: &[u8], patch: &[u8]) -> usize {
    let count = |text| [b',', b'{', b'['].map(|mark| memchr_iter(mark, text).count()).iter().sum::<usize>();
    let (values, bytes) = (count(request) + count(patch), request.len() + patch.len());
    let copies: usize = ["\"copy\""].iter().chain(&ESCAPES).map(|sign| memmem::find_iter(patch, sign).count()).sum();
    let growth = 2_usize.saturating_pow(copies.try_into().unwrap_or(u32::MAX));
    let with_copies = |size: usize| size.saturating_mul(growth).min(size + COPY_LIMIT);
    (with_copies(values) * BYTES_PER_VALUE + with_copies(bytes) * BYTES_PER_BYTE).min(MOST_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_of_any_size_is_never_left_for_later_and_a_large_patch_is() {
        let (rules, errors, forbidden, file_rules) = Default::default();
        let (default, checks) = (Policy::Ignore, Checks::Validate);
        let judge =
            Arc::new(Judge { default, errors, rules, file_rules, checks, forbidden, repair: false, cluster: None });
        let start = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u""#;
        let unclosed = format!(r#"{start},"object":["{}"]}}"#, "x".repeat(200_000));
        let request = format!("{unclosed}}}");
        let review = judge.classify("/", request.as_bytes()).unwrap();
        let waits = |response: &str| {
            let echo = format!(r#"{unclosed},"response":{{"uid":"u",{response}}}}}"#);
            matches!(judge.examine(&review, Answer::ok(echo.as_bytes())), Work::Large(..))
        };
        assert!(!waits(r#""allowed":false"#) && !waits(r#""allowed":true"#));
        assert!(waits(r#""allowed":true,"patchType":"JSONPatch","patch":"W10=""#));
    }

    #[test]
    fn a_copy_is_large_however_it_is_spelt() {
        for key in ["from", r"\u0066rom", r"f\u0072om"] {
            assert!(is_large_patch(format!(r#"[{{"op":"copy","{key}":"/a","path":"/b"}}]"#).as_bytes()), "{key}");
        }
        assert!(!is_large_patch(br#"[{"op":"add","path":"/a","value":"\u003c"}]"#));
    }
}
