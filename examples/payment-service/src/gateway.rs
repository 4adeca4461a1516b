//! Charges an order through breakerd, and decides what the reply means.

use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use rdkafka::Message;
use serde_json::{Value, json};
use tracing::warn;
use ureq::http::{HeaderValue, Response, Uri};
use ureq::{Agent, RequestBuilder};

use crate::order::{Order, Verdict};
use crate::search::{self, Charge};

/// Longer than the route's `timeout`, so that breakerd's verdict arrives first.
const TIMEOUT: Duration = Duration::from_secs(30);
/// breakerd waits 10 s for the handler, which may have to search first.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(8);
/// Stripe's search can be this far behind in an outage.
const LONGEST_SEARCH_LAG: Duration = Duration::from_secs(60 * 60);
const DEFAULT_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
/// Stripe's error types and codes that an earlier charge can cause. They come as declines or as validation errors.
const MAY_BE_PAID: [&str; 7] = [
    "charge_already_captured",
    "duplicate_transaction",
    "idempotency_error",
    "idempotency_key_in_use",
    "resource_already_exists",
    "token_already_used",
    "token_in_use",
];

#[derive(Clone, clap::Args)]
#[group(id = "gateway")]
pub struct Settings {
    /// Where breakerd takes calls
    #[arg(long, env = "SIDECAR_URL", default_value = "http://127.0.0.1:8480", value_parser = base_url)]
    sidecar_url: String,
    /// The value of the Authorization header, for a gateway that needs one
    #[arg(long, env = "GATEWAY_AUTHORIZATION", hide_env_values = true)]
    gateway_authorization: Option<HeaderValue>,
    /// For how many seconds the gateway is sure to remember an idempotency key
    #[arg(long, env = "KEY_LIFETIME_SECONDS", default_value_t = 23 * 60 * 60)]
    key_lifetime_seconds: u64,
}

pub fn base_url(text: &str) -> Result<String> {
    ensure!(text.parse::<Uri>()?.scheme_str() == Some("http"), "expected an address such as http://127.0.0.1:8480");
    Ok(text.trim_end_matches('/').into())
}

pub fn agent() -> Agent {
    Agent::config_builder()
        .http_status_as_error(false)
        .timeout_global(Some(TIMEOUT))
        .max_redirects(0)
        .proxy(None)
        // A new connection costs little on loopback, and its refusal proves that nothing was sent. A dead pooled one doesn't.
        .max_idle_connections(0)
        .build()
        .into()
}

#[derive(Clone)]
pub struct Gateway {
    agent: Agent,
    settings: Settings,
}

impl Gateway {
    pub fn new(settings: Settings) -> Self {
        Self { agent: agent(), settings }
    }

