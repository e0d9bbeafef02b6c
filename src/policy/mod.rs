//! Request and answer in, finding and action out.

pub(crate) mod deadline;
pub(crate) mod duration;
mod errors;
mod finding;
mod judge;
mod mark;
pub(crate) mod reply;
mod rules;
mod selector;
mod table;
mod work;

pub(crate) use errors::{Codes, Errors};
pub(crate) use finding::Finding;
pub(crate) use judge::{Choice, Classified, Judge};
pub(crate) use rules::Rules;
pub(crate) use table::{Action, Policy};
pub(crate) use work::Work;
