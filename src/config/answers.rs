//! `answers`: rules for what an answer counts as, where its status doesn't say.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde_json::{Value as Json, json};
use toml::Value;

use super::fields::TypedField;
use super::kinds::{Count, Kind, is_word, items};
use super::problem::Problem;
use super::schema::list_of;
use super::{file, limits};
use crate::http::fields::{Field, Message};
use crate::policy::health::CallOutcome;
use crate::policy::response::{Rule, RuleOutcome};

#[derive(Clone, Debug, PartialEq)]
pub struct AnswerRule {
    /// Empty for any.
    pub statuses: Vec<RangeInclusive<u16>>,
    pub field: Option<(Field, Test)>,
    pub says: Rule,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Equals(Vec<String>),
    Contains(String),
}

impl AnswerRule {
    pub fn matches(&self, status: u16, answer: &Message<'_>) -> bool {
        let passes = |test: &Test, value: String| match test {
            Test::Equals(values) => values.contains(&value),
            Test::Contains(part) => value.contains(part),
        };
        self.covers(status)
            && self.field.as_ref().is_none_or(|(field, test)| answer.all(field).any(|value| passes(test, value)))
    }

    pub fn needs_body(&self, status: u16) -> bool {
        self.covers(status) && self.field.as_ref().is_some_and(|(field, _)| field.is_in_body())
    }

    fn covers(&self, status: u16) -> bool {
        self.statuses.is_empty() || self.statuses.iter().any(|range| range.contains(&status))
    }
}

pub struct AnyStatuses;

impl Kind for AnyStatuses {
    type Value = Vec<RangeInclusive<u16>>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        let range = |item| {
            let class =
                (2..6).find(|class| is_word(item, &format!("{class}xx"))).map(|class| class * 100..=class * 100 + 99);
            class.or(Count::<599>::read(item)
                .ok()
                .filter(|&status| status >= 200)
                .map(|status| status as u16..=status as u16))
        };
        let ranges = items(value).iter().map(range).collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty());
        ranges.ok_or("expected statuses from 200 to 599 or classes, such as [500, \"2xx\"]".to_owned())
    }

    fn schema() -> Json {
        list_of(
            json!({ "type": ["integer", "string"], "minimum": 200, "maximum": 599, "pattern": "^[2-5][0-9xX]{2}$" }),
        )
    }
}

/// Numbers and `true` or `false` are compared as text, so they need no quotes.
pub struct Literal;

impl Kind for Literal {
    type Value = String;

    fn read(value: &Value) -> Result<String, String> {
        match value {
            Value::String(text) => Ok(text.clone()),
            Value::Integer(_) | Value::Boolean(_) => Ok(value.to_string()),
            _ => Err("expected text in quotes or a whole number, such as \"Error\"".to_owned()),
        }
    }

    fn schema() -> Json {
        json!({ "type": ["string", "integer", "boolean"] })
    }
}

pub struct Literals;

impl Kind for Literals {
    type Value = Vec<String>;

    fn read(value: &Value) -> Result<Vec<String>, String> {
        match items(value) {
            [] => Err("an empty list matches nothing: name a value".to_owned()),
            values => values.iter().map(Literal::read).collect(),
        }
    }

    fn schema() -> Json {
        list_of(Literal::schema())
    }
}

impl Kind for CallOutcome {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let outcome =
            [Self::Failure, Self::Success, Self::Ignored].into_iter().find(|outcome| is_word(value, outcome.name()));
        outcome.ok_or("expected \"failure\", \"success\" or \"ignored\"".to_owned())
    }

    fn schema() -> Json {
        json!({ "enum": ["failure", "success", "ignored"] })
    }
}

pub const OUTCOMES: [(&str, RuleOutcome); 3] =
    [("in_doubt", RuleOutcome::InDoubt), ("answered", RuleOutcome::Answered), ("not_made", RuleOutcome::NotMade)];

impl Kind for RuleOutcome {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let outcome = OUTCOMES.into_iter().find(|(word, _)| is_word(value, word)).map(|(_, outcome)| outcome);
        outcome.ok_or("expected \"in_doubt\", \"answered\" or \"not_made\"".to_owned())
    }

    fn schema() -> Json {
        json!({ "enum": OUTCOMES.map(|(word, _)| word) })
    }
}

pub fn resolve(table: &[&str], typed: &[file::Answer]) -> Result<Arc<[AnswerRule]>, Problem> {
    let rule = |(index, typed): (usize, &file::Answer)| {
        let problem = |key, fix: &str| Problem::at(&[table, &["answers", &index.to_string(), key]].concat(), fix);
        if index == limits::ANSWER_RULES {
            return Err(problem("counts_as", &format!("there are too many: a route has at most {index} rules")));
        }
        let test = match (typed.equals.get(), typed.contains.get()) {
            (Some(_), Some(_)) => {
                return Err(problem("contains", "can't stand beside equals: remove one, or make two rules"));
            }
            (equals, contains) => equals.map(Test::Equals).or(contains.map(Test::Contains)),
        };
        let field = match (typed.field.get(), test) {
            (Some(TypedField::Placeholder(_) | TypedField::Other(Field::Query(_))), _) => {
                return Err(problem("field", "an answer has no path or query: name a header, json, form or xml"));
            }
            (Some(TypedField::Other(field)), Some(test)) => Some((field, test)),
            (Some(_), None) => {
                return Err(problem("equals", "is missing: add equals or contains, to compare the field with"));
            }
            (None, Some(_)) => {
                return Err(problem("field", "is missing: add one, as in field = { json = \"/resultCode\" }"));
            }
            (None, None) if typed.status.0.is_none() => {
                return Err(problem(
                    "field",
                    "is missing, so the rule would match every answer: add a field or a status",
                ));
            }
            (None, None) => None,
        };
        if typed.counts_as.0.is_none() && typed.outcome.0.is_none() {
            return Err(problem("counts_as", "is missing: add counts_as = \"failure\", or an outcome"));
        }
        Ok(AnswerRule {
            statuses: typed.status.get().unwrap_or_default(),
            field,
            says: Rule { counts_as: typed.counts_as.0, outcome: typed.outcome.0 },
        })
    };
    typed.iter().enumerate().map(rule).collect()
}
