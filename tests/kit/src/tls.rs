//! A certificate authority that lives for one test.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn generate() -> Self {
        Self::self_signed(CertificateParams::default())
    }

    pub fn self_signed(params: CertificateParams) -> Self {
        Self(
            CertifiedIssuer::self_signed(as_authority("Test authority", params), KeyPair::generate().unwrap()).unwrap(),
        )
    }

    pub fn intermediate(&self, name: &str, params: CertificateParams) -> Self {
        Self(CertifiedIssuer::signed_by(as_authority(name, params), KeyPair::generate().unwrap(), &self.0).unwrap())
    }

    /// Returns TLS settings for a gateway that presents the authority's own certificate, and signs with `signer`'s key.
    pub fn as_server(&self, signer: &Self, version: &'static SupportedProtocolVersion) -> ServerConfig {
        let key = provider().key_provider.load_private_key(signer.0.key().serialize_der().try_into().unwrap());
        let certified = CertifiedKey::new(vec![self.0.der().clone()], key.unwrap());
        ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Returns TLS settings for a gateway with a valid certificate for `host`, which is a name or an IP address.
    pub fn server(&self, host: &str) -> ServerConfig {
        self.server_with(CertificateParams::new([host.to_owned()]).unwrap(), rustls::ALL_VERSIONS)
    }

    pub fn server_with(
        &self,
        params: CertificateParams,
        versions: &[&'static SupportedProtocolVersion],
    ) -> ServerConfig {
        self.serve(params, versions, WebPkiClientVerifier::no_client_auth())
    }

    /// Returns TLS settings for a gateway at `localhost` that requires a client certificate from this authority.
    pub fn mutual_server(&self, version: &'static SupportedProtocolVersion) -> ServerConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().unwrap();
        self.serve(CertificateParams::new(["localhost".to_owned()]).unwrap(), &[version], clients)
    }

    /// Returns a new client certificate and its key, as PEM.
    pub fn client(&self) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        (self.sign(&CertificateParams::default(), &key), key.serialize_pem())
    }

    pub fn sign(&self, params: &CertificateParams, key: &KeyPair) -> String {
        params.signed_by(key, &self.0).unwrap().pem()
    }

    fn serve(
        &self,
        params: CertificateParams,
        versions: &[&'static SupportedProtocolVersion],
        clients: Arc<dyn ClientCertVerifier>,
    ) -> ServerConfig {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(versions)
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.der().clone()], key.serialize_der().try_into().unwrap())
            .unwrap()
    }
}

fn as_authority(name: &str, mut params: CertificateParams) -> CertificateParams {
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
