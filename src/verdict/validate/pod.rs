//! The pod spec as a whole, in a Pod or a template, and the way down to its containers and volumes.

use super::{container, mirror, scheduling, security, update, volume};
use crate::verdict::json::Json;
use crate::verdict::names::{is_dns_label, is_dns_subdomain, is_qualified_name};
use crate::verdict::quantity::Amount;
use crate::verdict::rule::{Addition, Check, PodScope, Rule, Seen, all_containers, rule};

pub(super) const SPEC: &[Rule] = &[
    NO_CONTAINERS,
    rule(
        "duplicate-container",
        "no two containers, init and ephemeral ones included, may share a name",
        |check, spec| {
            check.unique(all_containers(spec), "name");
        },
    )
    .on_repeat(),
    rule("duplicate-volume", "no two volumes may share a name", duplicate_volume).on_repeat(),
    rule("missing-volume", "a container may mount only a volume that the pod has", missing_volume)
        .hint("Add the volume in the same patch. The ephemeralcontainers subresource cannot add one.")
        .mended_by(Addition::Volume),
    rule("device-volume", "only a claim can be a volumeDevice, and not one that the container mounts", device_volume),
    rule("host-port-repeated", "no two ports may share a hostPort, protocol and hostIP", host_port_repeated)
        .on_repeat(),
    rule("host-network-port", "with hostNetwork, hostPort must equal containerPort", host_network_port),
    rule("restart-policy", "restartPolicy must be Always, OnFailure or Never", |check, spec| {
        check.one_of(spec, "restartPolicy", &["", "Always", "OnFailure", "Never"]);
    }),
    rule("dns-policy", "dnsPolicy must be ClusterFirst, ClusterFirstWithHostNet, Default or None", |check, spec| {
        check.one_of(spec, "dnsPolicy", &["", "ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]);
    }),
    rule("dns-config", "dnsConfig takes up to 3 IP addresses, at least one under None, and named options", dns_config),
    rule("host-alias", "a host alias needs an IP address, and host names that are DNS names", host_alias),
    rule("pod-hostname", "hostname and subdomain must be DNS labels", |check, spec| {
        // A StatefulSet's controller overwrites both, so its template may hold anything.
        if check.kind() != "StatefulSet" {
            check.optional_text(spec, "hostname", is_dns_label);
            check.optional_text(spec, "subdomain", is_dns_label);
        }
    }),
    rule("pod-reference", "this must be the name of an object: a DNS subdomain", pod_reference),
    rule("active-deadline", "activeDeadlineSeconds must be 1 to 2147483647", |check, spec| {
        check.within(spec, "activeDeadlineSeconds", 1..=i64::from(i32::MAX));
    }),
    rule("readiness-gate", "a readiness gate must be a qualified name", |check, spec| {
        check.each(spec.get("readinessGates")).for_each(|gate| check.text(gate, "conditionType", is_qualified_name));
    }),
    rule("pod-os", "os.name must be linux or windows", |check, spec| {
        check.one_of(spec.get("os"), "name", &["linux", "windows"]);
    }),
];

/// Rules that hold for a Pod, and not for a template.
pub(super) const POD: &[Rule] = &[
    rule("image-whitespace", "an image may not start or end with white space", image_whitespace),
    rule("ephemeral-on-create", "ephemeral containers cannot be set on a new pod", |check, spec| {
        check.require(check.is_update() || spec.get("ephemeralContainers").is_empty(), spec, "ephemeralContainers");
    }),
];

pub(super) const NO_CONTAINERS: Rule =
    rule("no-containers", "a pod needs at least one container", |check, spec| check.present(spec, "containers"));

pub(super) fn check_pod<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    check_spec(check, pod, Json::ABSENT);
    check.run(POD, pod.get("spec"));
    check.run(security::ANNOTATIONS, pod);
    check.run(mirror::RULES, pod);
    if check.old.exists() {
        check.run(update::POD, pod.get("spec"));
    }
}

/// Checks the `spec` of a Pod or a template. A StatefulSet's `claims` stand in for volumes of the same name.
pub(super) fn check_spec<'a>(check: &mut Check<'a>, owner: Json<'a>, claims: Json<'a>) {
    let spec = owner.get("spec");
    if !spec.exists() {
        return check.flag(&NO_CONTAINERS, owner, "spec");
    }
    if !check.covers(spec) && !check.covers(claims) {
        return;
    }
    let claims = claims.items().map(|claim| claim.at(&["metadata", "name"]).text());
    let replaced: Seen<_> = claims.clone().collect();
    let own: Vec<_> =
        spec.get("volumes").items().filter(|volume| !replaced.contains(&volume.get("name").text())).collect();
    check.pod = PodScope { spec, volumes: volume_names(spec).chain(claims).collect(), own: own.clone() };
    for table in [SPEC, scheduling::RULES, security::POD] {
        check.run_anyway(table, spec);
    }
    check_own_resources(check, spec);
    check_claims(check, spec);
    own.into_iter().for_each(|volume| check.run(volume::RULES, volume));
    for (field, extra) in [("containers", &[][..]), ("initContainers", container::INIT)] {
        check.each(spec.get(field)).for_each(|container| check_container(check, container, extra));
    }
}

