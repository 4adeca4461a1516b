//! Reads a search by reference and answers it, in the form that each API has for that.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::dialect::Dialect;
use super::entry::Entry;
use super::params::Params;
use super::refusal::Refusal;

const MAX_LIMIT: usize = 100;

pub struct Search {
    /// This is the API whose payments are searched. The plain look-up has none, and finds those of every API.
    pub dialect: Option<Dialect>,
    pub reference: Box<str>,
    pub page: Page,
}

#[derive(Clone, Copy)]
pub struct Page {
    pub offset: usize,
    pub limit: usize,
}

impl Search {
    pub fn parse(dialect: Option<Dialect>, params: &Params) -> Result<Self, Refusal> {
        let (reference, page) = match dialect {
            None => (params.required("order_id")?, Page::parse(params, "offset", MAX_LIMIT)?),
            Some(Dialect::MercadoPago) => (params.required("external_reference")?, Page::parse(params, "offset", 30)?),
            Some(Dialect::Charges | Dialect::Intents) => {
                let rule = "must be metadata['order_id']:'REF', which is the one search that the simulator knows";
                let reference = params.get("query").and_then(reference_in_query);
                let reference = reference.ok_or_else(|| Refusal::param("query", "parameter_invalid", rule))?;
                (reference.into(), Page::parse(params, "page", 10)?)
            }
        };
        Ok(Self { dialect, reference, page })
    }

    /// Returns whether the search finds an entry whose reference equals its own in all but case.
    ///
    /// Stripe's search ignores case, so a handler has to compare each result's reference itself.
    pub fn finds(&self, entry: &Entry) -> bool {
        let ignores_case = matches!(self.dialect, Some(Dialect::Charges | Dialect::Intents));
        self.dialect.is_none_or(|dialect| dialect.shows(entry))
            && (ignores_case || entry.order_id.as_ref() == Some(&self.reference))
    }
}

impl Page {
    fn parse(params: &Params, offset_name: &'static str, default_limit: usize) -> Result<Self, Refusal> {
        let invalid = |name, rule: &str| Refusal::param(name, "parameter_invalid_integer", rule);
        let offset = params.get(offset_name).map_or(Ok(0), str::parse);
        let offset = offset.map_err(|_| invalid(offset_name, "must be a whole number"))?;
        match params.get("limit").map_or(Ok(default_limit), str::parse) {
            Ok(limit @ 1..=MAX_LIMIT) => Ok(Self { offset, limit }),
            _ => Err(invalid("limit", &format!("must be a whole number from 1 to {MAX_LIMIT}"))),
        }
    }
}

/// Returns one page of a search's results. `total` is how many payments were found on all pages.
pub fn search_response(search: &Search, objects: Vec<Value>, total: usize) -> Response {
    let Page { offset, limit } = search.page;
    let next = Some(offset.saturating_add(limit)).filter(|&next| next < total);
    let stripe_result = |url| {
        json!({
            "object": "search_result", "url": url, "data": objects,
            "has_more": next.is_some(), "next_page": next.map(|next| next.to_string()),
        })
    };
    let body = match search.dialect {
        None => json!({ "object": "list", "url": "/v1/charges", "data": objects, "has_more": next.is_some() }),
        Some(Dialect::Charges) => stripe_result("/v1/charges/search"),
        Some(Dialect::Intents) => stripe_result("/v1/payment_intents/search"),
        Some(Dialect::MercadoPago) => {
            json!({ "paging": { "total": total, "limit": limit, "offset": offset }, "results": objects })
        }
    };
    Json(body).into_response()
}

/// Returns the reference in a query of Stripe's search language, if the query is `metadata['order_id']:'REF'`.
fn reference_in_query(query: &str) -> Option<String> {
    let (name, rest) = split_quoted(query.strip_prefix("metadata[")?)?;
    let (reference, rest) = split_quoted(rest.strip_prefix("]:")?)?;
    (name == "order_id" && rest.is_empty()).then_some(reference)
}

/// Splits off the string in single or double quotes that `text` begins with. A backslash escapes the next character.
fn split_quoted(text: &str) -> Option<(String, &str)> {
    let mut characters = text.chars();
    let quote = characters.next().filter(|quote| matches!(quote, '\'' | '"'))?;
    let mut string = String::new();
    loop {
        match characters.next()? {
            '\\' => string.push(characters.next()?),
            character if character == quote => return Some((string, characters.as_str())),
            character => string.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_takes_either_quote_and_nothing_after_the_reference() {
        let cases = [
            ("metadata['order_id']:'A-17'", Some("A-17")),
            (r#"metadata["order_id"]:"it's \"é\" \\""#, Some(r#"it's "é" \"#)),
            (r"metadata['order_id']:'it\'s'", Some("it's")),
            ("metadata['order_id']:'it's'", None),
            ("metadata['order_id']:'A' OR metadata['order_id']:'B'", None),
            ("metadata['order']:'A-17'", None),
            ("metadata['order_id']:A-17", None),
            (r"metadata['order_id']:'A\", None),
        ];
        for (query, reference) in cases {
            assert_eq!(reference_in_query(query).as_deref(), reference, "{query}");
        }
    }
}
