//! What an upstream's TLS needs from the disk, read and checked with the rest of the configuration.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;

use super::problem::Problem;
use super::{Files, Url, file};

#[derive(Clone, Debug)]
pub struct Tls {
    pub server_name: ServerName<'static>,
    pub roots: Arc<RootCertStore>,
    pub identity: Option<Arc<CertifiedKey>>,
    /// The keys that name files, with their paths.
    pub files: Vec<(&'static str, PathBuf)>,
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        let chain = |tls: &Self| tls.identity.as_ref().map(|identity| identity.cert.clone());
        self.server_name == other.server_name && self.roots.roots == other.roots.roots && chain(self) == chain(other)
    }
}

pub struct TlsReader<'a> {
    folder: &'a Path,
    files: &'a mut Files,
    system_roots: Option<Arc<RootCertStore>>,
}

impl<'a> TlsReader<'a> {
    pub fn new(folder: &'a Path, files: &'a mut Files) -> Self {
        Self { folder, files, system_roots: None }
    }

    pub fn read(&mut self, name: &str, typed: &file::Upstream, url: &Url) -> Result<Option<Tls>, Problem> {
        let key = |key| ["upstreams", name, key];
        let named =
            [("ca_file", &typed.ca_file), ("client_cert", &typed.client_cert), ("client_key", &typed.client_key)];
        let named = named.map(|(key, path)| path.0.as_ref().map(|path| (key, self.folder.join(path))));
        let files: Vec<_> = named.iter().flatten().cloned().collect();
        if !url.is_https() {
            let mend = "has no effect on an http:// url: use https://, or remove it";
            return files.first().map_or(Ok(None), |(name, _)| Err(Problem::at(&key(name), mend)));
        }
        let server_name = ServerName::try_from(url.host().to_owned())
            .map_err(|_| Problem::at(&key("url"), "the host is neither a DNS name nor an IP address"))?;
        let [ca_file, client_cert, client_key] = &named;
        let roots = match ca_file {
            Some((name, path)) => self.roots_in(path, &key(name))?,
            None => self.system_roots(&key("url"))?,
        };
        let identity = match (client_cert, client_key) {
            (None, None) => None,
            (None, Some((name, _))) => return Err(Problem::at(&key(name), "needs its certificate: add client_cert")),
            (Some(cert), private) => {
                let (name, path) = private.as_ref().unwrap_or(cert);
                let chain = self.certificates(&cert.1, &key(cert.0))?;
                Some(self.identity(chain, path, &key(name))?)
            }
        };
        Ok(Some(Tls { server_name, roots, identity, files }))
    }

    fn identity(
        &mut self,
        chain: Vec<CertificateDer<'static>>,
        path: &Path,
        key: &[&str],
    ) -> Result<Arc<CertifiedKey>, Problem> {
        let problem = |mend: &str| Problem::at(key, format!("{} {mend}", path.display()));
        let private = PrivateKeyDer::from_pem_slice(self.files.read_named(path, key)?.as_bytes())
            .map_err(|_| problem("holds no private key: client_key must name a PEM key with no passphrase"))?;
        let signer = rustls::crypto::aws_lc_rs::default_provider().key_provider.load_private_key(private);
        let identity =
            CertifiedKey::new(chain, signer.map_err(|_| problem("holds no usable key: RSA needs 2048 bits or more"))?);
        // rustls can't read an X.509 v1 certificate to compare it, but only the gateway has to.
        match identity.keys_match() {
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(problem("is not the key of the first certificate in client_cert"))
            }
            _ => Ok(Arc::new(identity)),
        }
    }

    fn certificates(&mut self, path: &Path, key: &[&str]) -> Result<Vec<CertificateDer<'static>>, Problem> {
        let pem = self.files.read_named(path, key)?;
        let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
            Problem::at(
                key,
                format!(
                    "{} must hold whole PEM certificates (BEGIN CERTIFICATE): openssl converts .p12 and .der files",
                    path.display()
                ),
            )
        })
    }

    fn roots_in(&mut self, path: &Path, key: &[&str]) -> Result<Arc<RootCertStore>, Problem> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates(path, key)? {
            roots.add(certificate).map_err(|cause| Problem::at(key, format!("{}: {cause}", path.display())))?;
        }
        Ok(Arc::new(roots))
    }

    fn system_roots(&mut self, key: &[&str]) -> Result<Arc<RootCertStore>, Problem> {
        let roots = self.system_roots.get_or_insert_with(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(roots)
        });
        if roots.is_empty() {
            return Err(Problem::at(key, "this system has no CA certificates: install them, or set ca_file"));
        }
        Ok(roots.clone())
    }
}
