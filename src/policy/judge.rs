//! The one sequence from a request and its answer to a finding: rules, envelope, checks.

use std::ops::Deref;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use super::errors::Errors;
use super::finding::Finding;
use super::mark;
use super::rules::{Rule, Rules};
use super::table::Policy;
use super::work::{Work, is_large, is_large_patch};
use crate::verdict::envelope::{self, Answer, Envelope};
use crate::verdict::review::{Head, Reach, Review};
use crate::verdict::{self, Checks, ClusterView, Fault, Keep, Options, Reason, json};

/// The settings that say how to treat a request, and what the cluster tells us.
#[derive(Clone)]
pub(crate) struct Judge {
    pub default: Policy,
    pub errors: Errors,
    pub rules: Arc<Rules>,
    /// Those of `RULES_FILE`, which come first.
    pub file_rules: Arc<RwLock<Arc<Rules>>>,
    pub checks: Checks,
    pub keep: Keep,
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
    /// That rule, for the settings that it replaces.
    settings: Option<Arc<Rule>>,
}

/// A review whose answer is to be judged.
#[derive(Clone)]
pub(crate) struct Subject<B> {
    pub request: B,
    pub head: Head,
    pub choice: Choice,
}

/// Bytes that large work can take to another thread: borrowed ones, or shared ones.
pub(crate) trait Text: Deref<Target = [u8]> + Clone + Send {}
impl<B: Deref<Target = [u8]> + Clone + Send> Text for B {}

impl Judge {
    /// All of it at once, for a caller that has both sides and time to spare. `None` if the request is no review.
    pub fn judge(self: &Arc<Self>, path: &str, request: &[u8], answer: Answer<&[u8]>) -> Option<(Choice, Finding)> {
        let subject = self.read(path, request).finish()?;
        Some((subject.choice.clone(), self.examine(&subject, answer).finish()))
    }

    /// Applies the rules to a request. `None` if it is no review.
    pub fn read<'a, B: Text + 'a>(self: &Arc<Self>, path: &str, request: B) -> Work<'a, Option<Subject<B>>> {
        let (head, by_path) = (Head::from_first_bytes(&request), self.choose_by_path(path));
        if let (Some(head), Some(choice), None) = (&head, &by_path, &self.cluster) {
            return Work::Done(Some(Subject { request, head: head.clone(), choice: choice.clone() }));
        }
        let (judge, path) = (self.clone(), path.to_owned());
        Work::new(is_large(&request), move || {
            let head = head.or_else(|| Head::read(&request))?;
            // A review that is too deep for the rules must not slip past a stricter one.
            let choice = judge.choose(&path, &request).or(by_path).unwrap_or(Choice::FORWARD);
            Some(Subject { request, head, choice })
        })
    }

    /// Judges an answer that came whole.
    pub fn examine<'a, B: Text + 'a>(self: &Arc<Self>, subject: &Subject<B>, answer: Answer<B>) -> Work<'a, Finding> {
        let (judge, subject) = (self.clone(), subject.clone());
        if is_large(&answer.body) {
            return Work::new(true, move || judge.check(&subject, envelope::read(&subject.head, answer.borrow())));
        }
        let envelope = envelope::read(&subject.head, answer.borrow());
        let is_large = match &envelope {
            Envelope::Allowed { patch } if !patch.is_empty() => is_large(&subject.request) || is_large_patch(patch),
            Envelope::Failed(_) => is_large(&subject.request),
            _ => false,
        };
        Work::new(is_large, move || judge.check(&subject, envelope))
    }

    /// Judges a call that the webhook failed, after sending `partial` of its answer's body.
    pub fn examine_failure<'a, B: Text + 'a>(subject: &Subject<B>, fault: Fault, partial: B) -> Work<'a, Finding> {
        let Subject { request, head, .. } = subject.clone();
        Work::new(is_large(&request) || is_large(&partial), move || {
            if envelope::may_be_denial(&head, &partial) || !is_review(&request) {
                Finding::Unanswerable(fault)
            } else {
                Finding::NoAnswer(fault)
            }
        })
    }

    /// The patch for an allow, if the rule asks for a mark.
    pub fn mark<'a, B: Text + 'a>(subject: &Subject<B>, reason: Reason) -> Work<'a, Option<String>> {
        if subject.choice.settings.as_ref().is_none_or(|rule| !rule.mark) {
            return Work::Done(None);
        }
        Work::on(subject.request.clone(), move |request| mark::patch(request, reason))
    }

    pub fn file_rules(&self) -> Arc<Rules> {
        self.file_rules.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_file_rules(&self, rules: Rules) {
        *self.file_rules.write().unwrap_or_else(PoisonError::into_inner) = rules.into();
    }

    pub fn may_admit(&self) -> bool {
        self.checks == Checks::Admit || self.rules.may_admit()
    }

    pub fn fallback(&self) -> Choice {
        Choice { policy: self.default, ..Choice::FORWARD }
    }

    /// The choice, if the path alone settles it, as it does when there are no rules.
    fn choose_by_path(&self, path: &str) -> Option<Choice> {
        let from_file = self.file_rules().for_path(path).next().map(Choice::by_file);
        let choice =
            from_file.or_else(|| self.rules.for_path(path).next().map(Choice::by)).unwrap_or_else(|| self.fallback());
        choice.settings.as_ref().is_none_or(|rule| rule.names_only_paths()).then_some(choice)
    }

    fn choose(&self, path: &str, request: &[u8]) -> Option<Choice> {
        let text = json::lossy(request);
        let file_rules = self.file_rules();
        let review = Review::read(&text, self.rules.reach().max(file_rules.reach())).ok()?;
        self.cluster.iter().for_each(|cluster| cluster.notice(&review.gvk()));
        let from_file = file_rules.first_match(path, &review).map(Choice::by_file);
        let choice = from_file
            .or_else(|| self.rules.first_match(path, &review).map(Choice::by))
            .unwrap_or_else(|| self.fallback());
        let is_known_to_ignore = || self.cluster.as_ref().is_some_and(|cluster| cluster.all_hooks_ignore(path));
        Some(if choice.policy == Policy::Inherit && is_known_to_ignore() {
            Choice { policy: Policy::Ignore, ..choice }
        } else {
            choice
        })
    }

    fn check(&self, Subject { request, choice, .. }: &Subject<impl Text>, envelope: Envelope) -> Finding {
        let rule = choice.settings.as_deref();
        let codes = rule.and_then(|rule| rule.error_codes.as_ref()).unwrap_or(&self.errors.codes);
        let messages = rule.and_then(|rule| rule.error_messages.as_ref()).or(self.errors.messages.as_ref());
        let options = Options {
            checks: rule.and_then(|rule| rule.checks).unwrap_or(self.checks),
            keep: &self.keep,
            repair: self.repair && choice.policy != Policy::Fail,
            cluster: self.cluster.as_deref(),
        };
        match Finding::of(envelope, (codes, messages), |patch| verdict::judge(request, patch, options)) {
            Finding::FailedCall(_) if !is_review(request) => Finding::Sound(Reason::NotReview),
            finding => finding,
        }
    }
}

