//! Applies the defaults, and makes the checks that span more than one key.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use super::problem::Problem;
use super::routes::{self, checked_names};
use super::tls::{TlsReader, server_name};
use super::{
    AccessLog, Config, DEFAULT_ADMIN_LISTEN, DEFAULT_LISTEN, Files, LogFile, Source, StateDir, Token, UpstreamConfig,
    file, fleet, holds, memory,
};
use crate::net::Listen;

/// With no `files` to read through, the result lacks what other files hold, and is not fit to run.
pub fn config(
    file: &file::File,
    source: &Source,
    folder: &Path,
    mut files: Option<&mut Files>,
) -> Result<Config, Problem> {
    let mut addresses = vec![source.listen.or(file.listen.0).unwrap_or(DEFAULT_LISTEN)];
    let upstreams = upstreams(file, &mut addresses, files.as_deref_mut().map(|files| TlsReader::new(folder, files)))?;
    let admin_listen = source.admin_listen.or(file.admin.listen.0).unwrap_or(DEFAULT_ADMIN_LISTEN);
    if addresses.iter().any(|&address| overlap(address, admin_listen)) {
        let key = match file
            .upstreams
            .iter()
            .find(|(_, upstream)| upstream.listen.0.is_some_and(|own| overlap(own, admin_listen)))
        {
            Some((name, _)) => vec!["upstreams", name, "listen"],
            None if file.admin.listen.0.is_some() => vec!["admin", "listen"],
            None => vec!["listen"],
        };
        return Err(Problem::at(&key, "calls and the admin port can't share an address: change one port"));
    }
    let token_file = file.admin.token_file.0.as_ref().map(|path| folder.join(path));
    let fleet = if source.alone { None } else { fleet::resolve(file.fleet.as_ref(), folder, files.as_deref_mut())? };
    let mut routes = routes::resolve(file, &upstreams)?;
    Ok(Config {
        text: None,
        addresses,
        admin_listen,
        admin_token: files.map_or(Ok(None), |files| Token::find(token_file.as_deref(), files))?,
        workers: file.workers.0.unwrap_or(1) as usize,
        access_log: match file.access_log.get().unwrap_or(AccessLog::Off) {
            AccessLog::File(file) => AccessLog::File(LogFile { path: folder.join(&file.path), ..file }),
            other => other,
        },
        shutdown_delay: file.shutdown_delay.0.unwrap_or(Duration::from_secs(5)),
        max_connections: file.max_connections.0.unwrap_or(2048) as usize,
        max_memory: file.max_memory.0.unwrap_or_else(memory::default_max_memory),
        max_buffered: file.max_buffered.0.unwrap_or(32 << 20),
        preserve_header_case: file.preserve_header_case.0.unwrap_or(false),
        state_dir: source.state_dir.clone().unwrap_or_else(|| match file.state_dir.get() {
            Some(StateDir::Named(path)) => StateDir::Named(folder.join(path)),
            other => other.unwrap_or(StateDir::Default),
        }),
        keep_keys: file.keep_keys.0.unwrap_or(Duration::from_secs(3600)),
        fleet,
        fleet_ca_file: fleet::ca_file(file.fleet.as_ref(), folder),
        holds: holds::resolve(&file.holds, &upstreams, &mut routes)?,
        routes,
        upstreams,
        variables: Default::default(),
    })
}

fn upstreams(
    file: &file::File,
    addresses: &mut Vec<Listen>,
    mut tls: Option<TlsReader<'_>>,
) -> Result<Vec<UpstreamConfig>, Problem> {
    const EXAMPLE: &str = "url = \"https://api.gateway.example\"";
    if file.upstreams.is_empty() {
        let fix = format!("there is no upstream: add [upstreams.gateway] with {EXAMPLE}");
        return Err(Problem::at(&["upstreams"], fix));
    }
    // Sorted, so that renaming an upstream doesn't look like a change of addresses.
    let mut own: Vec<_> = file.upstreams.values().filter_map(|typed| typed.listen.0).collect();
    own.retain(|own| own.address.port() != 0);
    own.sort_by_key(|own| own.address);
    for own in own {
        match addresses.iter_mut().find(|other| other.address == own.address) {
            Some(same) => same.is_localhost |= own.is_localhost,
            None => addresses.push(own),
        }
    }

    let mut upstreams = Vec::new();
    for ((key, typed), name) in file.upstreams.iter().zip(checked_names("upstreams", file.upstreams.keys())?) {
        let url = typed.url.get();
        let url = url.ok_or_else(|| Problem::at(&["upstreams", key, "url"], format!("is missing: add {EXAMPLE}")))?;
        let target = super::parse_address(url.origin.authority().map_or("", |authority| authority.as_str())).ok();
        let is_here = |target: Listen| {
            addresses
                .iter()
                .any(|&own| own.address == target.address || target.address.ip().is_loopback() && overlap(own, target))
        };
        if target.is_some_and(is_here) {
            return Err(Problem::at(
                &["upstreams", key, "url"],
                "is breakerd's own address, so calls would loop: name the gateway",
            ));
        }
        let address = typed.listen.0.map_or(0, |own| {
            // Port 0 is a new port each time that it is asked for.
            addresses.iter().position(|&other| other.address == own.address && own.address.port() != 0).unwrap_or_else(
                || {
                    addresses.push(own);
                    addresses.len() - 1
                },
            )
        });
        upstreams.push(UpstreamConfig {
            name,
            address,
            protocol: typed.protocol.0.unwrap_or_default(),
            connect_timeout: typed.connect_timeout.0.unwrap_or(Duration::from_secs(3)),
            idle_timeout: typed.idle_timeout.0.unwrap_or(Duration::from_secs(30)),
            max_connection_age: typed.max_connection_age.0.unwrap_or(Duration::from_secs(300)),
            preserve_header_case: file.preserve_header_case.0.unwrap_or(false),
            rate_limit: typed.rate_limit.0,
            key_lifetime: typed.key_lifetime.0,
            egress_proxy: typed.egress_proxy.get(),
            tls: match &mut tls {
                Some(tls) => tls.read(key, typed, &url)?,
                None => server_name(key, typed, &url).map(|_| None)?,
            },
            url,
        });
    }
    Ok(upstreams)
}

fn overlap(one: Listen, other: Listen) -> bool {
    one.addresses().any(|one| other.addresses().any(|other| sockets_overlap(one, other)))
}

fn sockets_overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let is_everywhere = one.is_ipv4() == other.is_ipv4() && (one.ip().is_unspecified() || other.ip().is_unspecified());
    one.port() != 0 && one.port() == other.port() && (one.ip() == other.ip() || is_everywhere)
}
