//! The file as a tree of TOML values: within its limits, with its variables expanded, and with each value's position.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::limits;
use super::problem::Problem;
use super::variables::{self, Variables};

pub type Document<'a> = Spanned<DeTable<'a>>;

/// The value of a setting that isn't kept. Its key stays, so that a misspelt one is still refused.
pub const LEFT_OUT: &str = "\0left out";

/// Says whether to keep a setting that has variables, given its key and its strings as typed.
type Keep<'a> = &'a mut dyn FnMut(&[String], &[&str]) -> bool;

/// Notes in `variables` what they gave, whether or not it succeeds.
pub fn read<'a>(text: &'a str, keep: Keep<'_>, variables: &mut Variables) -> Result<Document<'a>, Problem> {
    limits::check_before_parsing(text)?;
    let mut document = DeTable::parse(text).map_err(|error| Problem::of_syntax(&error))?;
    for (table, most) in [("routes", limits::ROUTES), ("upstreams", limits::UPSTREAMS)] {
        if table_at(document.get_ref(), table).is_some_and(|entries| entries.len() > most) {
            return Err(Problem::at(&[table], format!("there are too many: a file has at most {most} {table}")));
        }
    }
    Walk { key: Vec::new(), keep, variables, expanded_bytes: 0 }.table(document.get_mut(), 0)?;
    note_inherited(document.get_ref(), variables);
    Ok(document)
}

/// One string under `[admin]`, whatever else is wrong with the file.
pub fn admin_key(text: &str, key: &str) -> Result<Option<String>, Problem> {
    limits::check_before_parsing(text)?;
    let (document, _mistakes) = DeTable::parse_recoverable(text);
    let typed = table_at(document.get_ref(), "admin").and_then(|admin| admin.get(key)?.get_ref().as_str());
    let expanded = typed.map(|typed| variables::expand(typed, limits::VALUE_BYTES)).transpose();
    Ok(expanded.map_err(|message| Problem::at(&["admin", key], message))?.map(|expanded| expanded.text))
}

fn table_at<'a, 'text>(table: &'a DeTable<'text>, key: &str) -> Option<&'a DeTable<'text>> {
    table.get(key)?.get_ref().as_table()
}

/// Returns whether the key names a field, a list of fields or a condition. Each is one setting, although it has tables.
fn is_compound(key: &[String]) -> bool {
    const COMPOUND: [&str; 5] = ["idempotency_key", "reference", "tenant", "field", "when"];
    key.last().is_some_and(|name| COMPOUND.contains(&&**name)) && (key.len() > 2 || key[0] == "defaults")
}

/// Returns a setting's strings that have a variable.
fn with_variables<'a>(value: &'a DeValue<'_>, is_compound: bool) -> Vec<&'a str> {
    let inner = |value: &'a Spanned<DeValue<'_>>| with_variables(value.get_ref(), is_compound);
    match value {
        DeValue::Array(items) => items.iter().flat_map(inner).collect(),
        DeValue::Table(table) if is_compound => table.values().flat_map(inner).collect(),
        _ => value.as_str().into_iter().filter(|text| text.contains("${")).collect(),
    }
}

struct Walk<'a> {
    key: Vec<String>,
    keep: Keep<'a>,
    variables: &'a mut Variables,
    expanded_bytes: u64,
}

impl Walk<'_> {
    fn table(&mut self, table: &mut DeTable<'_>, depth: usize) -> Result<(), Problem> {
        for (name, value) in table.iter_mut() {
            self.key.push(name.get_ref().to_string());
            let typed = with_variables(value.get_ref(), is_compound(&self.key));
            if typed.is_empty() || (self.keep)(&self.key, &typed) {
                self.value(value, depth + 1)?;
            } else {
                *value.get_mut() = DeValue::String(LEFT_OUT.into());
            }
            self.key.pop();
        }
        Ok(())
    }

    fn value(&mut self, value: &mut Spanned<DeValue<'_>>, depth: usize) -> Result<(), Problem> {
        let offset = value.span().start;
        let problem = |message| Problem::at_offset(offset, message);
        match value.get_mut() {
            _ if depth > limits::DEPTH => Err(problem("is nested deeper than any setting".to_owned())),
            DeValue::Table(table) => self.table(table, depth),
            DeValue::Array(items) if items.len() > limits::LIST_ITEMS => {
                Err(problem(format!("too long: a list has at most {} items", limits::LIST_ITEMS)))
            }
            DeValue::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
                // Each table in a list has keys of its own.
                let length = self.key.len();
                self.key.extend((item.get_ref().is_table() && !is_compound(&self.key)).then(|| index.to_string()));
                self.value(item, depth + 1).inspect(|()| self.key.truncate(length))
            }),
            DeValue::String(text) => {
                let expanded = variables::expand(text, limits::VALUE_BYTES).map_err(problem)?;
                self.expanded_bytes += expanded.text.len() as u64;
                if self.expanded_bytes > limits::FILE_BYTES {
                    let most = crate::units::size(limits::FILE_BYTES);
                    return Err(problem(format!("with its variables, the file is larger than {most} by this line")));
                }
                *text = expanded.text.clone().into();
                self.variables.add(&self.key, expanded);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// A value stays hidden in each route that takes it from `[defaults]`, and in a setting that follows another.
fn note_inherited(document: &DeTable<'_>, variables: &mut Variables) {
    const FOLLOWERS: [[&str; 3]; 2] = [["breaker", "max_cooldown", "cooldown"], ["retry", "max_backoff", "backoff"]];
    let (routes, defaults) = (table_at(document, "routes"), document.get("defaults"));
    let has = |table: Option<&Spanned<DeValue<'_>>>, key: &[String]| {
        table.and_then(|table| key.iter().try_fold(table, |value, part| value.get_ref().get(part))).is_some()
    };
    let from_defaults = variables.keys_in("defaults");
    // A route's rules take the place of all of the defaults'.
    fn own_part(key: &[String]) -> &[String] {
        if key.first().is_some_and(|first| first != "breaker" && first != "retry") { &key[..1] } else { key }
    }
    let under = |table: &[&str], key: &[String]| -> Vec<String> {
        table.iter().map(|&part| part.to_owned()).chain(key.iter().cloned()).collect()
    };
    // An implied route has its upstream's name.
    let names = routes.into_iter().chain(table_at(document, "upstreams")).flat_map(DeTable::keys);
    for name in names.map(|name| &**name.get_ref()).collect::<std::collections::BTreeSet<_>>() {
        let route = routes.and_then(|routes| routes.get(name));
        for key in from_defaults.iter().take(limits::SETTINGS).filter(|key| !has(route, own_part(key))) {
            variables.inherit(&under(&["routes", name], key), &under(&["defaults"], key));
        }
        for [table, follower, leader] in FOLLOWERS {
            let [follower, leader] = [follower, leader].map(|key| [table.to_owned(), key.to_owned()]);
            if !has(route, &follower) && !has(defaults, &follower) {
                variables.inherit(&under(&["routes", name], &follower), &under(&["routes", name], &leader));
            }
        }
    }
}