/// The `ephemeralcontainers` subresource keeps that list, and takes all else from the stored pod.
pub(super) fn check_ephemeral_containers<'a>(check: &mut Check<'a>, pod: Json<'a>) {
    let (spec, stored) = (pod.get("spec"), check.old.get("spec"));
    if stored.exists() {
        check.pod = PodScope { spec: stored, volumes: volume_names(stored).collect(), own: Vec::new() };
        check.run(update::EPHEMERAL, spec);
        for container in check.each(spec.get("ephemeralContainers")) {
            check_container(check, container, container::EPHEMERAL);
        }
    }
}

/// The `resize` subresource keeps the containers' resources.
pub(super) fn check_resize<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for (container, stored) in spec.get("containers").items().zip(check.old.at(&["spec", "containers"]).items()) {
        if container.get("name").text() == stored.get("name").text() {
            check.run(container::RESOURCE_RULES, container.get("resources"));
        }
    }
}

fn check_container<'a>(check: &mut Check<'a>, container: Json<'a>, extra: &'static [Rule]) {
    check.run(container::RULES, container);
    check.run(extra, container);
    container::check_env(check, container);
    container::check_probes(check, container);
    check.run(container::RESOURCE_RULES, container.get("resources"));
    check.run(security::CONTAINER, container.get("securityContext"));
}

fn volume_names(spec: Json<'_>) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
    spec.get("volumes").items().map(|volume| volume.get("name").text())
}

fn duplicate_volume<'a>(check: &mut Check<'a>, _: Json<'a>) {
    check.unique(check.pod.own.clone(), "name");
}

fn missing_volume<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    all_containers(spec).for_each(|container| container::missing_volume(check, container));
}

fn device_volume<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let mut with_devices = all_containers(spec).filter(|container| container.has("volumeDevices")).peekable();
    if with_devices.peek().is_none() || check.kind() == "StatefulSet" {
        return;
    }
    let claims =
        spec.get("volumes").items().filter(|volume| volume.has("persistentVolumeClaim") || volume.has("ephemeral"));
    let claims: Seen<_> = claims.map(|volume| volume.get("name").text()).collect();
    for container in with_devices {
        let mounted: Seen<_> = container.get("volumeMounts").items().map(|mount| mount.get("name").text()).collect();
        for device in container.get("volumeDevices").items() {
            let name = device.get("name").text();
            // A volume that is not there at all is the fault of `missing-volume`.
            let may_be_claim = claims.contains(&name) || !check.pod.volumes.contains(&name);
            check.require(may_be_claim && !mounted.contains(&name), device, "name");
        }
    }
}

fn ports(spec: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    spec.get("containers").items().flat_map(|container| container.get("ports").items())
}

/// With `hostNetwork`, a Pod's hostPort defaults to its containerPort. A template's does not.
fn host_port_repeated<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let defaulted = check.kind() == "Pod" && spec.get("hostNetwork").is_true();
    let mut seen = Seen::default();
    for port in ports(spec) {
        let number = |field| port.get(field).int().filter(|&number| number != 0);
        if let Some(host_port) = number("hostPort").or_else(|| number("containerPort").filter(|_| defaulted)) {
            check.require(
                seen.insert((host_port, container::protocol(port), port.get("hostIP").text())),
                port,
                "hostPort",
            );
        }
    }
}

