//! Ranks the places where a webhook's certificate may be, by the evidence for each.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::options::TlsSecret;
use crate::sidecar::tls::CaBundle;
use crate::tools::manifest::{
    Container, Content, Hook, Id, IssuedCertificate, Key, Kind, Mount, Object, Pod, Secret, ServicePortId, Setting,
    Target, Topology, Volume, suggests_tls, suggests_webhook, words,
};
use crate::verdict::names::is_dns_subdomain;

/// Where controller-runtime looks unless it is told otherwise.
const USUAL_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";

/// Why a certificate is taken for the webhook's. Each field outweighs all that follow it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Evidence {
    /// A hook's `caBundle` verifies it today, or for a CA has it.
    pub is_verified: bool,
    /// A cert-manager Certificate for it names the Service.
    pub is_issued: bool,
    pub told: Told,
    // The rest is no proof. It says how right the names look.
    is_mounted: bool,
    says_webhook: bool,
    says_server: bool,
    has_pair: bool,
    is_secret: bool,
    /// How many words of a Secret's name are also in that of the Service or of the workload.
    shared_words: usize,
    /// When a verified certificate began to be valid, so that the newest comes first.
    since: Option<i64>,
}

/// How the webhook is told to read it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Told {
    #[default]
    No,
    /// From a volume that may stay empty, or that is written at run time.
    IfItIsThere,
    /// An argument or a variable names the Secret.
    BySecretName,
    ByDefault,
    ByPath,
}

pub(super) struct Candidate<'t> {
    pub evidence: Evidence,
    pub secret: Option<&'t str>,
    /// The paths of the certificate and the key in the webhook's container. `None` for a Secret that is not mounted.
    pub files: Option<(String, String)>,
}

/// A webhook, as far as its certificate goes.
pub(super) struct WebhookServer<'t> {
    pub topology: &'t Topology<'t>,
    /// With no workload in the input, this is the Service, which lends its namespace; and the container is null.
    pub workload: Id,
    pub container: Container<'t>,
    /// The ports of the Services that lead to it, as far as the input has them.
    pub service_ports: Vec<ServicePortId>,
    pub mounts: Vec<Mounted<'t>>,
    bundles: Vec<CaBundle>,
    named: Vec<NamedSecret<'t>>,
}

/// One of the webhook's mounts.
pub(super) struct Mounted<'t> {
    pub mount: Mount<'t>,
    pub volume: Volume<'t>,
    /// The full paths of the files that are known to be there.
    pub files: Vec<String>,
    /// It has a Secret that is optional, and that nothing in the input makes.
    pub may_stay_empty: bool,
    /// Its Secrets visibly hold something else.
    lacks_certificate: bool,
}

/// What the input shows of a Secret.
pub(super) struct Contents<'t> {
    pub name: &'t str,
    object: Option<Object<'t>>,
    issued: Option<IssuedCertificate<'t>>,
    keys: Vec<(&'t str, Content)>,
    /// A key, or a type, which shows that it holds a password, a token or the like.
    pub credential: Option<String>,
}

/// A Secret that an argument or a variable names for the serving certificate.
struct NamedSecret<'t> {
    name: &'t str,
    is_ca: bool,
    /// The setting, or its value, says that this is about TLS or about the webhook. `--secret-name` alone does not.
    is_sure: bool,
}

impl Evidence {
    pub fn is_proof(self) -> bool {
        self.is_verified || self.is_issued || self.told != Told::No
    }

    pub fn is_named_for_a_webhook(self) -> bool {
        self.says_webhook
    }
}

impl<'t> WebhookServer<'t> {
    /// `near` stands in for the workload if there is no `target`.
    pub fn new(
        topology: &'t Topology<'t>,
        target: Option<&Target>,
        near: Id,
        service_ports: Vec<ServicePortId>,
    ) -> Self {
        let workload = target.map_or(near, |target| target.workload);
        let container = target.and_then(|it| topology.container(it)).unwrap_or(Container(&Value::Null));
        let hooks = topology.hooks_on(&service_ports).into_iter().filter(|hook| !hook.awaits_ca_bundle());
        let (bundles, named) = (Hook::ca_bundles(hooks), named_secrets(topology.object(workload), container));
        let mut this = Self { topology, workload, container, service_ports, mounts: Vec::new(), bundles, named };
        this.mounts = container.mounts().filter_map(|mount| this.mounted(mount)).collect();
        this
    }

