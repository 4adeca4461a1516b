//! Recognises values that must not be kept or logged.
//!
//! A reference or a tenant is whatever the named field holds, and a gateway may make its request id from what the
//! caller sent. Any of them could therefore carry card data. Every check here takes time linear in the value's length.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;

/// Why a value must not be kept or logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sensitive {
    /// The value is an XML or JSON document, which may hold anything.
    Document,
    CardNumber,
}

const MAX_CARD_DIGITS: usize = 19;
/// A UUID and Pix's end-to-end id have digits that would pass for a card number now and then, so they are skipped.
/// In these shapes, `x` is a hex digit, `9` is a digit, and `a` is a letter or a digit.
const ID_SHAPES: [&[u8]; 2] = [b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx", b"E99999999999999999999aaaaaaaaaaa"];

/// These escapes of XML, JSON and forms can hide a document's punctuation or the spaces in a card number.
const ESCAPES: [(&str, &[&str]); 4] = [
    ("&", &["&amp;", "\\u0026"]),
    ("<", &["&lt;", "&#60;", "&#x3c;", "\\u003c"]),
    ("\"", &["&quot;", "&#34;", "&#x22;", "\\u0022", "\\\""]),
    (" ", &["+", "\\n", "\\r", "\\t", "\\ufeff"]),
];

/// Returns why this text must not be kept, or `None` if it is safe to keep.
pub fn find(text: &str) -> Option<Sensitive> {
    let once = unescape(text);
    let twice = unescape(&once);
    if is_document(&twice) {
        return Some(Sensitive::Document);
    }
    has_card_number_in_either(text, &twice).then_some(Sensitive::CardNumber)
}

/// Returns whether free text, which may quote markup, has a card number.
pub fn has_card_number(text: &str) -> bool {
    has_card_number_in_either(text, &unescape(&unescape(text)))
}

/// Searches both forms, because unescaping can also take digits away, as it would from "50%4242424242424242".
fn has_card_number_in_either(text: &str, unescaped: &str) -> bool {
    holds_card_number(text) || unescaped != text && holds_card_number(unescaped)
}

/// Undoes one layer of percent-encoding and of `ESCAPES`. The result is only fit for the checks in this file.
fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains(['%', '&', '\\', '+']) {
        return text.into();
    }
    let mut text = percent_decode_str(text).decode_utf8_lossy().to_ascii_lowercase();
    for (plain, escapes) in ESCAPES {
        for escape in escapes {
            text = text.replace(escape, plain);
        }
    }
    text.into()
}

/// Returns whether the text starts as XML or JSON does. An id in brackets, such as `[1234]` or `{GUID}`, does not.
fn is_document(text: &str) -> bool {
    // This skips spaces, quotes and a byte-order mark, even one that was decoded in the wrong character set.
    let text = text.trim_start_matches(|letter: char| !letter.is_ascii_alphanumeric() && !"<{[".contains(letter));
    let Some((opening, rest)) = text.split_at_checked(1) else { return false };
    match opening {
        "<" => ["<", "/>", "=\"", "='"].iter().any(|markup| rest.contains(markup)),
        "{" => rest.trim_start().starts_with(['"', '\'', '}']),
        "[" if rest.trim_start().starts_with(['"', '{', '[']) => true,
        "[" => rest.contains(',') && serde_json::from_str::<IgnoredAny>(text).is_ok(),
        // A closing tag shows a document that has other text before it.
        _ => rest.contains("</"),
    }
}

/// Returns whether a card number starts at any run of digits, or ends a run that is too long to be one itself.
///
/// The middle of a run is not searched, because most long ids have some stretch that passes for a card number.
fn holds_card_number(text: &str) -> bool {
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let digits = &rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()];
        let is_at_an_end =
            |length| is_card_number(&digits[..length]) || is_card_number(&digits[digits.len() - length..]);
        if let Some(shape) = ID_SHAPES.into_iter().find(|shape| starts_with_shape(rest, shape)) {
            rest = &rest[shape.len()..];
        } else if starts_with_card_number(rest) || digits.len() > MAX_CARD_DIGITS && (15..=16).any(is_at_an_end) {
            return true;
        } else {
            rest = &rest[digits.len().max(1)..];
        }
    }
    false
}

fn starts_with_shape(text: &[u8], shape: &[u8]) -> bool {
    let fits = |(byte, wanted): (&u8, &u8)| match wanted {
        b'x' => byte.is_ascii_hexdigit(),
        b'9' => byte.is_ascii_digit(),
        b'a' => byte.is_ascii_alphanumeric(),
        _ => byte.eq_ignore_ascii_case(wanted),
    };
    text.len() >= shape.len() && text.iter().zip(shape).all(fits)
}

