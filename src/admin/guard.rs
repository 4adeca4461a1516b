//! Decides who may use the controls and read the list of doubts.

use std::net::{IpAddr, SocketAddr};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use super::error::{ApiError, ApiResult};
use crate::config::Token;

/// The sender of a request. The server attaches one to every request, and each guarded handler calls `authorize`.
#[derive(Clone)]
pub struct Sender {
    pub peer: SocketAddr,
    /// This is the result of [`check`] for the request.
    pub access: ApiResult<()>,
}

impl Sender {
    /// Returns an error, and logs the attempt, unless this sender may use the controls.
    pub fn authorize(&self, action: &str, route: Option<&str>) -> ApiResult<()> {
        if self.access.is_err() {
            tracing::warn!(route, action, peer = %self.peer, "a control was refused");
        }
        self.access.clone()
    }
}

/// Checks that a request has the admin token or, if no token is set, that it comes from this machine.
pub fn check(token: Option<&Token>, local: SocketAddr, peer: SocketAddr, headers: &HeaderMap) -> ApiResult<()> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if let Some(token) = token {
        let (scheme, offered) = text(AUTHORIZATION).and_then(|value| value.split_once(' ')).unwrap_or_default();
        let is_right = scheme.eq_ignore_ascii_case("bearer") && token.matches(offered.trim());
        let message = "the admin token is missing or wrong";
        return if is_right { Ok(()) } else { Err(ApiError(StatusCode::UNAUTHORIZED, message.into())) };
    }
    // A browser on this machine also connects over loopback, on behalf of any page that it shows. Another site's page
    // can be recognised by its Origin, or by its Host if the site has pointed its own DNS name at this machine.
    let host = text(HOST).unwrap_or_default();
    let is_own_page = text(ORIGIN).is_none_or(|origin| origin.eq_ignore_ascii_case(&format!("http://{host}")));
    let is_local = is_loopback(local.ip()) && is_loopback(peer.ip()) && names_loopback(host);
    let message = "with no admin token set, the controls work only on localhost, and never from another site's page";
    if is_local && is_own_page { Ok(()) } else { Err(ApiError(StatusCode::FORBIDDEN, message.into())) }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(is_loopback)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_token_both_ends_must_be_loopback() {
        let headers = HeaderMap::from_iter([(HOST, "localhost:8481".parse().unwrap())]);
        let check = |local: &str, peer: &str| {
            check(None, local.parse().unwrap(), peer.parse().unwrap(), &headers).map_err(|error| error.0)
        };
        assert_eq!(check("127.0.0.1:8481", "127.0.0.6:5000"), Ok(()));
        assert_eq!(check("[::ffff:127.0.0.1]:8481", "[::1]:5000"), Ok(()));
        // A service mesh's proxy connects from loopback to the pod's address, on behalf of anyone.
        assert_eq!(check("192.0.2.1:8481", "127.0.0.6:5000"), Err(StatusCode::FORBIDDEN));
        assert_eq!(check("127.0.0.1:8481", "192.0.2.1:5000"), Err(StatusCode::FORBIDDEN));
    }
}
