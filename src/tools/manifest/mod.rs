//! Typed views of hooks, Services and workloads, and the route from one to the next.
//!
//! A view borrows a JSON value, and assumes nothing of its shape: what is absent or of another type reads as empty.

mod container;
mod definition;
mod hook;
mod matching;
mod names;
mod network_policy;
mod object;
mod rbac;
mod route;
mod secret;
mod service;
mod set;
mod usable;
pub(crate) mod value;
mod volume;
mod workload;

pub(crate) use crate::verdict::hook_rules::Resource;
pub(crate) use container::{Container, ContainerPort, PreStop, Setting, handler_port_pointers};
pub(crate) use definition::Definition;
pub(crate) use hook::{PODS, Webhook};
pub(crate) use matching::{Match, Namespaces, ORDINARY_NAMESPACE, Request};
pub(crate) use names::{suggests_tls, suggests_webhook, words};
pub(crate) use network_policy::{NetworkPolicy, PodPort, TrafficRule};
pub(crate) use object::{ANNOTATIONS, Kind, LABELS, Object};
pub(crate) use route::{Hook, ServicePortId, Target};
pub(crate) use secret::{Content, IssuedCertificate, Secret};
pub(crate) use service::{PortRef, SERVICE_LABEL, SERVICE_PORTS, Service, ServicePort};
pub(crate) use set::{Id, Manifests, Place, items};
pub(crate) use volume::{Mount, Volume};
pub(crate) use workload::{
    GENERATED_LABELS, POD, POD_INDEX_LABEL, POD_NAME_LABEL, Pod, REVISION_LABEL, TEMPLATE_ANNOTATIONS, Workload,
};