    pub fn authorize(&self, message: &impl Message) -> Verdict {
        let Some(order) = message.payload().and_then(Order::parse) else {
            return Verdict::Rejected { reason: "malformed_order".into() };
        };
        // Any message may be a redelivery of one that was charged. Only the key makes sending it safe.
        if self.may_have_forgotten_key(message) {
            return self.look_up(&order).unwrap_or(Verdict::Unknown { reason: "key_expired".into() });
        }
        match self.charge(&order) {
            // The first answer was lost here, as in a crash. breakerd has no doubt, so it won't ask the handler.
            Ok(reply) if repeats_a_decided_charge(&reply) => self.look_up(&order).unwrap_or_else(|| {
                if age(message).is_some_and(|age| age < LONGEST_SEARCH_LAG) {
                    Verdict::Later { reason: "not_found_yet".into(), wait: DEFAULT_WAIT }
                } else {
                    judge(&reply)
                }
            }),
            Ok(reply) => judge(&reply),
            Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                Verdict::Later { reason: "sidecar_down".into(), wait: DEFAULT_WAIT }
            }
            Err(error) => Verdict::Unknown { reason: format!("no_reply: {error}") },
        }
    }

    pub fn may_have_forgotten_key(&self, message: &impl Message) -> bool {
        age(message).is_none_or(|age| age >= Duration::from_secs(self.settings.key_lifetime_seconds))
    }

    /// Returns the order's charge or decline. `None` proves little, because the gateway's search can lag.
    pub fn search(&self, order_id: &str) -> Result<Option<Charge>> {
        let url = format!("{}/v1/charges/search", self.settings.sidecar_url);
        let request = self.with_credentials(self.agent.get(url)).query("query", search::query(order_id));
        let mut reply = request.config().timeout_global(Some(SEARCH_TIMEOUT)).build().call()?;
        ensure!(reply.status() == 200, "the gateway's search answered {}", reply.status());
        search::only_charge(&reply.body_mut().read_to_vec()?, order_id)
    }

    /// Returns a verdict only if the search finds the order.
    fn look_up(&self, order: &Order) -> Option<Verdict> {
        let found = self.search(&order.order_id).inspect_err(|error| warn!(%error, "could not look the order up"));
        Some(found.ok()??.verdict_on(order))
    }

    fn with_credentials<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.settings.gateway_authorization {
            Some(credentials) => request.header("Authorization", credentials),
            None => request,
        }
    }

    fn charge(&self, order: &Order) -> Result<Response<Value>, ureq::Error> {
        let url = format!("{}/v1/charges", self.settings.sidecar_url);
        let request = self.with_credentials(self.agent.post(url)).header("Idempotency-Key", &order.order_id);
        let charge = json!({
            "amount": order.amount_cents,
            "currency": order.currency,
            "source": order.source,
            "order_id": order.order_id,
        });
        let (head, mut body) = request.content_type("application/json").send(charge.to_string())?.into_parts();
        Ok(Response::from_parts(head, serde_json::from_slice(&body.read_to_vec()?).unwrap_or_default()))
    }
}

/// Dead letters keep their order's timestamp, so no try came before it.
fn age(message: &impl Message) -> Option<Duration> {
    let placed = Duration::from_millis(message.timestamp().to_millis()?.try_into().ok()?);
    Some(SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(placed))
}

/// Says whether breakerd refused this as the `duplicate` of a write that the gateway has approved or declined.
fn repeats_a_decided_charge(reply: &Response<Value>) -> bool {
    let first = &reply.body()["first"];
    let is_duplicate = reply.headers().get("breakerd-error").is_some_and(|error| error == "duplicate");
    // A write that was resolved may have no status, or that of its failure.
    let was_refused = first["status"].as_u64().is_some_and(|status| matches!(status, 400 | 401 | 403..=499));
    is_duplicate && first["state"] == "answered" && !was_refused
}

