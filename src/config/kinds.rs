//! The kinds of value that a key can take, each with its own check and message.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Method;
use hyper::header::HeaderName;
use serde::{Deserialize, Deserializer};
use serde_json::{Value as Json, json};
use toml::Value;

use super::schema::{list_of, or_word};
use super::{AccessLog, LogFile};
use crate::net::Listen;
use crate::policy::breaker::{Auto, Mode};
use crate::policy::health::Statuses;
use crate::units;

pub trait Kind {
    type Value: Clone;

    /// The error is `cause` or `cause: advice`. Only the advice may repeat the value, in quotes or braces, so that
    /// it can be left out where a variable gave the value.
    fn read(value: &Value) -> Result<Self::Value, String>;

    /// What an editor should offer and accept. `read` has the last word.
    fn schema() -> Json {
        json!({ "type": "string" })
    }
}

/// A key that the file may leave out.
pub struct Key<K: Kind>(pub Option<K::Value>);

impl<K: Kind> Key<K> {
    pub fn get(&self) -> Option<K::Value> {
        self.0.clone()
    }

    pub fn or(&self, inherited: &Self) -> Option<K::Value> {
        self.get().or_else(|| inherited.get())
    }
}

impl<K: Kind> Default for Key<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, K: Kind> Deserialize<'de> for Key<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) if text == super::document::LEFT_OUT => Ok(Self(None)),
            value => K::read(&value).map(|value| Self(Some(value))).map_err(serde::de::Error::custom),
        }
    }
}

pub fn text<'a>(value: &'a Value, example: &str) -> Result<&'a str, String> {
    value.as_str().map(str::trim).ok_or_else(|| format!("expected text in quotes, such as \"{example}\""))
}

/// A number, whether or not it was put in quotes.
fn number(value: &Value) -> Option<f64> {
    match value {
        Value::Integer(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    }
}

pub fn is_word(value: &Value, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

/// The items of a list. A lone value is a list of one.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub struct Text;

impl Kind for Text {
    type Value = String;

    fn read(value: &Value) -> Result<String, String> {
        text(value, "gateway").map(str::to_owned)
    }
}

pub struct FilePath;

impl Kind for FilePath {
    type Value = PathBuf;

    fn read(value: &Value) -> Result<PathBuf, String> {
        match text(value, "certs/gateway.pem")? {
            "" => Err("the path is empty: name a file, or remove the key".to_owned()),
            // Not repeated, since it may be a private key.
            path if path.contains('\n') || path.contains("-----") || path.len() > 150 && !path.contains('.') => {
                Err("expected a file's path, not its contents".to_owned())
            }
            path => Ok(path.into()),
        }
    }
}

impl Kind for AccessLog {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        // A likely word would otherwise become the name of a file.
        let unclear =
            ["on", "true", "false", "yes", "no", "none", "stderr", "json", "-"].iter().any(|word| is_word(value, word));
        match FilePath::read(value) {
            _ if is_word(value, "off") => Ok(Self::Off),
            _ if is_word(value, "stdout") => Ok(Self::Stdout),
            Ok(path) if !unclear => Ok(Self::File(LogFile { path, stand_in: None })),
            _ => Err("expected \"off\", \"stdout\" or a file's path, such as \"access.log\"".to_owned()),
        }
    }

    fn schema() -> Json {
        json!({ "type": "string", "examples": ["off", "stdout", "access.log"] })
    }
}

pub struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn read(value: &Value) -> Result<bool, String> {
        let quoted = || [true, false].into_iter().find(|flag| is_word(value, &flag.to_string()));
        value.as_bool().or_else(quoted).ok_or("expected true or false".to_owned())
    }

    fn schema() -> Json {
        json!({ "type": "boolean" })
    }
}

/// The name of a header that can hold an idempotency key.
pub struct Header;

impl Kind for Header {
    type Value = HeaderName;