    pub fn pod(&self) -> Pod<'t> {
        self.topology.workload(self.workload).pod()
    }

    /// The webhook's mounts that may hold its certificate, and the Secrets for which there is proof. The best is first.
    pub fn ranking(&self) -> Vec<Candidate<'t>> {
        let settings: Vec<_> = self.container.settings().into_iter().filter(|it| !is_for_others(it.spelling)).collect();
        let mut all: Vec<_> = match self.files_named_in_full(&settings) {
            Some(files) => vec![self.of_files(files, Told::ByPath)],
            None => self.mounts.iter().filter_map(|mounted| self.of_mount(&settings, mounted)).collect(),
        };
        let secrets = self.secrets_with_proof().into_iter().filter(|name| !self.is_ca(name));
        all.extend(secrets.filter_map(|name| self.of_secret(name)).filter(|it| it.evidence.is_proof()));
        all.sort_by_key(|it| Reverse(it.evidence));
        all
    }

    /// Every Secret that the input makes or speaks of, and that may hold the certificate or its CA. The best is first.
    pub fn secrets_to_suggest(&self) -> Vec<Candidate<'t>> {
        let (all, workload) = (self.topology, self.workload);
        let beside = |kind| all.beside(workload, kind).into_iter();
        let required = |id| {
            let secrets = all.workload(id).pod().volumes().flat_map(Volume::secrets);
            secrets.filter(|it| !it.is_optional()).map(|it| it.name())
        };
        let mut names: BTreeSet<_> = beside(Kind::Secret).map(|id| all.object(id).name()).collect();
        names.extend(beside(Kind::Certificate).map(|id| IssuedCertificate(all.object(id).0).secret()));
        // A chart's Job often makes the certificate.
        for owner in beside(Kind::Job).chain([workload]) {
            let containers = all.workload(owner).pod().containers();
            names.extend(containers.flat_map(|it| named_secrets(all.object(owner), it)).map(|it| it.name));
        }
        names.extend(all.secrets_granted_by_name(workload).chain(required(workload)));
        // What only another workload mounts is that one's.
        let others = beside(Kind::Workload).filter(|_| all.kind(workload) == Some(Kind::Workload)).flat_map(required);
        let elsewhere: HashSet<_> = others.filter(|name| !required(workload).any(|own| own == *name)).collect();
        let possible = names.into_iter().filter(|name| is_dns_subdomain(name) && !self.is_rejected(name));
        let mut found: Vec<_> = possible.filter_map(|name| self.of_secret(name)).collect();
        found.retain(|it| it.evidence.is_proof() || !it.secret.is_some_and(|name| elsewhere.contains(name)));
        found.sort_by_key(|it| Reverse(it.evidence));
        found
    }

    /// What speaks for a Secret, if failopen were to mount it for itself.
    pub fn evidence(&self, name: &str) -> Evidence {
        let contents = self.contents(name);
        let chains = contents.object.map(|it| Secret(it.0)).filter(|it| it.has_private_key()).map(Secret::certificates);
        let since =
            chains.as_ref().and_then(|chains| self.bundles.iter().filter_map(|it| it.accepted_since(chains)).max());
        let is_signer = chains.is_some_and(|chains| self.bundles.iter().any(|it| it.has_signer_in(&chains)));
        // Where settings name several leaves, none of them is proof.
        let is_named = self
            .named
            .iter()
            .filter(|it| it.is_sure && it.name == name)
            .any(|own| own.is_ca || self.named.iter().all(|it| !it.is_sure || it.is_ca || it.name == name));
        let own_words: Vec<_> = self.services().chain([self.owner()]).flat_map(|it| words(it.name())).collect();
        Evidence {
            is_verified: since.is_some() || is_signer,
            is_issued: contents.issued.is_some_and(|it| self.is_issued_for(it)) && !is_for_other_servers(name),
            told: if is_named { Told::BySecretName } else { Told::No },
            says_webhook: suggests_webhook(name),
            shared_words: words(name).iter().filter(|word| own_words.contains(word)).count(),
            since,
            ..Evidence::default()
        }
    }

    pub fn is_ca(&self, name: &str) -> bool {
        let evidence = self.evidence(name);
        evidence.since.is_none()
            && (evidence.is_verified
                || is_named_as_ca(name, self.owner())
                || self.container.settings().iter().any(|it| it.value == name && suggests_ca(it.spelling))
                || self.contents(name).issued.is_some_and(|issued| issued.is_ca() && !evidence.is_issued))
    }

    /// Whether a cluster shows that the apiserver would accept nothing from it. A rendered chart often has placeholders.
    pub fn is_rejected(&self, name: &str) -> bool {
        let has_certificates = |it: Object<'_>| it.is_live() && !Secret(it.0).certificates().is_empty();
        !self.bundles.is_empty()
            && self.contents(name).object.is_some_and(has_certificates)
            && !self.evidence(name).is_verified
    }

    /// Whether its container has more than one certificate that it might serve.
    pub fn has_several(&self) -> bool {
        self.ranking().iter().filter(|it| it.files.is_some()).count() > 1
            || self.named.iter().filter(|it| it.is_sure && !it.is_ca).count() > 1
    }

    /// Beside other Secrets, a chart mounts an optional one for those who bring a certificate of their own.
    pub fn is_rarely_filled(&self, mounted: &Mounted<'_>) -> bool {
        mounted.may_stay_empty && self.pod().secrets_of(self.container).count() > 1
    }

    /// The mount that has a file.
    pub fn holder(&self, file: &str) -> Option<&Mounted<'t>> {
        self.mounts.iter().filter(|it| it.holds(file)).max_by_key(|it| it.mount.path().len())
    }

    pub fn contents<'n>(&self, name: &'n str) -> Contents<'n>
    where
        't: 'n,
    {
        let (all, pod) = (self.topology, self.pod());
        let first = |key| all.find(self.owner().namespace(), &key).first().map(|&id| all.object(id));
        let issued = first(Key::Makes(name.to_owned())).map(|it| IssuedCertificate(it.0));
        let object = first(Key::Name(Kind::Secret, name.to_owned()));
        if issued.is_some() {
            let keys = ["tls.crt", "tls.key", "ca.crt"].map(|key| (key, Content::Pem)).into();
            return Contents { name, object, issued, keys, credential: None };
        }
        let keys: Vec<_> = object.into_iter().flat_map(|it| Secret(it.0).keys()).collect();
        let pulls = pod.has_pull_secret(name).then_some("kubernetes.io/dockerconfigjson");
        let secret_type = pulls.or(object.map(|it| Secret(it.0).secret_type()));
        let by_type = secret_type.filter(|it| it.starts_with("kubernetes.io/") && *it != "kubernetes.io/tls");
        let not_pem = keys.iter().filter(|(_, content)| *content != Content::Pem).map(|(key, _)| *key);
        let by_key =
            not_pem.chain(pod.containers().flat_map(|it| it.keys_read_from(name))).find(|key| is_credential(key));
        let credential =
            by_type.map(|it| format!("it is of type {it}")).or(by_key.map(|it| format!("it has the key {it}")));
        Contents { name, object, issued, keys, credential }
    }

    fn owner(&self) -> Object<'t> {
        self.topology.object(self.workload)
    }

    fn services(&self) -> impl Iterator<Item = Object<'t>> {
        self.service_ports.iter().map(|it| self.topology.object(it.service))
    }

    fn is_issued_for(&self, issued: IssuedCertificate<'_>) -> bool {
        let names = |service: Object<'_>, host: &str| {
            let parts = host.strip_suffix(".svc").and_then(|rest| rest.split_once('.'));
            parts.is_some_and(|(name, namespace)| name == service.name() && service.may_be_in(namespace))
        };
        self.services().any(|service| issued.hosts().any(|host| names(service, host)))
    }

    /// The Secrets that a setting names, or whose certificate may have the Service's name.
    fn secrets_with_proof(&self) -> BTreeSet<&'t str> {
        let (all, mut names) = (self.topology, BTreeSet::from_iter(self.named.iter().map(|it| it.name)));
        for host in self.services().map(Object::name).chain(["*"]) {
            let find = |kind| all.find(self.owner().namespace(), &Key::Host(kind, host.to_owned())).into_iter();
            names.extend(find(Kind::Secret).filter(|_| !self.bundles.is_empty()).map(|id| all.object(id).name()));
            names.extend(find(Kind::Certificate).map(|id| IssuedCertificate(all.object(id).0).secret()));
        }
        names.retain(|name| is_dns_subdomain(name));
        names
    }

    fn of_secret(&self, name: &'t str) -> Option<Candidate<'t>> {
        let (contents, evidence, is_ca) = (self.contents(name), self.evidence(name), self.is_ca(name));
        let can_serve =
            contents.mountable().is_some_and(|it| !is_ca || it.keys.is_none()) && !contents.lacks_private_key();
        let is_for_others = is_for_other_servers(name) || contents.issued.is_some_and(|it| it.hosts().next().is_some());
        let looks_right = if is_ca {
            evidence.says_webhook || evidence.shared_words > 0
        } else {
            suggests_tls(name)
                || contents.pair().is_some()
                || self.named.iter().any(|it| it.name == name)
                || (evidence.says_webhook && !name.contains("secret"))
        };
        let is_possible = can_serve && (evidence.is_proof() || (looks_right && !is_for_others));
        is_possible.then_some(Candidate { evidence, secret: Some(name), files: None })
    }

    fn of_mount(&self, settings: &[Setting<'_>], mounted: &Mounted<'t>) -> Option<Candidate<'t>> {
        let Mounted { mount, volume, files, .. } = mounted;
        let mut folders = settings.iter().filter(|it| suggests_tls(&it.name)).map(|it| it.value.trim_end_matches('/'));
        let (told, folder) = match folders.find(|path| mounted.holds(path) && !file_name(path).contains('.')) {
            Some(folder) => (Told::ByPath, folder),
            None => (if mount.path() == USUAL_FOLDER { Told::ByDefault } else { Told::No }, mount.path()),
        };
        let pair = pair_among(files);
        // A folder of the node's, such as /etc/ssl/certs, holds CAs to trust unless the webhook is told otherwise.
        let is_of_node = volume.is("hostPath") && told == Told::No;
        if volume.is("configMap") || is_of_node || mounted.lacks_certificate || (pair.is_none() && !files.is_empty()) {
            return None;
        }
        let (has_pair, names) = (pair.is_some(), [mount.name(), mount.path(), mounted.secret().unwrap_or_default()]);
        let (cert, key) = pair.unwrap_or_else(|| (format!("{folder}/tls.crt"), format!("{folder}/tls.key")));
        let named = |is_it: fn(&str) -> bool| {
            settings
                .iter()
                .find(|it| is_it(it.spelling) && names_a_bare_file(it))
                .map(|it| format!("{folder}/{}", it.value))
        };
        let mut found = self.of_files((named(is_cert).unwrap_or(cert), named(is_key).unwrap_or(key)), told);
        let text = names.join(" ").to_lowercase();
        found.evidence = Evidence {
            says_webhook: suggests_webhook(&text),
            says_server: text.contains("serv"),
            has_pair,
            ..found.evidence
        };
        // A chart that mounts one optional Secret and no other has it there for a certificate.
        let is_only_secret = mounted.may_stay_empty && !self.is_rarely_filled(mounted);
        let looks_right = (suggests_tls(&text) || has_pair || is_only_secret)
            && !is_for_others(&text)
            && !names.into_iter().any(is_credential);
        (looks_right || found.evidence.is_proof()).then_some(found)
    }

    fn of_files(&self, (cert, key): (String, String), told: Told) -> Candidate<'t> {
        let holder = self.holder(&key);
        let secret = holder.and_then(Mounted::secret);
        let is_sure = holder
            .is_some_and(|it| it.volume.default_mode().is_some() && !it.volume.secrets().any(|it| it.is_optional()));
        let of_secret = secret.filter(|name| !self.is_ca(name)).map(|name| self.evidence(name)).unwrap_or_default();
        let told = if is_sure { told } else { told.min(Told::IfItIsThere) }.max(of_secret.told);
        let is_secret = secret.is_some() && holder.is_some_and(|it| !self.is_rarely_filled(it));
        let evidence = Evidence { told, is_mounted: true, is_secret, shared_words: 0, ..of_secret };
        Candidate { evidence, secret, files: Some((cert, key)) }
    }

    /// The certificate and the key, if settings give their whole paths, or if each is mounted as a single file.
    fn files_named_in_full(&self, settings: &[Setting<'_>]) -> Option<(String, String)> {
        let is_folder = |path: &str| self.mounts.iter().any(|it| it.is_folder(path));
        let is_file = |it: &&Setting<'_>| it.value.starts_with('/') && !it.name.contains("dir") && !is_folder(it.value);
        let mut files: Vec<_> = settings.iter().filter(is_file).filter(|it| !is_ca_certificate(it.value)).collect();
        files.sort_by_key(|it| {
            (self.holder(it.value).is_none(), !it.name.contains("webhook"), !it.name.contains("tls"))
        });
        let those = |is_it: fn(&str) -> bool| {
            files.iter().filter(move |it| is_it(&format!("{} {}", it.spelling, file_name(it.value)))).map(|it| it.value)
        };
        let in_settings = those(is_cert).next().and_then(|cert| {
            let is_beside = |key: &&str| key.strip_suffix(file_name(key)) == cert.strip_suffix(file_name(cert));
            Some((cert.to_owned(), those(is_key).find(is_beside).or(those(is_key).next())?.to_owned()))
        });
        let single = self.mounts.iter().map(|it| it.mount.path()).filter(|path| !is_folder(path));
        in_settings.or_else(|| pair_among(&single.collect::<Vec<_>>()))
    }

    fn mounted(&self, mount: Mount<'t>) -> Option<Mounted<'t>> {
        let volume = self.pod().volume(mount.name())?;
        let secrets: Vec<_> = volume.secrets().map(|it| (it, self.contents(it.name()))).collect();
        let names = secrets.iter().flat_map(|(secret, contents)| match secret.items().next() {
            None => contents.keys(),
            Some(_) => secret.items().map(|(path, _)| path).collect(),
        });
        Some(Mounted {
            mount,
            volume,
            files: names.map(|name| format!("{}/{name}", mount.path())).collect(),
            may_stay_empty: secrets.iter().any(|(secret, contents)| secret.is_optional() && !contents.is_made()),
            lacks_certificate: !secrets.is_empty() && secrets.iter().all(|(_, it)| it.lacks_certificate()),
        })
    }
}

impl<'t> Mounted<'t> {
    /// The volume's Secret, if it has just one.
    pub fn secret(&self) -> Option<&'t str> {
        let mut secrets = self.volume.secrets();
        secrets.next().filter(|_| secrets.next().is_none()).map(|secret| secret.name())
    }

    pub fn holds(&self, file: &str) -> bool {
        file.strip_prefix(self.mount.path()).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn is_folder(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.mount.path() && self.mount.sub_path().is_empty()
    }
}

impl<'t> Contents<'t> {
    /// The input has the Secret, or a Certificate that makes it.
    pub fn is_made(&self) -> bool {
        self.object.is_some() || self.issued.is_some()
    }

    pub fn keys(&self) -> Vec<&'t str> {
        self.keys.iter().map(|(key, _)| *key).collect()
    }

    /// Whether it has a certificate and a key, and neither is empty.
    pub fn shows_pair(&self) -> bool {
        let filled = self.keys.iter().filter(|(_, content)| *content != Content::Unknown);
        pair_among(&filled.map(|(key, _)| key).collect::<Vec<_>>()).is_some()
    }

    /// Whether it has something in it, and nothing that could be a certificate.
    pub fn lacks_certificate(&self) -> bool {
        let could_be =
            |&(key, content): &(&str, Content)| content == Content::Pem || is_cert(key) || key.ends_with(".pem");
        let is_filled = self.keys.iter().any(|(_, content)| *content == Content::Other) || self.credential.is_some();
        is_filled && !self.keys.iter().any(could_be)
    }

    /// The whole Secret; or only its pair, if it also holds a credential. `None` if it can have no certificate.
    pub fn mountable(&self) -> Option<TlsSecret> {
        let keys = if self.credential.is_some() { Some(self.pair()?) } else { None };
        (!self.lacks_certificate()).then(|| TlsSecret { name: self.name.to_owned(), keys })
    }

    /// Whether it has keys, and no private key among them, as a bundle of CAs to trust does.
    fn lacks_private_key(&self) -> bool {
        let has_key = self.keys.iter().any(|(key, _)| is_key(key))
            || self.object.is_some_and(|it| Secret(it.0).has_private_key());
        self.keys.iter().any(|(_, content)| *content != Content::Unknown) && !has_key
    }

    /// The keys of its certificate and of its private key.
    fn pair(&self) -> Option<(String, String)> {
        pair_among(&self.keys().into_iter().filter(|key| !is_credential(key)).collect::<Vec<_>>())
    }
}

