//! Judges from a header's name whether it can identify a payment.
//!
//! Names are compared word by word, so `X-Mandate-Id` has nothing to do with `Date`. Every name here is in lower case.

const CREDENTIALS: &str = "accesskey access-key apikey api-key auth bearer cookie credential jwt passw privatekey \
                           private-key secret session signature subscriptionkey subscription-key token";
const ON_EVERY_CALL: &str = "accept account agent apikey api-key auth cookie date host secret signature token \
                             traceparent tracestate version";
/// Ordinary words end in these, as "mandate" and "conversion" do, so they count only after one of [`PREFIXES`].
const COMMON_ENDINGS: &str = "agent date host version";
const PREFIXES: &str = "x amz api app client forwarded ms protocol req request sdk server service user";
/// These may follow a word with no hyphen, as in `SessionId` and `Authorization`.
const SUFFIXES: &str = "s d n z id key code data hash header info name number string time type user value ord \
                        enticate entication orisation orization";
const PAYMENTS: &str = "cart charge checkout invoice mandate order payment payout pre refund transaction transfer";

/// Returns whether the header holds a credential, which must never be stored or shown.
pub fn is_credential(name: &str) -> bool {
    let name = name.replace('_', "-");
    !identifies_a_payment(&name) && CREDENTIALS.split(' ').any(|word| has_word(&name, word))
}

/// Returns whether calls with no idempotency key carry the header too, so that it can't tell payments apart.
pub fn is_on_every_call(name: &str) -> bool {
    let describes_body = name.starts_with("content-") || name.contains("-content-");
    !identifies_a_payment(name) && (describes_body || ON_EVERY_CALL.split(' ').any(|word| has_word(name, word)))
}

/// Recognises names such as `X-Idempotency-Token`, `Checkout-Session-Id` and `Host-Transaction-Id`.
fn identifies_a_payment(name: &str) -> bool {
    let letters = name.replace(['-', '_'], "");
    let subject = strip_any_suffix(&letters, "id number ref reference");
    let subject =
        subject.map(|rest| strip_any_suffix(rest, "session auth authorisation authorization").unwrap_or(rest));
    letters.contains("idempot") || subject.is_some_and(|subject| strip_any_suffix(subject, PAYMENTS).is_some())
}

fn strip_any_suffix<'a>(text: &'a str, words: &str) -> Option<&'a str> {
    words.split(' ').find_map(|word| text.strip_suffix(word))
}

fn has_word(name: &str, word: &str) -> bool {
    let is_separator = |letter: char| !letter.is_ascii_alphabetic();
    let is_among = |words: &str, part: &str| part.is_empty() || words.split(' ').any(|other| other == part);
    name.match_indices(word).any(|(start, _)| {
        let prefix = name[..start].rsplit(is_separator).next().unwrap_or_default();
        let suffix = name[start + word.len()..].split(is_separator).next().unwrap_or_default();
        is_among(SUFFIXES, suffix) && (is_among(PREFIXES, prefix) || !is_among(COMMON_ENDINGS, word))
    })
}
