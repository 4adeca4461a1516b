//! A gateway may make its request id from what the caller sent, so an id is checked before it is kept.

/// Why a value must not be kept or logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sensitive {
    /// It is an XML or JSON document, which may hold anything.
    Document,
    CardNumber,
}

/// Returns why this text must not be kept, if it mustn't.
pub fn find(text: &str) -> Option<Sensitive> {
    let is_document = text.trim_start().starts_with(['<', '{', '[']);
    if is_document { Some(Sensitive::Document) } else { is_in(text).then_some(Sensitive::CardNumber) }
}

/// Whether a run of digits in it, or the whole of it but for spaces and dashes, could be a card's number.
fn is_in(text: &str) -> bool {
    let bytes = text.as_bytes();
    bytes.split(|byte| !byte.is_ascii_digit()).any(is_card_number) || is_card_number(bytes)
}

/// By its length, its first digit and its check digit (ISO/IEC 7812).
fn is_card_number(text: &[u8]) -> bool {
    if text.len() < 13 || !matches!(text[0], b'2'..=b'6') {
        return false;
    }
    let (mut count, mut sum) = (0, 0);
    for byte in text.iter().rev().filter(|byte| !b" -".contains(byte)) {
        let Some(digit) = char::from(*byte).to_digit(10) else { return false };
        sum += if count % 2 == 0 { digit } else { digit * 2 % 10 + digit / 5 };
        count += 1;
    }
    (13..=19).contains(&count) && sum % 10 == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_cards_and_leaves_gateways_ids() {
        for id in ["4242424242424242", "order-5555555555554444-2", "3782 822463 10005", "4000-0566-5566-5556"] {
            assert!(is_in(id), "{id}");
        }
        for id in ["req_Xy12", "4242424242424241", "8815329842815468", "550e8400-e29b-41d4-a716-446655440000", ""] {
            assert!(!is_in(id), "{id}");
        }
    }
}
