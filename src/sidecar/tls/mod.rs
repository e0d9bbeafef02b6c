//! PEM files to rustls configurations, and the choice of a certificate to serve.

mod bundle;
mod client;
mod keyring;
mod pem;
mod server;
mod store;
mod verify;

pub(crate) use bundle::{CaBundle, Chains, Diagnosis, Flaw, Roots};
pub(crate) use client::{ClientTls, Handshake};
pub(crate) use keyring::MissingCertificate;
pub(crate) use pem::{Authority, Validity, now};
pub(crate) use server::{Hello, Offer, ServerHandshake, is_refusal_of_certificate};
pub(crate) use store::Store;
