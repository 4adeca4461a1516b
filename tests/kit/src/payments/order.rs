//! What a caller asks the gateway to do. Every call that repeats an order sends the same method, path and key.

use fastrand::Rng;

use super::routes::RESEND_HEADER;
use super::{GatewayKind, LARGEST_BODY, Ledger, ROUTES, Route, body, draw};
use crate::{chunk, request};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
    Grpc,
}

/// How an order differs from the original order whose key it shares. The gateway takes each for a payment of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Original,
    /// The order is a void, and the original is a capture.
    Path,
    Method,
    Authorization,
    ApiKey,
    Tenant,
}

impl Variant {
    pub const OTHERS: [Self; 5] = [Self::Path, Self::Method, Self::Authorization, Self::ApiKey, Self::Tenant];
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum KeyHeader {
    Absent,
    /// The header is sent with an empty value, which is no key.
    Empty,
    Named(&'static str),
}

/// One operation, such as the capture of one payment with one merchant's credentials.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub protocol: Protocol,
    pub gateway: GatewayKind,
    pub route: &'static Route,
    /// The key and the path are made from this number, which an original order shares with its variants.
    pub(super) payment: usize,
    pub(super) variant: Variant,
    method: &'static str,
    key_header: KeyHeader,
    /// This is the length of the request's body.
    pub length: usize,
    /// The request doesn't announce its length.
    pub is_chunked: bool,
}

impl Order {
    /// Draws a read or a write for any gateway, in any protocol that the gateway's callers speak.
    pub fn draw(ledger: &Ledger, dice: &mut Rng) -> Self {
        let gateway = dice.choice(GatewayKind::ALL).unwrap();
        let protocol = *dice.choice(gateway.protocols()).unwrap();
        let mut order = Self { protocol, ..Self::charge(ledger, gateway, Self::draw_route(dice)) };
        if protocol != Protocol::Grpc {
            order.method = dice.choice(["GET", "GET", "POST", "POST", "POST", "PUT", "PATCH", "DELETE"]).unwrap();
        }
        order.key_header = match dice.u32(..20) {
            // This header has a key too, but no route opts in to resends with it.
            0..2 => KeyHeader::Named("PayPal-Request-Id"),
            // A route that refuses repeats would turn away a write with no key.
            _ if order.route.refuses_repeats => order.key_header,
            2 => KeyHeader::Empty,
            3..6 => KeyHeader::Absent,
            _ => order.key_header,
        };
        order.length = match dice.u32(..100) {
            _ if !order.is_write() => 0,
            0..25 => 0,
            25..28 => dice.usize(..LARGEST_BODY),
            _ => dice.usize(..1000),
        };
        order.is_chunked = order.length > 0 && dice.u32(..5) == 0;
        order
    }

    pub fn draw_route(dice: &mut Rng) -> &'static Route {
        draw(ROUTES.iter().map(|route| (route, route.share)), dice).expect("the routes' shares add up to a thousand")
    }

    /// Returns a new POST over HTTP/1.1, with a new key and no body.
    pub fn charge(ledger: &Ledger, gateway: GatewayKind, route: &'static Route) -> Self {
        Self {
            protocol: Protocol::Http1,
            gateway,
            route,
            payment: ledger.next_payment(),
            variant: Variant::Original,
            method: "POST",
            key_header: KeyHeader::Named(RESEND_HEADER),
            length: 0,
            is_chunked: false,
        }
    }

    /// Draws another operation with the same key.
    pub(super) fn draw_variant(self, dice: &mut Rng) -> Self {
        let variant = match dice.choice(Variant::OTHERS).unwrap() {
            _ if self.route.has_tenants && dice.u32(..3) == 0 => Variant::Tenant,
            Variant::Tenant => Variant::Path,
            Variant::Method if self.protocol == Protocol::Grpc => Variant::Path,
            variant => variant,
        };
        Self { variant, ..self }
    }

    pub fn is_write(&self) -> bool {
        self.method != "GET"
    }

    pub(super) fn has_key(&self) -> bool {
        matches!(self.key_header, KeyHeader::Named(_))
    }

    /// Returns whether breakerd may send one call of this order to the gateway more than once.
    pub(super) fn may_be_resent(&self) -> bool {
        !self.is_write() || self.route.resends && self.key_header == KeyHeader::Named(RESEND_HEADER)
    }

    /// Returns the order's `reference`, by which the audit finds it on the list of doubts.
    pub(super) fn reference(&self) -> String {
        format!("{}-{:?}", self.payment, self.variant)
    }

    /// Returns the method and the target, as in `"POST /http/marks/7/capture"`.
    pub fn start(&self) -> String {
        let method = match (self.variant, self.method) {
            (Variant::Method, "POST") => "PUT",
            (Variant::Method, _) => "POST",
            (_, method) => method,
        };
        let action = if self.variant == Variant::Path { "void" } else { "capture" };
        format!("{method} /{}/{}/{}/{action}", self.gateway, self.route.name, self.payment)
    }

    /// Returns the header lines of one call, except those that frame its body.
    pub fn headers(&self, call: usize) -> Vec<String> {
        let account = |variant| if self.variant == variant { "second" } else { "first" };
        let mut lines = vec![
            format!("Call: {call}"),
            format!("Order: {}", self.reference()),
            format!("Authorization: Bearer {}", account(Variant::Authorization)),
            format!("X-API-Key: {}", account(Variant::ApiKey)),
            format!("Merchant: {}", account(Variant::Tenant)),
        ];
        match self.key_header {
            KeyHeader::Absent => {}
            KeyHeader::Empty => lines.push(format!("{RESEND_HEADER}: ")),
            KeyHeader::Named(name) => lines.push(format!("{name}: key-{}", self.payment)),
        }
        lines
    }

    /// Returns the bytes of one call in HTTP/1.1, with the `extra` header lines.
    pub fn http1_request(&self, call: usize, extra: &[&str]) -> Vec<u8> {
        let lines = self.headers(call);
        let mut headers: Vec<_> = lines.iter().map(String::as_str).chain(extra.iter().copied()).collect();
        let content = body(call, self.length);
        if !self.is_chunked {
            return request(&self.start(), &headers, content);
        }
        headers.push("Transfer-Encoding: chunked");
        [request(&self.start(), &headers, ""), chunk(content), chunk("")].concat()
    }
}