impl Choice {
    /// For a review that the rules could not be applied to.
    pub const FORWARD: Self = Self { policy: Policy::Fail, rule: None, file_rule: None, settings: None };

    pub fn margin(&self) -> Option<Duration> {
        self.settings.as_ref()?.margin
    }

    fn by((index, rule): (usize, &Arc<Rule>)) -> Self {
        Self { policy: rule.policy, rule: Some(index), file_rule: None, settings: Some(rule.clone()) }
    }

    fn by_file(found: (usize, &Arc<Rule>)) -> Self {
        Self { rule: None, file_rule: Some(found.0), ..Self::by(found) }
    }
}

/// Often only a review's first bytes have been read. Nothing is allowed for a body that merely starts like one.
fn is_review(request: &[u8]) -> bool {
    Review::read(&json::lossy(request), Reach::Attributes).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_review_is_scanned_only_if_a_rule_for_its_path_looks_further() {
        let rules = "[{paths: [/a], operations: [CREATE], policy: Fail}, {paths: [/a, /b/*], policy: Ignore}]";
        let (rules, (errors, keep, file_rules)) = (Rules::parse(rules).unwrap().into(), Default::default());
        let (default, checks) = (Policy::Inherit, Checks::Validate);
        let judge = Arc::new(Judge { default, errors, rules, file_rules, checks, keep, repair: false, cluster: None });
        let start = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u""#;
        let review = format!(r#"{start},"operation":"CREATE","object":["{}"]}}}}"#, "x".repeat(200_000));
        let chosen = |path| {
            let work = judge.read(path, review.as_bytes());
            let is_large = matches!(work, Work::Large(_));
            work.finish().map(|subject| (is_large, subject.choice.policy, subject.choice.rule)).unwrap()
        };
        assert_eq!(chosen("/a"), (true, Policy::Fail, Some(0)));
        assert_eq!(chosen("/b/pods"), (false, Policy::Ignore, Some(1)));
        assert_eq!(chosen("/c"), (false, Policy::Inherit, None));
    }
}