    fn read(value: &Value) -> Result<HeaderName, String> {
        match text(value, "Idempotency-Key")?.parse::<HeaderName>() {
            Ok(name) if ["off", "none", "no", "false", "on", "yes", "true"].contains(&name.as_str()) => {
                Err("expected a header's name, such as \"Idempotency-Key\": to resend nothing, remove the key"
                    .to_owned())
            }
            Ok(name) if super::header_names::is_on_every_call(name.as_str()) => {
                Err("this header is no idempotency key, so payments would be made twice: name the gateway's key header"
                    .into())
            }
            Ok(name) => Ok(name),
            Err(_) => Err("expected a header's name alone, such as \"Idempotency-Key\"".to_owned()),
        }
    }
}

pub struct Address;

impl Kind for Address {
    type Value = Listen;

    fn read(value: &Value) -> Result<Listen, String> {
        parse_address(text(value, "127.0.0.1:8480")?)
    }
}

pub fn parse_address(text: &str) -> Result<Listen, String> {
    let text = text.trim().to_lowercase();
    let address = text.replacen("localhost:", "127.0.0.1:", 1).parse();
    let address = address.map_err(|_| "expected an IP address and a port, such as \"127.0.0.1:8480\"")?;
    Ok(Listen { address, is_localhost: text.starts_with("localhost:") })
}

/// A duration that may be zero.
pub struct Delay;

impl Kind for Delay {
    type Value = Duration;

    fn read(value: &Value) -> Result<Duration, String> {
        match value {
            Value::Integer(_) | Value::Float(_) => units::parse_duration(&value.to_string()),
            _ => units::parse_duration(text(value, "5s")?),
        }
    }

    fn schema() -> Json {
        json!({ "type": "string", "pattern": "[0-9].*[A-Za-z]", "examples": ["500ms", "5s", "1m30s"] })
    }
}

/// A duration of a millisecond or more.
pub struct Period;

impl Kind for Period {
    type Value = Duration;

    fn read(value: &Value) -> Result<Duration, String> {
        units::at_least_a_millisecond(Delay::read(value)?)
    }

    fn schema() -> Json {
        Delay::schema()
    }
}

/// A period of at most `SECONDS`.
pub struct PeriodUpTo<const SECONDS: u64>;

impl<const SECONDS: u64> Kind for PeriodUpTo<SECONDS> {
    type Value = Duration;

    fn read(value: &Value) -> Result<Duration, String> {
        let most = Duration::from_secs(SECONDS);
        let period = Some(Period::read(value)?).filter(|&period| period <= most);
        period.ok_or_else(|| format!("too long: the most is {}", units::roughly(most).replace(".0", "")))
    }

    fn schema() -> Json {
        Delay::schema()
    }
}

pub struct Size;

impl Kind for Size {
    type Value = usize;

    fn read(value: &Value) -> Result<usize, String> {
        let bytes = match value {
            Value::Integer(bytes) => units::parse_size(&bytes.to_string())?,
            _ => units::parse_size(text(value, "16MiB")?)?,
        };
        usize::try_from(bytes).ok().filter(|_| bytes <= 64 << 30).ok_or("too large: the most is \"64GiB\"".to_owned())
    }

    fn schema() -> Json {
        json!({ "type": ["string", "integer"], "pattern": "[0-9]", "examples": ["64KiB", "16MiB"] })
    }
}

/// A whole number from 1 to `MOST`.
pub struct Count<const MOST: u32 = 1_000_000_000>;

impl<const MOST: u32> Kind for Count<MOST> {
    type Value = u32;

    fn read(value: &Value) -> Result<u32, String> {
        let count = number(value).filter(|count| count.fract() == 0.0 && (1.0..=MOST.into()).contains(count));
        count.map(|count| count as u32).ok_or_else(|| format!("expected a whole number from 1 to {MOST}"))
    }

    fn schema() -> Json {
        json!({ "type": "integer", "minimum": 1, "maximum": MOST })
    }
}

/// A share from 0 to 1, or a percentage with its sign.
pub struct Share;

impl Kind for Share {
    type Value = f64;

    fn read(value: &Value) -> Result<f64, String> {
        let percent = value.as_str().and_then(|text| text.trim().strip_suffix('%')?.trim().parse::<f64>().ok());
        let share = percent.map(|percent| percent / 100.0).or_else(|| number(value));
        share.filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a share from 0 to 1: 0.5 is 50%".to_owned())
    }