/// `owner` is the workload or the Job that has the container.
fn named_secrets<'t>(owner: Object<'_>, container: Container<'t>) -> Vec<NamedSecret<'t>> {
    let settings = container.settings();
    let is_here = |namespace: &str| namespace.contains("$(") || owner.may_be_in(namespace);
    let named = |setting: &Setting<'t>| {
        let name = words(setting.spelling).concat();
        let (stem, value) = (name.strip_suffix("name").unwrap_or(&name), container.resolve(setting.value));
        let (namespace, secret) = value.split_once('/').unwrap_or(("", value));
        let is_ca = suggests_ca(setting.spelling) || is_named_as_ca(secret, owner);
        // A value that speaks neither of TLS nor of a name may be the secret itself, as with WEBHOOK_SECRET.
        let says_tls = is_ca || suggests_tls(&name) || suggests_tls(secret);
        let namespaces = settings.iter().filter(|it| words(it.spelling).concat() == format!("{stem}namespace"));
        let is_named = stem.ends_with("secret")
            && (says_tls || stem != name)
            && is_dns_subdomain(secret)
            && !value.starts_with('/')
            && !matches!(secret, "true" | "false")
            && is_about_serving(owner, container, setting)
            && namespaces.map(|it| container.resolve(it.value)).chain([namespace]).all(is_here);
        let is_sure = says_tls || suggests_webhook(&name) || suggests_webhook(secret);
        is_named.then_some(NamedSecret { name: secret, is_ca, is_sure })
    };
    settings.iter().filter(|it| it.name.contains("secret")).filter_map(named).collect()
}

