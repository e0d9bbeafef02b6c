//! Gives failopen the certificate and key that a webhook serves with: the best of the ranking, or the operator's choice.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::options::{Flag, GivenSecret, Options, StoredOptions, TlsSecret, is_unset};
use super::plan::Planner;
use super::ranking::{
    Candidate, Mounted, Told, WebhookServer, file_name, is_ca_certificate, is_credential, is_for_other_servers,
};
use super::record::Secrets;
use super::refusal::{Cure, Problem, Result};
use super::routes::Route;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Id, ServicePortId, Setting, Topology, Volume, suggests_tls, words};
use crate::tools::shell::abbreviate;

pub(super) const LEAF_FOLDER: &str = "/etc/failopen/tls";
pub(super) const CA_FOLDER: &str = "/etc/failopen/ca";

#[derive(Default)]
pub(super) struct Certificate {
    /// The settings that name the files or their folder.
    pub settings: Vec<(&'static str, String)>,
    /// The file or folder to verify the webhook with, from another pod.
    pub trust: String,
    /// The file to trust holds only the webhook's own certificate, and not its CA.
    pub is_pinned: bool,
    /// Each volume, with failopen's mount of it.
    pub volumes: Vec<(Value, Value)>,
    /// Only the group root can read the key.
    pub needs_root_group: bool,
    /// The Secrets to record, and whether they are an earlier run's.
    pub secrets: Secrets,
    pub is_kept: bool,
    /// What must hold for this to be the webhook's certificate, if the manifests do not show it.
    pub condition: Option<String>,
}

/// Why no certificate can be taken with no flag, and the Secret that failopen could mount for itself instead.
type Lack<'t> = (&'static str, Option<&'t str>);

/// Which webhook each `--tls-secret` and `--ca-secret` is for.
pub(super) struct Assignment {
    /// There is more than one port to cover, so a flag for one of them must name its Service.
    has_several: bool,
    /// The workloads and containers that get a Secret that was given with no Service. `None` is all of them.
    takers: Option<HashSet<(Id, String)>>,
}

impl Assignment {
    /// Among several webhooks, a Secret that was given with no Service is for those that the manifests tie it to.
    /// Failing that, it is for just one Service that lacks a certificate, since a second may well serve another pair.
    pub fn new(planner: &mut Planner<'_>, routes: &[Route], has_skipped_any: bool) -> Self {
        let Planner { topology, options, .. } = *planner;
        let mut targets = routes.iter().map(|route| topology.targets(route.service_port));
        let differ = targets.next().is_some_and(|first| targets.any(|other| other != first || other.is_empty()));
        let mut this = Self { has_several: has_skipped_any || differ, takers: None };
        let names: Vec<_> = options.secrets().filter(|it| it.service.is_none()).map(|it| &*it.secret.name).collect();
        let servers = routes.iter().filter(|_| !names.is_empty()).flat_map(|&Route { service_port, .. }| {
            let targets = topology.targets(service_port);
            let targets = targets.iter().map(Some).chain(targets.is_empty().then_some(None));
            targets.map(move |target| WebhookServer::new(topology, target, service_port.service, vec![service_port]))
        });
        let mut servers: Vec<_> = servers.collect();
        if servers.iter().map(place).collect::<HashSet<_>>().len() < 2 {
            return this;
        }
        servers.retain(|server| scoped(topology, options, &server.service_ports).is_empty());
        let evidence =
            |server: &WebhookServer<'_>| names.iter().map(|name| server.evidence(name)).max().unwrap_or_default();
        let mut takers: HashSet<_> = servers.iter().filter(|it| evidence(it).is_proof()).map(place).collect();
        if takers.is_empty() {
            servers.retain(|it| {
                !by_default(it, &StoredOptions::default(), options.standalone).is_ok_and(|it| it.condition.is_none())
            });
            let fit = |server: &&WebhookServer<'_>| {
                let likeliest = likeliest(server);
                (likeliest.iter().any(|name| names.contains(name)), evidence(server), likeliest.is_empty())
            };
            let best = servers.iter().rev().max_by_key(fit).map(|server| &server.service_ports);
            takers.extend(servers.iter().filter(|it| Some(&it.service_ports) == best).map(place));
        }
        if takers.is_empty() {
            let why =
                "not used, since each webhook here has a certificate of its own. To replace one, give SERVICE=NAME";
            planner.warn(format!("Secret {}", names.join(", ")), why);
        }
        this.takers = Some(takers);
        this
    }

