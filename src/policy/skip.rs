//! Whether a request went on without its webhook, as far as we can know.

use super::assessment::Assessment;
use super::table::Action;
use crate::verdict::{HooksOnPath, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Skip {
    Certain,
    /// The call failed, and we do not know what the apiserver made of that.
    Possible,
}

impl Skip {
    /// `None` if the webhook's answer took effect, or the request was refused.
    pub(super) fn of(action: Action, assessment: &Assessment, hooks: HooksOnPath) -> Option<Self> {
        let is_failed_call = match (action, assessment) {
            (Action::Allow, _) => return Some(Self::Certain),
            (Action::Error, _) | (Action::Forward, Assessment::FailedCall(_)) => true,
            // The time that ran out may have been the client's, and then the request failed.
            (Action::Abandon, Assessment::NoAnswer(_)) => false,
            // Newer apiservers count this as a failed call, and older ones refuse the request.
            (Action::Forward, _) if assessment.reason() == Reason::PatchUndecodable => false,
            _ => return None,
        };
        (!hooks.all_fail).then_some(if is_failed_call && hooks.all_ignore { Self::Certain } else { Self::Possible })
    }
}