fn host_network_port<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for port in spec.get("hostNetwork").is_true().then(|| ports(spec)).into_iter().flatten() {
        let host_port = port.get("hostPort").int();
        check.require(
            matches!(host_port, None | Some(0)) || host_port == port.get("containerPort").int(),
            port,
            "hostPort",
        );
    }
}

/// Some versions take leading zeros, so only what none could read as an address is refused.
fn may_be_ip(text: &str) -> bool {
    let is_ipv4 = text.split('.').count() == 4 && text.split('.').all(|part| part.parse::<u8>().is_ok());
    is_ipv4 || (text.contains(':') && text.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte)))
}

fn dns_config<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    let config = spec.get("dnsConfig");
    let servers = config.get("nameservers").items();
    let fewest = usize::from(spec.get("dnsPolicy").is("None"));
    check.require((fewest..=3).contains(&servers.clone().count()), spec, "dnsConfig");
    servers.for_each(|server| check.require(may_be_ip(&server.text()), server, ""));
    check.require(config.get("searches").items().count() <= 32, config, "searches");
    for search in check.each(config.get("searches")) {
        let is_name = |text: &str| {
            !text.is_empty() && text.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'))
        };
        check.require(is_name(&search.text()), search, "");
    }
    check.each(config.get("options")).for_each(|option| check.present(option, "name"));
}

fn host_alias<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for alias in check.each(spec.get("hostAliases")) {
        check.text(alias, "ip", may_be_ip);
        alias.get("hostnames").items().for_each(|name| check.require(is_dns_subdomain(&name.text()), name, ""));
    }
}

fn pod_reference<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for field in ["serviceAccountName", "nodeName", "priorityClassName"] {
        check.optional_text(spec, field, is_dns_subdomain);
    }
    check.pointer_text(spec, "runtimeClassName", is_dns_subdomain);
}

fn image_whitespace<'a>(check: &mut Check<'a>, spec: Json<'a>) {
    for container in check.each(spec.get("containers")).chain(check.each(spec.get("initContainers"))) {
        check.text(container, "image", |image| image.trim() == image);
    }
}

// A pod's own `resources`, which bound those of its containers. Kubernetes has them on by default from 1.34.

const HINT: &str = "Where a pod has resources of its own, raise them too, or give what the webhook adds none.";
/// Huge pages count too, but each release has changed how they are defaulted.
const RESOURCES: [&str; 2] = ["cpu", "memory"];

pub(super) const OWN_RESOURCE_RULES: &[Rule] = &[
    rule("pod-request-exceeded", "the containers together may not request more than the pod's own resources", requests)
        .hint(HINT),
    rule("pod-limit-exceeded", "a container's limit may not exceed the pod's own", limits).hint(HINT),
];

fn check_own_resources<'a>(check_own_resources: &mut Check<'a>, spec: Json<'a>) {
    if spec.has("resources") && is_enabled(check_own_resources) {
        check_own_resources.run_anyway(OWN_RESOURCE_RULES, spec);
        check_own_resources.run(container::OF_POD, spec.get("resources"));
    }
}

/// 1.32 and 1.33 send the field to a webhook, and by default drop it afterwards. So does a later version with the
/// feature gate off, which shows in a Pod whose requests have not been filled in from its limits.
fn is_enabled(check_own_resources: &Check<'_>) -> bool {
    let requested =
        check_own_resources.case.pod_in(check_own_resources.case.review.field("object")).at(&["spec", "resources"]);
    let lacks_default = |name: &&str| requested.get("limits").has(name) && !requested.get("requests").has(name);
    requested.exists()
        && check_own_resources.case.is_from_1_34()
        && !(check_own_resources.kind() == "Pod" && RESOURCES.iter().any(lacks_default))
}

fn exceeds(amount: Option<Amount>, bound: Option<Amount>) -> bool {
    matches!((amount, bound), (Some(Amount::Millis(amount)), Some(Amount::Millis(bound))) if amount > bound)
}