    /// The certificate for one webhook. Secrets that this run gives for it replace both of the `earlier` ones.
    pub fn certificate(
        &self,
        options: &Options,
        server: &WebhookServer<'_>,
        stored: &StoredOptions,
        earlier: &Secrets,
        is_standalone: bool,
    ) -> Result<Certificate> {
        let mut given = scoped(server.topology, options, &server.service_ports);
        if given.is_empty() && self.takers.as_ref().is_none_or(|takers| takers.contains(&place(server))) {
            given.extend(options.secrets().filter(|it| it.service.is_none()));
        }
        let secrets = if given.is_empty() { earlier.clone() } else { merge(&given)? };
        let service = server.service_ports.first().filter(|_| self.has_several);
        let scope = service.map(|&it| format!("{}=", server.topology.name_of(it))).unwrap_or_default();
        if is_unset(&secrets) {
            return Ok(
                by_default(server, stored, is_standalone).map_err(|lack| advise(server, lack, &scope, options.live))?
            );
        }
        refuse_the_wrong_one(server, &secrets, &given, &scope)?;
        Ok(Certificate { is_kept: given.is_empty(), ..of_secrets(server, stored, secrets, is_standalone) })
    }
}

/// Refuses a Secret for a Service that gets no failopen.
pub(super) fn check_scopes(topology: &Topology<'_>, options: &Options, routes: &[Route]) -> Result<()> {
    for (flag, service) in options.secrets().filter_map(|given| Some((given.flag, given.service.clone()?))) {
        let services = topology.services_named(&service);
        let is_served = |it: &Route| {
            services.contains(&it.service_port.service) && service.port.is_none_or(|port| port == it.service_port.port)
        };
        if !routes.iter().any(is_served) {
            let problem =
                if services.is_empty() { Problem::SecretForAbsentService } else { Problem::SecretForUncalledService };
            return Err(problem(flag, service).into());
        }
    }
    Ok(())
}

/// What must hold for the certificate of a failopen with these options and Secrets to be the webhook's.
pub(super) fn condition(
    server: &WebhookServer<'_>,
    options: &StoredOptions,
    secrets: &Secrets,
    is_standalone: bool,
) -> Option<String> {
    if is_unset(secrets) {
        return by_default(server, options, is_standalone).ok()?.condition;
    }
    let ranking = server.ranking();
    let is_tied = |name: &str| {
        let is_required = server.pod().secrets_of(server.container).any(|it| it.name() == name && !it.is_optional());
        match ranking.iter().find(|it| it.secret == Some(name) && it.evidence.is_proof()) {
            Some(candidate) => !has_rival(server, candidate, &ranking),
            None => {
                server.evidence(name).is_proof()
                    || (is_required && !is_for_other_servers(name) && !belies_its_name(server, name))
            }
        }
    };
    let (leaf, ca) = (secrets.tls_secret.as_ref().map(|it| &*it.name), secrets.ca_secret.as_deref());
    match ca {
        _ if leaf.into_iter().chain(ca).any(is_tied) => None,
        Some(name) => Some(format!("the Secret {name} holds the CA that signs the webhook's certificate")),
        None => Some(format!("the Secret {} holds the webhook's certificate", leaf?)),
    }
}

fn place(server: &WebhookServer<'_>) -> (Id, String) {
    (server.workload, server.container.name().to_owned())
}

/// The Secrets that were given for one of these ports.
fn scoped<'o>(topology: &Topology<'_>, options: &'o Options, service_ports: &[ServicePortId]) -> Vec<&'o GivenSecret> {
    let is_for = |given: &GivenSecret, &ServicePortId { service, port }: &ServicePortId| {
        given
            .service
            .as_ref()
            .is_some_and(|it| topology.services_named(it).contains(&service) && it.port.unwrap_or(port) == port)
    };
    options.secrets().filter(|given| service_ports.iter().any(|it| is_for(given, it))).collect()
}

