//! `CHECKS=admit`: the objects that the apiserver's own admission plugins go by.

use std::sync::Arc;

use kube::api::DynamicObject;

use super::connect::Connector;
use super::watched::Watched;
use crate::sidecar::telemetry::Metrics;
use crate::verdict::facts::{Facts, LimitRange, PriorityClass, Quota, RuntimeClass, Security};

pub(crate) struct Admission {
    namespaces: Arc<Watched<Security>>,
    limit_ranges: Arc<Watched<LimitRange>>,
    quotas: Arc<Watched<Quota>>,
    priority_classes: Arc<Watched<PriorityClass>>,
    runtime_classes: Arc<Watched<RuntimeClass>>,
}

impl Admission {
    pub fn start(connector: &Arc<Connector>, metrics: &Arc<Metrics>) -> Self {
        let security =
            |it: &DynamicObject| Security::of(|key| it.metadata.labels.as_ref()?.get(key).map(String::as_str));
        Self {
            namespaces: Watched::start(connector, metrics, ("", "namespaces"), security),
            limit_ranges: Watched::start(connector, metrics, ("", "limitranges"), |it| {
                Some(LimitRange::read(&it.data))
            }),
            quotas: Watched::start(connector, metrics, ("", "resourcequotas"), |it| Quota::read(&it.data)),
            priority_classes: Watched::start(connector, metrics, ("scheduling.k8s.io", "priorityclasses"), |it| {
                Some(PriorityClass::read(&it.data))
            }),
            runtime_classes: Watched::start(connector, metrics, ("node.k8s.io", "runtimeclasses"), |it| {
                Some(RuntimeClass::read(&it.data))
            }),
        }
    }

    /// For a command that judges one patch. Returns what could not be read.
    pub async fn loaded(&self) -> Vec<String> {
        let Self { namespaces, limit_ranges, quotas, priority_classes, runtime_classes } = self;
        let mut errors = Vec::new();
        for list in [
            &namespaces.first_list,
            &limit_ranges.first_list,
            &quotas.first_list,
            &priority_classes.first_list,
            &runtime_classes.first_list,
        ] {
            errors.extend(list.wait().await.clone());
        }
        errors
    }

    pub fn facts(&self, namespace: &str, minor: Option<u32>) -> Facts {
        Facts {
            minor,
            security: self.namespaces.named(namespace).as_deref().copied(),
            limit_ranges: self.limit_ranges.within(namespace),
            quotas: self.quotas.within(namespace),
            priority_classes: self.priority_classes.within(""),
            runtime_classes: self.runtime_classes.within(""),
        }
    }
}
