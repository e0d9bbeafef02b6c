//! Request and answer in, assessment and action out.

mod assessment;
pub(crate) mod deadline;
pub(crate) mod duration;
mod errors;
mod judge;
mod mark;
pub(crate) mod reply;
mod rules;
mod selector;
mod skip;
mod table;
mod work;
pub(crate) mod yaml;

pub(crate) use assessment::Assessment;
pub(crate) use errors::{Codes, Errors};
pub(crate) use judge::{Choice, Classified, Judge};
pub(crate) use mark::MARK;
pub(crate) use rules::Rules;
pub(crate) use skip::Skip;
pub(crate) use table::{Action, Policy};
pub(crate) use work::Work;