/// One failopen container has one Secret for a leaf, and one for a CA.
fn merge(given: &[&GivenSecret]) -> Result<Secrets> {
    let only = |flag| {
        let mut all = given.iter().filter(|it| it.flag == flag);
        let first = all.next().map(|it| it.secret.clone());
        all.find(|it| Some(&it.secret) != first.as_ref())
            .map_or(Ok(first), |it| Err(Problem::TwoSecrets(flag, it.typed.clone())))
    };
    Ok(Secrets { tls_secret: only(Flag::TlsSecret)?, ca_secret: only(Flag::CaSecret)?.map(|it| it.name) })
}

/// The files that the operator's settings name, or else the best of the ranking. If that cannot be used, only one for
/// which there is proof can take its place.
fn by_default<'t>(
    server: &WebhookServer<'t>,
    options: &StoredOptions,
    is_standalone: bool,
) -> Result<Certificate, Lack<'t>> {
    let folder = options.setting("TLS_DIR").or(options.setting("TLS_CA_DIR"));
    let pair = options
        .setting("TLS_CERT")
        .zip(options.setting("TLS_KEY"))
        .map(|(cert, key)| (cert.to_owned(), key.to_owned()));
    if let Some(files) = folder.map(|folder| (format!("{folder}/tls.crt"), format!("{folder}/tls.key"))).or(pair) {
        return of_files(server, options, &files, is_standalone);
    }
    let ranking = server.ranking();
    let best = match &ranking[..] {
        [] => return Err(("no certificate volume found", None)),
        [best, next, ..] if !best.evidence.is_proof() && best.evidence == next.evidence => {
            return Err(("several volumes could hold its certificate", None));
        }
        [best, ..] => best,
    };
    let take = |candidate: &Candidate<'t>| take(server, options, candidate, &ranking, is_standalone);
    take(best).or_else(|lack| {
        ranking.iter().skip(1).filter(|it| it.evidence.is_proof()).find_map(|it| take(it).ok()).ok_or(lack)
    })
}

fn take<'t>(
    server: &WebhookServer<'t>,
    options: &StoredOptions,
    candidate: &Candidate<'t>,
    ranking: &[Candidate<'t>],
    is_standalone: bool,
) -> Result<Certificate, Lack<'t>> {
    let Candidate { evidence, secret, files } = candidate;
    let name = secret.unwrap_or_default();
    let mut certificate = match files {
        Some(files) => of_files(server, options, files, is_standalone)?,
        None => {
            // A choice of keys must be recorded, since a later run may not see what else the Secret holds.
            let is_recorded = evidence.is_verified || evidence.is_issued;
            let tls_secret = server.contents(name).mountable().filter(|it| is_recorded || it.keys.is_none());
            let secrets = Secrets {
                tls_secret: Some(tls_secret.ok_or(("no certificate volume found", *secret))?),
                ca_secret: None,
            };
            let certificate = of_secrets(server, options, secrets, is_standalone);
            Certificate {
                secrets: if is_recorded { certificate.secrets.clone() } else { Secrets::default() },
                ..certificate
            }
        }
    };
    let holder = files.as_ref().and_then(|(_, key)| server.holder(key));
    let condition = match secret {
        None => None,
        _ if evidence.is_proof() => {
            has_rival(server, candidate, ranking).then(|| format!("the Secret {name} holds the webhook's certificate"))
        }
        _ if holder.is_some_and(|it| server.is_rarely_filled(it)) => {
            return Err((
                "its likeliest volume is an optional Secret, which is not in the input and may never exist",
                *secret,
            ));
        }
        _ if holder.is_some_and(|it| it.may_stay_empty) => {
            Some(format!("the optional Secret {name} comes to hold the webhook's certificate"))
        }
        _ => belies_its_name(server, name)
            .then(|| format!("the Secret {name} comes to hold the webhook's own certificate and key")),
    };
    certificate.condition = certificate.condition.or(condition);
    Ok(certificate)
}

