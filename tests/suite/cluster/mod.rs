//! The second tier: a real etcd and kube-apiserver, from the folder that `KUBEBUILDER_ASSETS` names.

mod admission_policy;
mod admit;
mod alerts;
mod apiserver_alerts;
mod audit;
mod component;
mod deadline;
mod dialect;
mod edits;
mod foresight;
mod hazards;
mod incidents;
mod incomplete;
mod install;
mod live;
mod missed;
mod missed_values;
mod plane;
mod random;
mod restart;
mod rules;
mod skips;
mod subject;
mod tenant;
mod type_table;
mod watches;

/// With `UPDATE_FIXTURES` set, tests that hold a file against the apiserver rewrite it instead.
fn updates_fixtures() -> bool {
    std::env::var_os("UPDATE_FIXTURES").is_some()
}
