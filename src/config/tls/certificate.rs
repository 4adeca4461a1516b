//! Reads the facts about a certificate that rustls doesn't expose. Unlike rustls, this reads X.509 version 1 too.

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use x509_parser::certificate::X509CertificateParser;
use x509_parser::nom::Parser;
use x509_parser::time::ASN1Time;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// Names are compared as text, since an issuer may encode its own in two ways.
    pub(super) subject: String,
    pub(super) issuer: String,
    pub(super) public_key: Vec<u8>,
}

impl Certificate {
    pub(super) fn parse(der: CertificateDer<'static>) -> Option<Self> {
        let (_, parsed) = X509CertificateParser::new().with_deep_parse_extensions(false).parse(&der).ok()?;
        // "No end" is the last second of 9999 (RFC 5280, 4.1.2.5), a day past the latest `Timestamp`.
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        Some(Self {
            not_before: time(parsed.validity().not_before),
            not_after: time(parsed.validity().not_after),
            subject: parsed.subject().to_string(),
            issuer: parsed.issuer().to_string(),
            public_key: parsed.public_key().subject_public_key.data.to_vec(),
            der: der.clone(),
        })
    }

    /// Checks that the certificate is valid at `now`. The error is meant to follow the words "the certificate".
    pub(super) fn check_dates(&self, now: Timestamp) -> Result<(), String> {
        if now < self.not_before {
            Err(format!("is not valid until {}", self.not_before))
        } else if now > self.not_after {
            Err(format!("expired at {}", self.not_after))
        } else {
            Ok(())
        }
    }
}
