//! What an upstream's TLS needs from the disk, read and checked with the rest of the configuration.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

use super::problem::Problem;
use super::{Files, Url, file};

#[derive(Clone, Debug)]
pub struct Tls {
    pub server_name: ServerName<'static>,
    pub roots: Arc<RootCertStore>,
    pub ca_file: Option<PathBuf>,
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.server_name == other.server_name && self.roots.roots == other.roots.roots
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
        if !url.is_https() {
            return match typed.ca_file.0 {
                Some(_) => {
                    Err(Problem::at(&key("ca_file"), "has no effect on an http:// url: use https://, or remove it"))
                }
                None => Ok(None),
            };
        }
        let server_name = ServerName::try_from(url.host().to_owned())
            .map_err(|_| Problem::at(&key("url"), "the host is neither a DNS name nor an IP address"))?;
        let ca_file = typed.ca_file.0.as_ref().map(|path| self.folder.join(path));
        let roots = match &ca_file {
            Some(path) => self.roots_in(path, &key("ca_file"))?,
            None => self.system_roots(&key("url"))?,
        };
        Ok(Some(Tls { server_name, roots, ca_file }))
    }

    fn certificates(&mut self, path: &Path, key: &[&str]) -> Result<Vec<CertificateDer<'static>>, Problem> {
        let pem = self.files.read_named(path, key)?;
        let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
            Problem::at(key, format!("{} must hold whole PEM certificates (BEGIN CERTIFICATE)", path.display()))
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
