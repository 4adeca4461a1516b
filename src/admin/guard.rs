//! Who may use the controls.

use std::net::{IpAddr, SocketAddr};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};

use super::refusal;
use crate::config::Token;

/// The two ends of a connection to the admin port.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    WrongToken,
    NotLocal,
}

pub fn check(token: Option<&Token>, ends: Ends, headers: &HeaderMap) -> Result<(), Denial> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if let Some(token) = token {
        let (scheme, offered) = text(AUTHORIZATION).and_then(|value| value.split_once(' ')).unwrap_or_default();
        let is_right = scheme.eq_ignore_ascii_case("bearer") && token.matches(offered.trim());
        return is_right.then_some(()).ok_or(Denial::WrongToken);
    }
    // A browser on this machine also connects over loopback, on behalf of any page that it shows. The page gives
    // itself away by its Origin, or by the Host if it has pointed its own name here.
    let host = text(HOST).unwrap_or_default();
    let is_own_page = text(ORIGIN).is_none_or(|origin| origin.eq_ignore_ascii_case(&format!("http://{host}")));
    let is_local = is_loopback(ends.local.ip()) && is_loopback(ends.peer.ip()) && names_loopback(host);
    (is_local && is_own_page).then_some(()).ok_or(Denial::NotLocal)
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

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        match self {
            Self::WrongToken => {
                let refusal = refusal(StatusCode::UNAUTHORIZED, "the admin token is missing or wrong");
                ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
            }
            Self::NotLocal => refusal(
                StatusCode::FORBIDDEN,
                "with no admin token set, the controls work only on localhost, and never from another site's page",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_token_both_ends_must_be_loopback() {
        let headers = HeaderMap::from_iter([(HOST, "localhost:8481".parse().unwrap())]);
        let check = |local: &str, peer: &str| {
            check(None, Ends { local: local.parse().unwrap(), peer: peer.parse().unwrap() }, &headers)
        };
        assert_eq!(check("127.0.0.1:8481", "127.0.0.6:5000"), Ok(()));
        assert_eq!(check("[::ffff:127.0.0.1]:8481", "[::1]:5000"), Ok(()));
        // A service mesh's proxy connects from loopback to the pod's address, on behalf of anyone.
        assert_eq!(check("192.0.2.1:8481", "127.0.0.6:5000"), Err(Denial::NotLocal));
        assert_eq!(check("127.0.0.1:8481", "192.0.2.1:5000"), Err(Denial::NotLocal));
    }
}