/// Whether the webhook may serve another certificate: one with as good a proof, or one that it is told to read.
fn has_rival(server: &WebhookServer<'_>, candidate: &Candidate<'_>, ranking: &[Candidate<'_>]) -> bool {
    let proof = |it: &Candidate<'_>| (it.evidence.is_verified, it.evidence.is_issued);
    let mut others = ranking
        .iter()
        .filter(|it| it.secret != candidate.secret && !it.secret.is_some_and(|it| server.is_rejected(it)));
    candidate.evidence.told == Told::No
        && others.any(|it| proof(it) >= proof(candidate) || it.evidence.told >= Told::BySecretName)
}

/// Whether the input has the Secret, and that shows no pair that the webhook could serve.
fn belies_its_name(server: &WebhookServer<'_>, name: &str) -> bool {
    let contents = server.contents(name);
    contents.is_made() && (!contents.shows_pair() || server.is_ca(name) || server.is_rejected(name))
}

/// Mounts the volumes that the webhook itself reads these files from.
fn of_files<'t>(
    server: &WebhookServer<'t>,
    options: &StoredOptions,
    (cert, key): &(String, String),
    is_standalone: bool,
) -> Result<Certificate, Lack<'t>> {
    let (cert_holder, key_holder) =
        server.holder(cert).zip(server.holder(key)).ok_or(("its certificate is in no volume", None))?;
    let mut holders = vec![cert_holder, key_holder];
    holders.dedup_by_key(|holder| holder.mount.path());
    let readers = readers(server, cert_holder, cert).max(readers(server, key_holder, key));
    let is_written_at_run_time = |holder: &Mounted<'_>| holder.volume.default_mode().is_none();
    let obstacle = match readers {
        Readers::Root if is_written_at_run_time(key_holder) => {
            Some("its key is in a file that probably only root can read")
        }
        Readers::Root => Some("only root can read its key, unless the pod has an fsGroup"),
        _ if holders.iter().any(|it| it.mount.has_sub_path_expression()) => {
            Some("its certificate is mounted with subPathExpr")
        }
        _ if is_standalone && holders.iter().any(|it| is_written_at_run_time(it)) => {
            Some("its certificate is in a volume that other pods cannot share")
        }
        _ => None,
    };
    obstacle.map_or(Ok(()), |why| Err((why, key_holder.secret())))?;
    let read_only = |holder: &&Mounted<'_>| {
        let mut mount = holder.mount.0.clone();
        set(&mut mount, "readOnly", true);
        set(&mut mount, "mountPropagation", Value::Null);
        (holder.volume.0.clone(), mount)
    };
    let mut certificate = Certificate {
        volumes: holders.iter().map(read_only).collect(),
        needs_root_group: readers == Readers::RootGroup,
        condition: is_written_at_run_time(key_holder).then(|| {
            format!("the webhook keeps its key in {}, in a file that failopen can read", key_holder.mount.path())
        }),
        ..Certificate::default()
    };
    // The names are a guess at best, so the server is left to find the pair, unless its files are in two places.
    let [cert_folder, key_folder] = [cert, key].map(|file| file.rsplit_once('/').map(|(folder, _)| folder));
    let is_of_ca = options.setting("TLS_DIR").is_none() && options.setting("TLS_CA_DIR").is_some();
    match cert_folder.filter(|folder| cert_folder == key_folder && cert_holder.holds(folder) && !options.names_pair()) {
        Some(folder) => certificate.use_folder(if is_of_ca { "TLS_CA_DIR" } else { "TLS_DIR" }, folder),
        None => certificate.use_pair(
            cert.clone(),
            key.clone(),
            cert_holder.files.iter().find(|it| is_ca_certificate(it)).cloned(),
        ),
    }
    Ok(certificate)
}

/// Who can read a file, from the most to the fewest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Readers {
    /// Anyone can read it, or the user that failopen will run as may be able to.
    Failopen,
    RootGroup,
    Root,
}

fn readers(server: &WebhookServer<'_>, Mounted { mount, volume, .. }: &Mounted<'_>, file: &str) -> Readers {
    let (pod, name) = (server.pod(), Some(mount.sub_path()).filter(|name| !name.is_empty()).unwrap_or(file_name(file)));
    let item = volume.secrets().flat_map(|secret| secret.items()).find(|(path, _)| file_name(path) == name);
    // A file's permission bits are known only if the kubelet writes it.
    match item.and_then(|(_, mode)| mode).or(volume.default_mode()) {
        // With an fsGroup, the kubelet lets that group read, and puts every container in it.
        Some(mode) if mode & 0o004 != 0 || pod.security().id("fsGroup").is_some() => Readers::Failopen,
        Some(mode) if mode & 0o040 != 0 => Readers::RootGroup,
        Some(_) => Readers::Root,
        None if volume.is("hostPath") || pod.id_of(server.container, "runAsUser") == Some(0) => Readers::Root,
        None => Readers::Failopen,
    }
}

