//! Lists of HTTP and gRPC statuses.

use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};
use toml::Value;

use super::kind::{Kind, is_word, items, list_of};
use super::numbers::Count;
use crate::policy::grpc;
use crate::policy::health::Statuses;

/// A status from 200 to 599, or a whole class such as "2xx".
pub struct StatusRange;

impl Kind for StatusRange {
    type Value = RangeInclusive<u16>;

    const IF_EMPTY: &str = "expected statuses from 200 to 599 or classes, such as [500, \"2xx\"]";

    fn read(value: &Value) -> Result<Self::Value, String> {
        match ((2..6).find(|class| is_word(value, &format!("{class}xx"))), Count::<599>::read(value)) {
            (Some(class), _) => Ok(class * 100..=class * 100 + 99),
            (_, Ok(status @ 200..)) => Ok(status as u16..=status as u16),
            _ => Err(Self::IF_EMPTY.to_owned()),
        }
    }

    fn show(range: &Self::Value) -> Value {
        if range.len() == 1 { u32::from(*range.start()).into() } else { format!("{}xx", range.start() / 100).into() }
    }

    fn schema() -> Json {
        json!({ "type": ["integer", "string"], "minimum": 200, "maximum": 599, "pattern": "^[2-5][0-9xX]{2}$" })
    }
}

/// A class in this list leaves out the statuses that blame the request: see [`Statuses::class`].
impl Kind for Statuses {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let mut statuses = Vec::new();
        for item in items(value) {
            match StatusRange::read(item).map(RangeInclusive::into_inner) {
                Ok((first @ 300.., last)) if first == last => statuses.push(first),
                Ok((first @ 300.., _)) => statuses.extend(Self::class(first / 100)),
                _ => return Err("expected statuses from 300 to 599 or classes, such as [408, \"5xx\"]".to_owned()),
            }
        }
        Ok(statuses.into_iter().collect())
    }

    fn show(set: &Self) -> Value {
        let classes = (3..6).filter(|&class| Self::class(class).all(|status| set.contains(status)));
        let covered: Self = classes.clone().flat_map(Self::class).collect();
        let others = Self::RANGE.filter(|&status| set.contains(status) && !covered.contains(status));
        let others = others.map(|status| Value::Integer(status.into()));
        Value::Array(others.chain(classes.map(|class| format!("{class}xx").into())).collect())
    }

    fn schema() -> Json {
        list_of(
            json!({ "type": ["integer", "string"], "minimum": 300, "maximum": 599, "pattern": "^[3-5][0-9xX]{2}$" }),
        )
    }
}

impl Kind for grpc::Statuses {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let status = |item| {
            let numbered = Count::<255>::read(item).ok().and_then(|code| grpc::Status::numbered(code as u8));
            let status = numbered.or_else(|| grpc::Status::all().skip(1).find(|status| is_word(item, status.name())));
            status.ok_or("expected gRPC's codes from 1 to 16 or their names, such as [14, \"INTERNAL\"]".to_owned())
        };
        items(value).iter().map(status).collect()
    }

    fn show(set: &Self) -> Value {
        grpc::Status::all().filter(|&status| set.contains(status)).map(grpc::Status::code).collect::<Vec<_>>().into()
    }

    fn schema() -> Json {
        list_of(json!({ "type": ["integer", "string"], "minimum": 1, "maximum": 16 }))
    }
}
