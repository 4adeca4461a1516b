//! Applies the defaults, and makes the checks that span more than one key.

use std::path::Path;
use std::time::Duration;

use super::problem::Problem;
use super::routes::{self, checked_names};
use super::tls::TlsReader;
use super::{Config, DEFAULT_ADMIN_LISTEN, DEFAULT_LISTEN, Files, Source, UpstreamConfig, file};

pub fn config(file: &file::File, source: &Source, folder: &Path, files: &mut Files) -> Result<Config, Problem> {
    let listen = source.listen.or(file.listen.0).unwrap_or(DEFAULT_LISTEN);
    let admin_listen = source.admin_listen.or(file.admin.listen.0).unwrap_or(DEFAULT_ADMIN_LISTEN);
    if listen == admin_listen && listen.port() != 0 {
        let key: &[&str] = if file.admin.listen.0.is_some() { &["admin", "listen"] } else { &["listen"] };
        return Err(Problem::at(key, format!("calls and the admin port can't share {listen}: change one port")));
    }
    let upstreams = upstreams(file, &mut TlsReader::new(folder, files))?;
    let routes = routes::resolve(file, &upstreams)?;
    Ok(Config { listen, admin_listen, upstreams, routes })
}

fn upstreams(file: &file::File, tls: &mut TlsReader<'_>) -> Result<Vec<UpstreamConfig>, Problem> {
    const EXAMPLE: &str = "url = \"https://api.gateway.example\"";
    if file.upstreams.is_empty() {
        return Err(Problem::at(
            &["upstreams"],
            format!("there is no upstream: add [upstreams.gateway] with {EXAMPLE}"),
        ));
    }
    let mut upstreams = Vec::new();
    for ((key, typed), name) in file.upstreams.iter().zip(checked_names("upstreams", file.upstreams.keys())?) {
        let url = typed.url.get();
        let url = url.ok_or_else(|| Problem::at(&["upstreams", key, "url"], format!("is missing: add {EXAMPLE}")))?;
        upstreams.push(UpstreamConfig {
            name,
            connect_timeout: typed.connect_timeout.0.unwrap_or(Duration::from_secs(3)),
            tls: tls.read(key, typed, &url)?,
            url,
        });
    }
    Ok(upstreams)
}
