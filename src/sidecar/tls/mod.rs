//! PEM files to rustls configurations, and the choice of a certificate to serve.

mod bundle;
mod client;
mod diagnosis;
mod folder;
mod hello;
mod keyring;
mod pem;
mod provider;
mod server;
mod sign;
mod store;
mod verify;

pub(crate) use bundle::{CaBundle, Chains};
pub(crate) use client::{ClientTls, Handshake};
pub(crate) use diagnosis::{Diagnosis, Flaw, Roots};
pub(crate) use hello::Hello;
pub(crate) use keyring::MissingCertificate;
pub(crate) use pem::{Authority, Validity, now};
pub(crate) use server::{Offer, ServerHandshake, is_refusal_of_certificate};
pub(crate) use store::Store;