/// Mounts Secrets for failopen alone. They are optional, since the webhook may have to start before it can make them.
fn of_secrets(
    server: &WebhookServer<'_>,
    options: &StoredOptions,
    secrets: Secrets,
    is_standalone: bool,
) -> Certificate {
    let mut certificate = Certificate::default();
    let volume = |name: &str, folder: &str, secret: &str, items: Option<Vec<Value>>| {
        let mut source = json!({"secretName": secret, "optional": true});
        set(&mut source, "items", items);
        (json!({"name": name, "secret": source}), json!({"name": name, "mountPath": folder, "readOnly": true}))
    };
    if let Some(TlsSecret { name, keys }) = &secrets.tls_secret {
        let ca = server.contents(name).keys().into_iter().find(|key| is_ca_certificate(key) && is_standalone);
        let items = keys.as_ref().map(|(cert, key)| {
            let mut items: Vec<_> =
                [&**cert, key].into_iter().chain(ca).map(|key| json!({"key": key, "path": key})).collect();
            items.dedup();
            items
        });
        certificate.volumes.push(volume("failopen-tls", LEAF_FOLDER, name, items));
        let path = |file: &str| format!("{LEAF_FOLDER}/{file}");
        match keys.clone().or(options.names_pair().then(|| ("tls.crt".into(), "tls.key".into()))) {
            Some((cert, key)) => certificate.use_pair(path(&cert), path(&key), ca.map(path)),
            None => certificate.use_folder("TLS_DIR", LEAF_FOLDER),
        }
    }
    if let Some(name) = &secrets.ca_secret {
        certificate.volumes.push(volume("failopen-ca", CA_FOLDER, name, None));
        certificate.use_folder("TLS_CA_DIR", CA_FOLDER);
    }
    Certificate { secrets, ..certificate }
}

impl Certificate {
    fn use_folder(&mut self, setting: &'static str, folder: &str) {
        self.settings.push((setting, folder.to_owned()));
        (self.trust, self.is_pinned) = (folder.to_owned(), false);
    }

    fn use_pair(&mut self, cert: String, key: String, ca: Option<String>) {
        (self.is_pinned, self.trust) = (ca.is_none(), ca.unwrap_or(cert.clone()));
        self.settings.extend([("TLS_CERT", cert), ("TLS_KEY", key)]);
    }

    /// Where it comes from, for the report.
    pub fn describe(&self) -> String {
        match self.volumes.iter().flat_map(|(volume, _)| Volume(volume).secrets()).next() {
            Some(secret) => format!("the Secret {}", secret.name()),
            None => self.settings.first().map(|(_, path)| path.clone()).unwrap_or_default(),
        }
    }
}

/// `given` is what this run typed, and is empty if the Secrets are an earlier run's. `scope` is `SERVICE=`, or nothing.
fn refuse_the_wrong_one(
    server: &WebhookServer<'_>,
    secrets: &Secrets,
    given: &[&GivenSecret],
    scope: &str,
) -> Result<()> {
    let refuse = |flag: Flag, name: &str, why: String, instead: Option<(Flag, String)>| {
        let typed = given.iter().find(|it| it.flag == flag).map(|it| it.typed.clone());
        // A Secret that is given replaces an earlier run's, which then needs no taking back.
        let wrong = (typed.is_some() || instead.is_none()).then_some(Cure::Remove(flag, typed));
        let cure = wrong
            .into_iter()
            .chain(instead.map(|(flag, secret)| Cure::add(flag, format!("{scope}{secret}"))))
            .collect();
        Err(Problem::WrongSecret { name: name.to_owned(), why, cure }.into())
    };
    let holds_other = |name: &str| match server.contents(name).credential {
        Some(sign) => format!("holds a credential that failopen must not have: {sign}"),
        None => format!("holds no certificate, but {}", server.contents(name).keys().join(", ")),
    };
    if let Some(contents) = secrets.ca_secret.as_ref().map(|name| server.contents(name))
        && (contents.credential.is_some() || contents.lacks_certificate())
    {
        return refuse(Flag::CaSecret, contents.name, holds_other(contents.name), None);
    }
    let Some(TlsSecret { name, keys }) = &secrets.tls_secret else { return Ok(()) };
    let contents = server.contents(name);
    let (known, instead) = (contents.keys(), contents.mountable().map(|secret| (Flag::TlsSecret, secret.to_string())));
    let named_keys = || keys.iter().flat_map(|(cert, key)| [&**cert, key]);
    if let Some(key) = named_keys().find(|key| !known.is_empty() && !known.contains(key)) {
        return refuse(Flag::TlsSecret, name, format!("has no key {key}, but {}", known.join(", ")), instead);
    }
    let would_mount_credential = contents.credential.is_some() && (keys.is_none() || named_keys().any(is_credential));
    if would_mount_credential || (contents.lacks_certificate() && keys.is_none()) {
        return refuse(Flag::TlsSecret, name, holds_other(name), instead);
    }
    if keys.is_none() && secrets.ca_secret.is_none() && server.is_ca(name) {
        let why = format!(
            "seems to hold a CA, and not the webhook's own certificate. If it does serve this one, give --tls-secret \
             {scope}{name}:CERT_KEY:KEY_KEY. If it signs one from it, --ca-secret hands failopen that CA's key"
        );
        return refuse(Flag::TlsSecret, name, why, Some((Flag::CaSecret, name.clone())));
    }
    Ok(())
}

