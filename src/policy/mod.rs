//! Request and answer in, assessment and action out.

pub(crate) mod deadline;
pub(crate) mod duration;
mod judge;
mod mark;
pub(crate) mod reply;
mod rules;
mod table;
pub(crate) mod yaml;

pub(crate) use judge::{Choice, Classified, Judge, Work};
pub(crate) use mark::MARK;
pub(crate) use rules::Rules;
pub(crate) use table::{Action, Assessment, Codes, Errors, Policy, Skip};
