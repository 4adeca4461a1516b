//! Reads values from JSON by pointers (RFC 6901), in which a `*` step matches any item or member.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Each step of a pointer costs a pass over the body, so the number of steps is limited.
const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer(Vec<String>);

impl FromStr for Pointer {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let steps = typed.strip_prefix('/').ok_or("expected a JSON pointer: write it as in \"/order/id\"")?;
        if steps.split('~').skip(1).any(|rest| !rest.starts_with(['0', '1'])) {
            return Err("a ~ starts an escape: write ~0 for a ~ in a name, and ~1 for a slash".to_owned());
        }
        if steps.split('/').any(str::is_empty) {
            return Err("a step of the pointer is empty: remove the extra slash".to_owned());
        }
        if steps.split('/').count() > MAX_STEPS {
            return Err(format!("too long: a pointer has at most {MAX_STEPS} steps"));
        }
        Ok(Self(steps.split('/').map(|step| step.replace("~1", "/").replace("~0", "~")).collect()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|step| write!(formatter, "/{}", step.replace('~', "~0").replace('/', "~1")))
    }
}

impl Pointer {
    /// Returns every string, number and boolean that the pointer matches.
    ///
    /// Each step is one pass over what the step before it found. Deep nesting needs no stack, because serde_json
    /// skips a value without recursion.
    pub(super) fn values<'a>(&self, document: &'a str) -> impl Iterator<Item = String> + use<'a> {
        let mut found = vec![document];
        for step in &self.0 {
            found = found.into_iter().filter_map(|parent| children(parent, step)).flatten().collect();
        }
        found.into_iter().filter_map(scalar).map(Cow::into_owned)
    }
}

/// Returns the JSON text of each item or member that matches the step, or `None` for a scalar or for bad JSON.
fn children<'a>(parent: &'a str, step: &str) -> Option<Vec<&'a str>> {
    if !parent.trim_start().starts_with(['{', '[']) {
        return None;
    }
    let mut parser = serde_json::Deserializer::from_str(parent);
    let children = parser.deserialize_any(Step(step)).ok()?;
    parser.end().ok().map(|()| children)
}

/// Returns the text of a string, a number or a boolean. A number is not parsed, since a long id would lose digits.
fn scalar(json: &str) -> Option<Cow<'_, str>> {
    match json.as_bytes().first()? {
        b'{' | b'[' | b'n' => None,
        b'"' if json.contains('\\') => serde_json::from_str(json).ok().map(Cow::Owned),
        b'"' => Some(json.trim_matches('"').into()),
        _ => Some(json.into()),
    }
}

/// This visitor collects the children of an object or an array that match one step of a pointer.
struct Step<'a>(&'a str);

impl<'de> Visitor<'de> for Step<'_> {
    type Value = Vec<&'de str>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some((name, value)) = members.next_entry::<&RawValue, &RawValue>()? {
            if self.0 == "*" || scalar(name.get()).is_some_and(|name| name == self.0) {
                found.push(value.get());
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (wanted, mut index, mut found) = (self.0.parse::<usize>().ok(), 0, Vec::new());
        while let Some(item) = items.next_element::<&RawValue>()? {
            if self.0 == "*" || wanted == Some(index) {
                found.push(item.get());
            }
            index += 1;
        }
        Ok(found)
    }
}