/// In a Pod, and not in a template, a limit stands in for a request that is absent.
fn requests<'a>(check_own_resources: &mut Check<'a>, spec: Json<'a>) {
    let fields: &[&str] = if check_own_resources.kind() == "Pod" { &["requests", "limits"] } else { &["requests"] };
    for name in RESOURCES {
        let request = |owner| fields.iter().find_map(|field| Amount::stated(owner, field, name));
        let total = Amount::total(spec, |container| request(container).unwrap_or(Amount::Absent));
        let bound = fields.iter().map(|field| spec.at(&["resources", field])).find(|amounts| amounts.has(name));
        check_own_resources.require(!exceeds(Some(total), request(spec)), bound.unwrap_or_default(), name);
    }
}

fn limits<'a>(check_own_resources: &mut Check<'a>, spec: Json<'a>) {
    for name in RESOURCES {
        let bound = Amount::stated(spec, "limits", name);
        for container in spec.get("containers").items() {
            let is_within = !exceeds(Amount::stated(container, "limits", name), bound);
            check_own_resources.require(is_within, container.at(&["resources", "limits"]), name);
        }
    }
}

// A pod's claims on devices, and its containers' references to them. Kubernetes has them on by default from 1.34.

const SOURCES: [&str; 2] = ["resourceClaimName", "resourceClaimTemplateName"];

pub(super) const CLAIM_RULES: &[Rule] = &[
    rule(
        "resource-claim-name",
        "a resource claim needs a name of its own, which is a DNS label",
        |check_claims, spec| {
            let claims = spec.get("resourceClaims");
            check_claims.each(claims).for_each(|claim| check_claims.text(claim, "name", is_dns_label));
            check_claims.unique(claims.items(), "name");
        },
    )
    .on_repeat(),
    rule("resource-claim-source", "a resource claim must name either a claim or a template", source)
        .hint("Build the patch from the raw object: Go types older than 1.31 lose these two fields."),
    rule("missing-claim", "a container may use only a resource claim that the pod has", missing_claim)
        .hint("Add the claim to spec.resourceClaims in the same patch.")
        .mended_by(Addition::Claim),
    rule("claim-reference", "a container may name each claim's request once, by a DNS label", reference).on_repeat(),
];

/// Before 1.34 the apiserver sends claims to a webhook, and by default drops them afterwards, unless the stored object
/// has some. Before 1.31 their fields had other names.
fn check_claims<'a>(check_claims: &mut Check<'a>, spec: Json<'a>) {
    let has_claims = |object| {
        let claims = check_claims.case.pod_in(object).at(&["spec", "resourceClaims"]);
        claims.items().any(|claim| SOURCES.iter().any(|source| claim.has(source)))
    };
    if has_claims(check_claims.old)
        || (has_claims(check_claims.case.review.field("object")) && check_claims.case.is_from_1_34())
    {
        check_claims.run_anyway(CLAIM_RULES, spec);
    }
}

fn source<'a>(check_claims: &mut Check<'a>, spec: Json<'a>) {
    for claim in check_claims.each(spec.get("resourceClaims")) {
        // `source` is what a webhook with older types writes, and the apiserver drops it.
        check_claims.exactly_one(claim, &SOURCES, &["name", "source"]);
        SOURCES.into_iter().for_each(|source| check_claims.pointer_text(claim, source, is_dns_subdomain));
    }
}

fn references(container: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    container.at(&["resources", "claims"]).items()
}

fn missing_claim<'a>(check_claims: &mut Check<'a>, spec: Json<'a>) {
    let names: Seen<_> = spec.get("resourceClaims").items().map(|claim| claim.get("name").text()).collect();
    for reference in all_containers(spec).flat_map(references) {
        check_claims.text(reference, "name", |name| !name.is_empty() && names.contains(&name.to_owned().into()));
    }
}

/// A reference with no request stands for all of its claim's.
fn reference<'a>(check_claims: &mut Check<'a>, spec: Json<'a>) {
    for container in all_containers(spec) {
        let (mut claims, mut requests) = (Seen::default(), Seen::default());
        for reference in references(container) {
            let [name, request] = ["name", "request"].map(|field| reference.get(field).text());
            let is_first = claims.insert(name.clone());
            let overlaps = requests.contains(&(name.clone(), "".into())) || (request.is_empty() && !is_first);
            check_claims.optional_text(reference, "request", is_dns_label);
            check_claims.require(requests.insert((name, request)) && !overlaps, reference, "name");
        }
    }
}