/// The Secrets to suggest. There are several only if nothing tells them apart. A CA's key is worth more than a leaf's, so
/// a CA comes first only with proof, and only before a leaf that is not even named for a webhook.
fn likeliest<'t>(server: &WebhookServer<'t>) -> Vec<&'t str> {
    let (cas, leaves): (Vec<_>, Vec<_>) =
        server.secrets_to_suggest().into_iter().partition(|it| it.secret.is_some_and(|it| server.is_ca(it)));
    let prefers_ca = leaves.first().is_none_or(|Candidate { evidence, .. }| {
        !evidence.is_proof()
            && !evidence.is_named_for_a_webhook()
            && cas.first().is_some_and(|it| it.evidence.is_proof())
    });
    let ranked = if prefers_ca { cas } else { leaves };
    ranked.chunk_by(|a, b| a.evidence == b.evidence).take(1).flatten().filter_map(|it| it.secret).collect()
}

/// What to tell an operator whose webhook has no certificate that failopen can take with no flag.
fn advise(server: &WebhookServer<'_>, (why, secret): Lack<'_>, scope: &str, has_read_cluster: bool) -> Problem {
    let suggest = |flag, name: &str, advice| {
        let secret = server.contents(name).mountable()?;
        Some(Problem::NoCertificate { why, advice, likely: Some(Cure::add(flag, format!("{scope}{secret}"))) })
    };
    let own = |name| {
        suggest(
            Flag::TlsSecret,
            name,
            format!("If its certificate is in the Secret {name}, failopen can mount that for itself"),
        )
    };
    let alike = likeliest(server);
    let only = || match alike[..] {
        [name] if server.is_ca(name) => suggest(
            Flag::CaSecret,
            name,
            format!("It seems to sign one from the CA in the Secret {name}. --ca-secret hands failopen that CA's key"),
        ),
        [name] => suggest(Flag::TlsSecret, name, format!("The Secret {name} is the likeliest to hold it")),
        _ => None,
    };
    secret.and_then(own).or_else(only).unwrap_or_else(|| {
        let among = if alike.is_empty() { String::new() } else { format!(" of {}", abbreviate(&alike)) };
        let flags = format!("give --tls-secret {scope}NAME, or for a CA --ca-secret {scope}NAME");
        let in_a_secret = if has_read_cluster {
            format!("No Secret that was read has a certificate that its hook's caBundle trusts. If one{among} will, {flags}")
        } else {
            format!("If its key is in a Secret, only the cluster knows which{among}: {flags}. Or have --live read the cluster")
        };
        let in_memory = "A key that is only in memory is out of failopen's reach: have the chart mount a certificate from a Secret";
        let generates = |word: &String| ["auto", "generate", "selfsigned", "signed"].contains(&word.as_str());
        let mut settings = server.container.settings().into_iter().filter(Setting::is_on);
        let advice = match settings.find(|it| suggests_tls(&it.name) && words(it.spelling).iter().any(generates)) {
            _ if !alike.is_empty() => in_a_secret,
            Some(it) => format!("{} suggests that it makes its own. {in_memory}. {in_a_secret}", it.spelling),
            None => format!("{in_a_secret}. {in_memory}"),
        };
        Problem::NoCertificate { why, advice, likely: None }
    })
}
