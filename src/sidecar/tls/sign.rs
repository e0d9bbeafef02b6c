//! `TLS_CA_DIR`: a leaf of our own, for a webhook that signs its own in memory.

use std::net::IpAddr;

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose, SanType};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use x509_parser::extensions::GeneralName;
use x509_parser::time::ASN1Time;

use super::pem::{Identity, now, parse};

const LIFETIME: i64 = 24 * 3600;
/// For an apiserver whose clock is behind.
const BACKDATING: i64 = 3600;

/// A leaf with the names of the one that the webhook presents. `None` unless `ca` signed that one.
pub(super) fn reissue(ca: &Identity, presented: &[CertificateDer<'static>]) -> Option<Identity> {
    let theirs = parse(presented.first()?)?;
    theirs.verify_signature(Some(parse(ca.leaf()?)?.public_key())).ok()?;
    let mut params = CertificateParams::default();
    params.subject_alt_names =
        theirs.subject_alternative_name().ok()??.value.general_names.iter().filter_map(host).collect();
    sign(ca, params)
}

pub(super) fn for_name(ca: &Identity, name: &ServerName<'_>) -> Option<Identity> {
    sign(ca, CertificateParams::new([name.to_str().into_owned()]).ok()?)
}

fn sign(ca: &Identity, mut params: CertificateParams) -> Option<Identity> {
    params.distinguished_name.push(DnType::CommonName, "failopen");
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let time = |offset| ASN1Time::from_timestamp(now() + offset).ok().map(|time| time.to_datetime());
    (params.not_before, params.not_after) = (time(-BACKDATING)?, time(LIFETIME)?);

    let issuer = Issuer::from_ca_cert_der(ca.leaf()?, KeyPair::try_from(&*ca.private).ok()?).ok()?;
    // The default is P-256, which every apiserver takes.
    let key = KeyPair::generate().ok()?;
    let ours = params.signed_by(&key, &issuer).ok()?.der().clone();
    // Go finds the issuer by the bytes of its name, and rcgen cannot write every name back as it was.
    let authority = parse(ca.leaf()?)?;
    parse(&ours).filter(|ours| ours.issuer().as_raw() == authority.subject().as_raw())?;
    let chain = [ours].into_iter().chain(ca.key.cert.iter().cloned()).collect();
    Identity::new(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into()).ok()
}

/// A URI is a workload's identity in a mesh, and no name that the apiserver asks for.
fn host(name: &GeneralName<'_>) -> Option<SanType> {
    match name {
        GeneralName::DNSName(name) => Some(SanType::DnsName((*name).try_into().ok()?)),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from));
            address.ok().map(SanType::IpAddress)
        }
        _ => None,
    }
}
