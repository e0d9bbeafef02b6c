//! Which webhook each `--tls-secret` and `--ca-secret` is for.

use super::server::WebhookServer;
use super::trusted::Trust;
use super::{candidates, search};
use crate::tools::inject::options::{Options, Request};
use crate::tools::inject::plan::Plan;
use crate::tools::inject::refusal::{Change, Refusal, Result};
use crate::tools::inject::route::Route;
use crate::tools::inject::secrets::{GivenSecret, Secrets};
use crate::tools::manifest::{Id, Manifests, ServicePortId};

/// Settles which containers get a Secret that was given with no Service.
///
/// Among several webhooks, it is for those that the manifest ties it to. Failing that, it is for just one Service
/// whose webhook lacks a certificate, since a second Service may well serve another pair.
pub(in crate::tools::inject) fn assign_unscoped(plan: &mut Plan<'_>, routes: &[Route]) -> Result<()> {
    let (all, request) = (&plan.manifests, plan.request);
    refuse_unmatched(all, request, routes)?;
    let of_route = |route: &Route| -> Vec<WebhookServer<'_>> {
        let targets = route.targets.iter().map(Some).chain(route.targets.is_empty().then_some(None));
        targets.filter_map(|target| WebhookServer::new(all, target, vec![route.service_port])).collect()
    };
    let webhooks: Vec<_> = routes.iter().flat_map(of_route).collect();
    let names: Vec<_> = unscoped(request).flat_map(|given| given.secrets.names()).collect();
    if names.is_empty() || webhooks.windows(2).all(|pair| pair.first().map(place) == pair.last().map(place)) {
        return Ok(());
    }
    let is_stated = |webhook: &WebhookServer<'_>| {
        let trust = Trust::of(webhook);
        names.iter().any(|name| candidates::is_stated(webhook, &trust, name))
    };
    let lacks_one = |webhook: &&WebhookServer<'_>| {
        !search::unasked(webhook, &Options::default(), request.standalone).is_ok_and(|it| it.doubt.is_none())
    };
    let fit = |webhook: &&&WebhookServer<'_>| {
        let likeliest = candidates::likeliest(webhook);
        let is_likeliest = likeliest.iter().any(|it| names.contains(&it.secret.name.as_str()));
        (is_likeliest, names.iter().map(|name| candidates::affinity(webhook, name)).max(), likeliest.is_empty())
    };
    let unserved = || webhooks.iter().filter(|webhook| scoped(request, webhook).next().is_none());
    let mut takers: Vec<_> = unserved().filter(|webhook| is_stated(webhook)).map(place).collect();
    if takers.is_empty() {
        let lacking: Vec<_> = unserved().filter(lacks_one).collect();
        let best = lacking.iter().rev().max_by_key(fit).map(|webhook| &webhook.service_ports);
        takers.extend(lacking.iter().filter(|it| Some(&it.service_ports) == best).map(|it| place(it)));
    }
    if takers.is_empty() {
        plan.notes.warn(
            format!("Secret {}", names.join(", ")),
            "not used, since each webhook here has a certificate of its own. To replace one, give SERVICE=NAME",
        );
    }
    plan.unscoped_secret_takers = Some(takers);
    Ok(())
}

/// The flags that this run gives for one webhook.
pub(super) fn given_for<'r>(plan: &Plan<'r>, webhook: &WebhookServer<'_>) -> Vec<&'r GivenSecret> {
    let scoped: Vec<_> = scoped(plan.request, webhook).collect();
    let is_taker = plan.unscoped_secret_takers.as_ref().is_none_or(|takers| takers.contains(&place(webhook)));
    if scoped.is_empty() && is_taker { unscoped(plan.request).collect() } else { scoped }
}

/// One failopen container has one Secret of each sort.
pub(super) fn merge(given: &[&GivenSecret]) -> Result<Secrets> {
    let mut merged = Secrets::default();
    for GivenSecret { secrets: Secrets { tls_secret, ca_secret }, flag, .. } in given {
        let other_leaf = tls_secret.as_ref().is_some_and(|it| merged.tls_secret.get_or_insert(it.clone()) != it);
        let other_ca = ca_secret.as_ref().is_some_and(|it| merged.ca_secret.get_or_insert(it.clone()) != it);
        if other_leaf || other_ca {
            let reason = format!("--{} gives two Secrets for one port, and failopen can mount only one", flag.name);
            return Err(Refusal::from(reason).cured_by([Change::Remove(flag.clone())]));
        }
    }
    Ok(merged)
}

fn refuse_unmatched(all: &Manifests, request: &Request, routes: &[Route]) -> Result<()> {
    let is_matched = |given: &GivenSecret| routes.iter().any(|route| is_for(all, given, route.service_port));
    for given in request.secrets.iter().filter(|given| !is_matched(given)) {
        let Some(service) = &given.service else { continue };
        let flag = &given.flag.name;
        return Err(match all.services_named(service)[..] {
            [] => format!("--{flag} is for the Service {service}, which is not in the input").into(),
            _ => Refusal::from(format!("--{flag} is for the Service {service}, which no mutating webhook calls"))
                .cured_by([Change::add_with("service", service)]),
        });
    }
    Ok(())
}

fn place(webhook: &WebhookServer<'_>) -> (Id, String) {
    (webhook.workload, webhook.container.name().to_owned())
}

fn unscoped(request: &Request) -> impl Iterator<Item = &GivenSecret> {
    request.secrets.iter().filter(|given| given.service.is_none())
}

fn scoped<'r>(request: &'r Request, webhook: &WebhookServer<'_>) -> impl Iterator<Item = &'r GivenSecret> {
    let is_for_it = |given: &&GivenSecret| webhook.service_ports.iter().any(|&it| is_for(webhook.manifests, given, it));
    request.secrets.iter().filter(is_for_it)
}

fn is_for(all: &Manifests, given: &GivenSecret, ServicePortId { service, port }: ServicePortId) -> bool {
    given
        .service
        .as_ref()
        .is_some_and(|it| all.services_named(it).contains(&service) && it.port.unwrap_or(port) == port)
}