    fn schema() -> Json {
        json!({ "type": ["number", "string"], "minimum": 0, "maximum": 1, "pattern": "[0-9]" })
    }
}

/// `"auto"`, or a value of another kind.
pub struct OrAuto<K>(PhantomData<K>);

impl<K: Kind> Kind for OrAuto<K> {
    type Value = Auto<K::Value>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        if is_word(value, "auto") {
            return Ok(Auto::Fitted);
        }
        K::read(value).map(Auto::Exactly).map_err(|fix| format!("{fix}, or \"auto\""))
    }

    fn schema() -> Json {
        or_word("auto", K::schema())
    }
}

/// `"off"`, or a value of another kind.
pub struct OrOff<K>(PhantomData<K>);

impl<K: Kind> Kind for OrOff<K> {
    type Value = Option<K::Value>;

    fn read(value: &Value) -> Result<Self::Value, String> {
        if is_word(value, "off") {
            Ok(None)
        } else {
            K::read(value).map(Some).map_err(|fix| format!("{fix}, or \"off\""))
        }
    }

    fn schema() -> Json {
        or_word("off", K::schema())
    }
}

impl Kind for Mode {
    type Value = Self;

    fn read(value: &Value) -> Result<Self, String> {
        let mode = [Self::Enforce, Self::Shadow].into_iter().find(|mode| is_word(value, mode.name()));
        mode.ok_or("expected \"enforce\" or \"shadow\"".to_owned())
    }

    fn schema() -> Json {
        json!({ "enum": ["enforce", "shadow"] })
    }
}

pub struct FailureRate;

impl Kind for FailureRate {
    type Value = f64;

    fn read(value: &Value) -> Result<f64, String> {
        let share = Share::read(value).ok().filter(|&share| share > 0.0);
        share.ok_or("expected a share above 0 and up to 1 (0.5 is 50%)".to_owned())
    }

    fn schema() -> Json {
        Share::schema()
    }
}

pub struct Methods;

impl Kind for Methods {
    type Value = Vec<Method>;

    fn read(value: &Value) -> Result<Vec<Method>, String> {
        const USUAL: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
        let mut methods = Vec::new();
        for item in items(value) {
            let name = text(item, "POST")?.to_uppercase();
            let misspelt = USUAL.iter().find(|usual| strsim::osa_distance(usual, &name) == 1);
            match (Method::from_bytes(name.as_bytes()), misspelt) {
                (_, Some(usual)) => {
                    return Err(format!("there is no such method: did you mean \"{usual}\" for {name:?}?"));
                }
                _ if ["*", "ALL", "ANY"].contains(&&*name) => return Err("remove the key to match every method".into()),
                (Ok(Method::CONNECT), _) => return Err("CONNECT is never relayed: remove it".to_owned()),
                (Ok(method), _) => methods.push(method),
                (Err(_), _) => return Err("expected a list of methods, such as [\"GET\", \"POST\"]".to_owned()),
            }
        }
        if methods.is_empty() {
            return Err("an empty list matches nothing: remove the key to match every method".to_owned());
        }
        Ok(methods)
    }

    fn schema() -> Json {
        list_of(Text::schema())
    }
}

pub struct StatusList;

impl Kind for StatusList {
    type Value = Statuses;

    fn read(value: &Value) -> Result<Statuses, String> {
        let mut statuses = Vec::new();
        for item in items(value) {
            let class = (3..6).find(|class| is_word(item, &format!("{class}xx")));
            let status = Count::<599>::read(item).ok().map(|status| status as u16);
            match (class, status.filter(|status| Statuses::RANGE.contains(status))) {
                (Some(class), _) => statuses.extend(Statuses::class(class)),
                (_, Some(status)) => statuses.push(status),
                _ => return Err("expected statuses from 300 to 599 or classes, such as [408, \"5xx\"]".to_owned()),
            }
        }
        Ok(statuses.into_iter().collect())
    }

    fn schema() -> Json {
        list_of(
            json!({ "type": ["integer", "string"], "minimum": 300, "maximum": 599, "pattern": "^[3-5][0-9xX]{2}$" }),
        )
    }
}