/// Returns whether the first few groups of digits, which spaces or punctuation may separate, make up a card number.
fn starts_with_card_number(text: &[u8]) -> bool {
    let mut digits = [0; MAX_CARD_DIGITS];
    let mut count = 0;
    for (index, &byte) in text.iter().enumerate() {
        if byte.is_ascii_digit() && count < MAX_CARD_DIGITS {
            digits[count] = byte;
            count += 1;
            let ends_group = !text.get(index + 1).is_some_and(u8::is_ascii_digit);
            if ends_group && is_card_number(&digits[..count]) {
                return true;
            }
        } else if count == 0 || !b" -._\xc2\xa0".contains(&byte) {
            break;
        }
    }
    false
}

/// Returns whether these ASCII digits have an issuer's prefix and length, and a valid Luhn digit (ISO/IEC 7812).
fn is_card_number(digits: &[u8]) -> bool {
    if digits.len() < 13 {
        return false;
    }
    let prefix = digits.iter().take(4).fold(0, |prefix, digit| prefix * 10 + u32::from(digit - b'0'));
    let is_issued = match (prefix, digits.len()) {
        (4000..=4999, 13 | 16 | 19) => true,                                      // Visa
        (2221..=2720 | 5100..=5599, 16) => true,                                  // Mastercard
        (3400..=3499 | 3700..=3799, 15) => true,                                  // American Express
        (3000..=3059 | 3095 | 3600..=3699 | 3800..=3999, 14 | 16 | 19) => true,   // Diners Club, Hipercard
        (5018 | 5020 | 5038 | 5893 | 6304 | 6759 | 6761..=6763, 13..=19) => true, // Maestro
        (2200..=2205 | 3528..=3589 | 5000..=5099, 16..=19) => true,               // Mir, JCB, Elo, Verve
        (5600..=6999 | 8100..=8171, 16..=19) => true,                             // Discover, UnionPay, RuPay
        (8600 | 9704 | 9792 | 9860, 16) => true,                                  // Uzcard, Napas, Troy, Humo
        _ => false,
    };
    let from_the_right = digits.iter().rev().map(|digit| u32::from(digit - b'0')).enumerate();
    let terms = from_the_right.map(|(index, digit)| if index % 2 == 0 { digit } else { digit * 2 % 10 + digit / 5 });
    is_issued && terms.sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_document_is_found_however_it_is_escaped() {
        let documents = [
            "\u{feff} <?xml version='1.0'?>",
            "ï»¿<a/>",
            "&amp;lt;a&amp;gt;1&amp;lt;/a&amp;gt;",
            "%253Ca%253E1%253C%252Fa%253E",
            r"\u003Ca\u003E1\u003C/a\u003E",
            "%7B+%22cvv%22%3A1%7D",
            r#""{\n \"cvv\": 1}""#,
            "{&quot;cvv&quot;:1}",
            "\n[{\"cvv\": 1",
            "[12, 123]",
            "xml=<a><cvv>123</cvv></a>",
        ];
        for document in documents {
            assert_eq!(find(document), Some(Sensitive::Document), "{document}");
        }
    }

    #[test]
    fn a_card_number_is_found_anywhere_and_in_any_grouping() {
        let cards = ["4222222222222", "30569309025904", "3782 822463 10005", "2223-0031-2200-3222", "6200000000000005"];
        for card in cards {
            for (before, after) in [("", ""), ("order-17-", "-2"), ("pan", " 12 30"), ("%22", "%22"), ("50%", "")] {
                let text = format!("{before}{card}{after}");
                assert_eq!(find(&text), Some(Sensitive::CardNumber), "{text}");
            }
        }
        for text in
            ["4242%204242+4242%204242", "4242.4242_4242\u{a0}4242", "42424242424242421230", "12345555555555554444"]
        {
            assert_eq!(find(text), Some(Sensitive::CardNumber), "{text}");
        }
    }

    #[test]
    fn ordinary_ids_pass() {
        let bracketed = [
            "[1234]",
            "[A,B] 7",
            "E60701190202702031116kXy7AbCdEfG",
            "<17@shop.example>",
            "{550E8400-E29B-41D4-A716-446655440000}",
            "",
        ];
        let numbers =
            ["4242424242424241", "8815329842815468", "424242424242424", "42424242-4242-4242-a716-446655440000"];
        for id in bracketed.into_iter().chain(numbers) {
            assert_eq!(find(id), None, "{id}");
        }
    }

    #[test]
    fn few_random_numbers_are_taken_for_cards() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 13..=32 {
            let ids = (0..5000).map(|_| (0..length).map(|_| random.digit(10)).collect::<String>());
            let dropped = ids.filter(|id| find(id).is_some()).count();
            assert!(dropped < if length <= MAX_CARD_DIGITS { 250 } else { 500 }, "{dropped} of {length} digits");
        }
    }

    /// Quadratic time would take hours at this length.
    #[test]
    fn a_mebibyte_takes_linear_time() {
        for unit in ["1", "1 ", " ", "%25", "[1,", "a-"] {
            let started = Instant::now();
            assert_eq!(find(&unit.repeat((1 << 20) / unit.len())), None, "{unit}");
            assert!(started.elapsed() < Duration::from_secs(60), "{unit}");
        }
    }
}
