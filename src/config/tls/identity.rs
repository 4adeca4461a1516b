//! A client certificate with its key and its issuers, put in the order that TLS asks for.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use super::Certificate;

#[derive(Clone, Debug)]
pub struct Identity {
    pub certified_key: Arc<CertifiedKey>,
    /// This is the certificate of the private key.
    pub leaf: Certificate,
    issuers: Vec<Certificate>,
}

impl Identity {
    /// Finds the key's certificate and its issuers. The error is meant to follow the path of the key's file.
    pub(super) fn new(mut certificates: Vec<Certificate>, key: PrivateKeyDer<'static>) -> Result<Self, &'static str> {
        const UNUSABLE: &str =
            "holds no usable key: it must be RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519";
        let signer = rustls::crypto::aws_lc_rs::default_provider().key_provider.load_private_key(key);
        let signer = signer.map_err(|_| UNUSABLE)?;
        let public = signer.public_key().ok_or(UNUSABLE)?;
        let (_, public) = SubjectPublicKeyInfo::from_der(&public).map_err(|_| UNUSABLE)?;
        let is_ours = |certificate: &Certificate| *certificate.public_key == *public.subject_public_key.data;

        let leaf = take_best(&mut certificates, is_ours).ok_or("is not the key of any certificate in client_cert")?;
        certificates.retain(|other| !is_ours(other) || other.subject != leaf.subject);
        let mut issuers: Vec<Certificate> = Vec::new();
        loop {
            let last = issuers.last().unwrap_or(&leaf);
            let is_issuer = |other: &Certificate| last.issuer != last.subject && other.subject == last.issuer;
            let Some(issuer) = take_best(&mut certificates, is_issuer) else { break };
            issuers.push(issuer);
        }
        // The other certificates go last. The gateway may need one, such as a cross-signed issuer, to build a path.
        let sent = [&leaf].into_iter().chain(&issuers).chain(&certificates).map(|each| each.der.clone()).collect();
        Ok(Self { certified_key: Arc::new(CertifiedKey::new(sent, signer)), leaf, issuers })
    }

    pub(super) fn chain(&self) -> impl Iterator<Item = &Certificate> {
        [&self.leaf].into_iter().chain(&self.issuers)
    }

    /// Checks the dates of the leaf alone. The gateway may have newer copies of the issuers, so the leaf is worth
    /// presenting even if they have expired.
    pub fn check_dates(&self, now: Timestamp) -> Result<(), String> {
        self.leaf.check_dates(now).map_err(|what| format!("the client certificate {what}"))
    }

    /// Checks the dates of the leaf and of its issuers.
    pub fn check_chain_dates(&self, now: Timestamp) -> Result<(), String> {
        self.check_dates(now)?;
        self.issuers.iter().try_for_each(|issuer| {
            let subject = &issuer.subject;
            issuer.check_dates(now).map_err(|what| format!("the client certificate's issuer {subject:?} {what}"))
        })
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certified_key.cert == other.certified_key.cert
    }
}

/// Removes and returns the wanted certificate that is valid now and lasts longest. A file may hold both a certificate
/// and its renewal.
fn take_best(certificates: &mut Vec<Certificate>, wanted: impl Fn(&Certificate) -> bool) -> Option<Certificate> {
    let now = Timestamp::now();
    let candidates = certificates.iter().enumerate().filter(|(_, each)| wanted(each));
    // The order is reversed so that the first of equals wins.
    let (index, _) = candidates.rev().max_by_key(|(_, each)| (each.check_dates(now).is_ok(), each.not_after))?;
    Some(certificates.remove(index))
}