/// Whatever isn't certain is `Unknown`.
fn judge(reply: &Response<Value>) -> Verdict {
    let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
    let (status, body) = (reply.status().as_u16(), reply.body());
    let reason = header("breakerd-error").map_or_else(|| format!("gateway_{status}"), String::from);
    let wait = header("retry-after").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    let wait = wait.unwrap_or_default().clamp(DEFAULT_WAIT, LONGEST_WAIT);
    let error = &body["error"];
    let mut codes = ["type", "code", "decline_code"].into_iter().filter_map(|field| error[field].as_str());
    let may_be_paid = codes.any(|code| MAY_BE_PAID.contains(&code));

    match (header("breakerd-delivery"), status) {
        (Some("not_sent"), 408 | 503) => Verdict::Later { reason, wait },
        (Some("not_sent"), _) => Verdict::Rejected { reason },
        // This takes in `duplicate`, and `sent_before` and `key_unchecked`, which are 503s just as `circuit_open` is.
        (Some(_), _) => Verdict::Unknown { reason },

        // From here on the gateway itself has answered.
        (None, 200..=299) => match body["id"].as_str() {
            Some(charge) if body["status"] == "succeeded" => Verdict::Approved { charge: Some(charge.into()) },
            _ => Verdict::Unknown { reason },
        },
        (None, _) if may_be_paid => Verdict::Unknown { reason },
        (None, 402) if error["type"] == "card_error" => {
            Verdict::Declined { reason: error["code"].as_str().unwrap_or("card_error").into() }
        }
        (None, 429) => Verdict::Later { reason, wait },
        // Not every 4xx: 408, 409, 423 and 424, for example, can follow a charge.
        (None, 400..=405 | 413 | 415 | 422) => Verdict::Rejected { reason },
        (None, _) => Verdict::Unknown { reason },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(status: u16, headers: &[(&str, &str)], body: Value) -> Verdict {
        let reply =
            headers.iter().fold(Response::builder().status(status), |reply, &(name, to)| reply.header(name, to));
        judge(&reply.body(body).expect("a valid reply"))
    }

    #[test]
    fn breakerds_errors_go_by_their_delivery_and_by_whether_time_can_fix_them() {
        let later: fn(_) -> _ = |reason| Verdict::Later { reason, wait: Duration::from_secs(7) };
        let rejected = |reason| Verdict::Rejected { reason };
        let unknown = |reason| Verdict::Unknown { reason };
        let errors = [
            ("circuit_open", 503, "not_sent", later),
            ("connect_failed", 503, "not_sent", later),
            ("overloaded", 503, "not_sent", later),
            ("rate_limited", 503, "not_sent", later),
            ("upload_timeout", 408, "not_sent", later),
            ("bad_request", 400, "not_sent", rejected),
            ("body_too_large", 413, "not_sent", rejected),
            ("no_route", 501, "not_sent", rejected),
            ("timeout", 504, "unknown", unknown),
            ("connection_lost", 504, "unknown", unknown),
            ("bad_response", 504, "unknown", unknown),
            ("sent_before", 503, "unknown", unknown),
            ("key_unchecked", 503, "unknown", unknown),
            ("duplicate", 409, "unknown", unknown),
        ];
        for (code, status, delivery, expected) in errors {
            let headers = [("breakerd-error", code), ("breakerd-delivery", delivery), ("retry-after", "7")];
            assert_eq!(verdict(status, &headers, Value::Null), expected(code.into()));
        }
    }

    #[test]
    fn only_a_card_error_that_answers_the_first_attempt_is_a_decline() {
        let declined = json!({"error": {"type": "card_error", "code": "expired_card"}});
        assert_eq!(verdict(402, &[], declined.clone()), Verdict::Declined { reason: "expired_card".into() });
        assert!(matches!(verdict(402, &[("breakerd-delivery", "unknown")], declined), Verdict::Unknown { .. }));
        for status in [400, 401, 402, 403, 404, 422] {
            assert_eq!(verdict(status, &[], Value::Null), Verdict::Rejected { reason: format!("gateway_{status}") });
        }
    }

    #[test]
    fn an_answer_that_settles_nothing_is_unknown() {
        for status in [200, 302, 408, 409, 423, 424, 499, 500, 501, 503] {
            assert_eq!(verdict(status, &[], Value::Null), Verdict::Unknown { reason: format!("gateway_{status}") });
        }
        assert!(matches!(verdict(200, &[], json!({"id": "ch_1", "status": "pending"})), Verdict::Unknown { .. }));
    }

    #[test]
    fn a_refusal_that_an_earlier_charge_can_cause_is_unknown() {
        let refusals = [
            (400, json!({"type": "idempotency_error"})),
            (429, json!({"type": "idempotency_error"})),
            (400, json!({"type": "invalid_request_error", "code": "idempotency_key_in_use"})),
            (400, json!({"type": "invalid_request_error", "code": "token_already_used"})),
            (400, json!({"type": "invalid_request_error", "code": "token_in_use"})),
            (402, json!({"type": "card_error", "code": "card_declined", "decline_code": "duplicate_transaction"})),
        ];
        for (status, error) in refusals {
            let expected = Verdict::Unknown { reason: format!("gateway_{status}") };
            assert_eq!(verdict(status, &[], json!({"error": error})), expected, "{error}");
        }
    }

    #[test]
    fn a_rate_limit_is_waited_out_for_a_second_at_least_and_a_day_at_most() {
        for (retry_after, seconds) in [("3", 3), ("0", 1), ("soon", 1), ("18446744073709551615", 86_400)] {
            let expected = Verdict::Later { reason: "gateway_429".into(), wait: Duration::from_secs(seconds) };
            assert_eq!(verdict(429, &[("retry-after", retry_after)], Value::Null), expected);
        }
    }
}
