//! What a payment service sends, and how often.

use bytes::Bytes;
use fastrand::Rng;
use hyper::{Method, Request};
use test_kit::grpc;

use crate::Result;
use crate::caller::Version;

/// This header tells the gateway what to respond with: the status, the size, and the number of pieces.
pub const ANSWER: &str = "x-answer";
/// This value in place of a status tells the gateway to break off without a response.
pub const BREAK_OFF: u16 = 0;
pub const GRPC: &str = "application/grpc";

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const OUT_OF_SERVICE: &str = "/v1/payouts";

/// A kind of call has a weight, a method, a path and a content type. Most POSTs get a key, and `{id}` is new each time.
type Kind = (u32, Method, &'static str, &'static str);

const REST: &[Kind] = &[
    (30, Method::POST, "/v1/payment_intents", FORM),
    (10, Method::POST, "/v1/payment_intents/{id}/capture", FORM),
    (4, Method::POST, "/v1/refunds", JSON),
    (14, Method::POST, "/v1/customers", JSON),
    (10, Method::GET, "/v1/payment_intents/{id}", JSON),
    (3, Method::GET, "/v1/events?limit=20&starting_after={id}", JSON),
    (20, Method::POST, "/bank/transfers", JSON),
    (5, Method::GET, "/bank/transfers/{id}", JSON),
    (4, Method::POST, OUT_OF_SERVICE, JSON),
];
const RPC: &[Kind] = &[
    (60, Method::POST, "/risk.v1.Scoring/Score", GRPC),
    (30, Method::POST, "/ledger.v1.Ledger/Post", GRPC),
    (10, Method::POST, "/ledger.v1.Ledger/Watch", GRPC),
];
const STATUSES: &[(u32, u16)] =
    &[(800, 200), (110, 201), (60, 402), (15, 400), (5, 404), (4, 500), (4, 503), (2, BREAK_OFF)];
/// Each entry is a weight and the largest size of a body, in bytes.
const SIZES: &[(u32, usize)] = &[(500, 700), (400, 2_500), (90, 9_000), (8, 50_000), (2, 200_000)];

pub struct Call {
    pub request: Request<()>,
    pub body: Bytes,
    /// The caller should get this status.
    pub status: u16,
}

impl Call {
    pub fn random(dice: &mut Rng, version: Version) -> Result<Self> {
        let kinds = if version == Version::Http2 && dice.u8(..10) < 6 { RPC } else { REST };
        let (_, method, template, content_type) = pick(dice, kinds, |kind| kind.0);
        let is_grpc = *content_type == GRPC;
        let status = match *template {
            OUT_OF_SERVICE => 503,
            _ if is_grpc => 200,
            _ => pick(dice, STATUSES, |status| status.0).1,
        };
        let pieces = if template.ends_with("/Watch") || dice.u8(..20) == 0 { dice.u8(2..6) } else { 1 };
        let path = template.replace("{id}", &format!("pi_{:x}", dice.u64(..)));
        let mut request = Request::builder()
            .method(method)
            .header("user-agent", "checkout/4.2 (linux)")
            .header("authorization", "Bearer sk_test_not_a_real_key_for_training")
            .header(ANSWER, format!("{status} {} {pieces}", size(dice)));
        request = match version {
            Version::Http1 => request.uri(path).header("host", "127.0.0.1:8480"),
            Version::Http2 => request.uri(format!("http://127.0.0.1:8480{path}")),
        };
        if dice.bool() {
            request = request.header("traceparent", format!("00-{:032x}-{:016x}-01", dice.u128(1..), dice.u64(1..)));
        }
        let mut body = Bytes::new();
        if method == Method::POST {
            body = document(size(dice) / 2, is_grpc);
            request = request.header("content-type", *content_type);
            if dice.u8(..20) > 0 {
                request = request.header("idempotency-key", format!("order-{:032x}", dice.u128(..)));
            }
        }
        request = if is_grpc {
            request.header("te", "trailers").header("grpc-timeout", "50S")
        } else {
            request.header("accept", JSON).header("accept-encoding", "gzip, deflate")
        };
        let status = if status == BREAK_OFF { 504 } else { status };
        Ok(Self { request: request.body(())?, body, status })
    }
}

/// Returns a JSON document of about `size` bytes. With `is_grpc`, the document is framed as a gRPC message.
pub fn document(size: usize, is_grpc: bool) -> Bytes {
    let item = r#"{"sku":"A-1001","quantity":2,"amount":1250},"#;
    let json = format!(r#"{{"items":[{}null],"reference":"order-{size}"}}"#, item.repeat(size / item.len()));
    if is_grpc { grpc::framed(json).into() } else { json.into() }
}

fn size(dice: &mut Rng) -> usize {
    let most = pick(dice, SIZES, |size| size.0).1;
    dice.usize(most / 4..most)
}

fn pick<'a, T>(dice: &mut Rng, choices: &'a [T], weight: impl Fn(&T) -> u32) -> &'a T {
    let drawn = dice.u32(..choices.iter().map(&weight).sum::<u32>());
    let mut sum = 0;
    let passed = choices.iter().take_while(|choice| {
        sum += weight(choice);
        sum <= drawn
    });
    &choices[passed.count()]
}