/// A setting with any other word in its name, such as `--database-tls-secret`, may be about another connection.
fn is_about_serving(owner: Object<'_>, container: Container<'_>, Setting { spelling, name, .. }: &Setting<'_>) -> bool {
    const NEUTRAL: &str = "certificates certificate certs cert tls ssl https secret name webhooks webhook admission \
                           server serving controller ca";
    let is_neutral = |word: &String| NEUTRAL.split(' ').fold(word.clone(), |rest, it| rest.replace(it, "")).is_empty();
    // A program's variables often start with its own name.
    let (words, own_words) =
        (words(spelling), words(&format!("{} {} {}", owner.name(), container.name(), container.image())));
    let has_prefix = !spelling.starts_with('-') && words.first().is_some_and(|first| own_words.contains(first));
    let says_both =
        (suggests_webhook(name) || name.contains("serving")) && (suggests_tls(name) || suggests_ca(spelling));
    !is_for_other_servers(name) && (says_both || words.iter().skip(has_prefix.into()).all(is_neutral))
}

/// Whether a setting names a file with no folder, as `--cert-name=server.crt` does.
fn names_a_bare_file(Setting { name, value, .. }: &Setting<'_>) -> bool {
    let has_suffix = [".crt", ".key", ".pem"].iter().any(|end| value.ends_with(end));
    let is_bare = !value.is_empty() && !value.contains('/') && !value.starts_with('-');
    is_bare && (has_suffix || name.contains("name") || name.contains("file")) && !name.contains("secret")
}

/// The certificate and the key among these files.
fn pair_among(files: &[impl AsRef<str>]) -> Option<(String, String)> {
    let find = |usual: &str, is_it: fn(&str) -> bool| {
        let leaves = files.iter().map(AsRef::as_ref).filter(|it| !is_for_others(file_name(it)) && !is_of_ca(it));
        leaves.filter(|it| is_it(file_name(it))).min_by_key(|it| file_name(it) != usual).map(str::to_owned)
    };
    find("tls.crt", |name| is_cert(name) || (name.ends_with(".pem") && !is_key(name))).zip(find("tls.key", is_key))
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Names are compared word by word, since `capsule.crt` is no CA and `keycloak.crt` no key.
fn has_word(name: &str, wanted: &[&str]) -> bool {
    words(name).iter().any(|word| wanted.contains(&&**word))
}

fn is_key(name: &str) -> bool {
    let is_it = |word: &String| ["key", "keyfile", "keypath", "keyname"].iter().any(|end| word.ends_with(end));
    !name.ends_with(".crt") && words(name).iter().any(is_it)
}

fn is_cert(name: &str) -> bool {
    ["cert", "crt"].iter().any(|word| name.to_lowercase().contains(word)) && !is_key(name)
}

fn is_of_ca(path: &str) -> bool {
    has_word(file_name(path), &["ca", "cacert", "cacerts", "cacrt", "cafile", "cabundle", "cakey", "root", "rootca"])
}

pub(super) fn is_ca_certificate(path: &str) -> bool {
    is_of_ca(path) && !is_key(file_name(path))
}

/// Whether a Secret's name, or the flag that gives it, speaks of a CA.
fn suggests_ca(name: &str) -> bool {
    has_word(name, &["ca", "cacerts", "trust"])
}

/// The same for a Secret of this workload's, whose own name may have such a word in it.
fn is_named_as_ca(secret: &str, workload: Object<'_>) -> bool {
    suggests_ca(secret.strip_prefix(workload.name()).unwrap_or(secret))
}

/// Whether a name speaks of a certificate that is not the webhook's own: a CA's, or that of another connection.
fn is_for_others(name: &str) -> bool {
    let lower = name.to_lowercase();
    is_for_other_servers(&lower)
        || ["trust", "bundle"].iter().any(|word| lower.contains(word))
        || has_word(name, &["ca", "cacert", "cacerts", "cafile"])
}

/// The apiserver calls a webhook over HTTP, and never over gRPC.
pub(super) fn is_for_other_servers(name: &str) -> bool {
    ["metric", "client", "etcd", "grpc"].iter().any(|word| name.contains(word))
}

/// Whether the name of a Secret, or of one of its keys, speaks of a password, a token or an API key.
pub(super) fn is_credential(name: &str) -> bool {
    const WORDS: &str = "apikey appkey accesskey secretkey clientsecret token password passwd license licence \
                         credential creds login dockerconfig kubeconfig";
    let letters = words(name).concat();
    ![".pem", ".crt", ".key"].iter().any(|end| name.ends_with(end)) && WORDS.split(' ').any(|it| letters.contains(it))
}
