//! Loads a configuration, or the part of one that a command needs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::budget::Budget;
use super::document::Document;
use super::file::{File, Upstream};
use super::files::Files;
use super::problem::{ConfigError, Problem};
use super::resolve;
use super::resolved::Config;
use super::setting::{LEFT_OUT, Setting};
use super::token::Token;
use super::values::{FLEET_URL_VARIABLE, FleetName, Kind, Repeats, StateDir, Url, parse_address};
use crate::net::Listen;
use crate::policy::breaker;

const FLEET_NAME_VARIABLE: &str = "BREAKERD_FLEET_NAME";
const DEFAULT_FILE: &str = "proxy.toml";

/// Where a configuration comes from, and the flags that override its settings.
#[derive(Clone, Debug)]
pub struct Source {
    pub origin: Origin,
    pub listen: Option<Listen>,
    pub admin_listen: Option<Listen>,
    pub state_dir: Option<StateDir>,
    /// The sidecar joins no fleet and exports no traces, whatever the file and the environment say.
    pub alone: bool,
}

#[derive(Clone, Debug)]
pub enum Origin {
    File(PathBuf),
    /// There is no file, only one upstream and one route, both named `default`.
    Upstream(Url),
    Text(String),
}

impl Source {
    pub fn new(origin: Origin) -> Self {
        Self { origin, listen: None, admin_listen: None, state_dir: None, alone: false }
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_with(&mut Files::default())
    }

    /// Loads the configuration, and notes in `files` what it has read, whether or not it succeeds.
    pub fn load_with(&self, files: &mut Files) -> Result<Config, ConfigError> {
        self.load_text(&self.text(files)?, files)
    }

    /// Loads the configuration as if the file held `text`.
    pub fn load_text(&self, text: &str, files: &mut Files) -> Result<Config, ConfigError> {
        let mut document = Document::new(self.path(), text);
        let (_, config) = self.resolve(&mut document, files)?;
        let text = (!matches!(self.origin, Origin::Upstream(_))).then(|| text.to_owned());
        let path = matches!(self.origin, Origin::File(_)).then(|| self.path().to_owned());
        Ok(Config { text, path, variables: document.variables, bytes: files.budget.kept, ..config })
    }

    /// Loads the configuration for `check`, and returns it with the resolved file, which holds the settings in effect.
    ///
    /// Unlike loading, this refuses an expired client certificate. A sidecar must still start with one, to serve its
    /// other upstreams.
    pub fn check(&self) -> Result<(File, Config), ConfigError> {
        let text = self.text(&mut Files::default())?;
        let mut document = Document::new(self.path(), &text);
        let (file, config) = self.resolve(&mut document, &mut Files::default())?;
        for upstream in &config.upstreams {
            let identity = upstream.tls.as_ref().and_then(|tls| tls.identity.as_ref());
            if let Some(Err(message)) = identity.map(|identity| identity.check_chain_dates(jiff::Timestamp::now())) {
                return Err(document.locate(Problem::at(&["upstreams", &upstream.name, "client_cert"], message)));
            }
        }
        Ok((file, config))
    }

    /// Returns the name that messages give the configuration.
    pub fn path(&self) -> &Path {
        match &self.origin {
            Origin::File(path) => path,
            Origin::Upstream(_) => Path::new("--upstream"),
            Origin::Text(_) => Path::new(DEFAULT_FILE),
        }
    }

    fn text(&self, files: &mut Files) -> Result<String, ConfigError> {
        match &self.origin {
            Origin::File(path) => files.read_text(path),
            Origin::Upstream(_) => Ok(String::new()),
            Origin::Text(text) => Ok(text.clone()),
        }
    }

    fn resolve(&self, document: &mut Document<'_>, files: &mut Files) -> Result<(File, Config), ConfigError> {
        let mut file = document.parse(&mut |_, _| None, &mut files.budget)?;
        file.put_paths_under(self.path().parent().unwrap_or(Path::new("")));
        self.apply_flags(&mut file);
        if self.state_dir.is_some() {
            document.variables.forget("state_dir");
        }
        if !self.alone {
            apply_fleet_variables(&mut file).map_err(|problem| document.locate(problem))?;
        }
        // A variable that is empty by mistake looks like a choice to run alone, so only the file itself can make that choice.
        let has_chosen = self.alone || file.fleet.as_ref().is_some_and(|fleet| !fleet.url.names_variable);
        let config = resolve::config(&mut file, Some(files)).map_err(|problem| document.locate(problem))?;
        if !has_chosen && config.fleet.is_none() && variable("KUBERNETES_SERVICE_HOST").is_some() {
            refuse_repeats_alone(&config).map_err(|problem| document.locate(problem))?;
        }
        Ok((file, config))
    }

    /// Puts what the command line says in place of what the file says.
    pub(super) fn apply_flags(&self, file: &mut File) {
        file.listen.override_with(self.listen);
        file.admin.listen.override_with(self.admin_listen);
        file.state_dir.override_with(self.state_dir.clone());
        file.fleet.take_if(|_| self.alone);
        if let Origin::Upstream(url) = &self.origin {
            let upstream = Upstream { url: Setting::new(url.clone()), ..Upstream::default() };
            file.upstreams.insert("default".to_owned(), upstream);
        }
    }
}

/// Returns an environment variable's value, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned()).filter(|value| !value.trim().is_empty())
}

fn apply_fleet_variables(file: &mut File) -> Result<(), Problem> {
    let refused = |name, cause: &str| Problem::at(&[], format!("{name}: {cause}"));
    if let Some(url) = variable(FLEET_URL_VARIABLE) {
        let url = url.parse().map_err(|cause| refused(FLEET_URL_VARIABLE, cause))?;
        file.fleet.get_or_insert_default().url = Setting::new(Some(url));
    }
    if let Some((fleet, name)) = file.fleet.as_mut().zip(variable(FLEET_NAME_VARIABLE)) {
        let name = FleetName::read(&name.into()).map_err(|cause| refused(FLEET_NAME_VARIABLE, &cause))?;
        if fleet.name.value.as_ref().is_some_and(|in_file| *in_file != name) {
            tracing::warn!(
                fleet = name,
                "{FLEET_NAME_VARIABLE} overrides the file's fleet.name, and the two fleets share no keys"
            );
        }
        fleet.name = Setting::new(name);
    }
    Ok(())
}

/// Refuses a route that refuses repeats in a pod with no fleet. Another pod would send the same key again.
fn refuse_repeats_alone(config: &Config) -> Result<(), Problem> {
    let Some(route) = config.routes.iter().find(|route| route.repeats == Repeats::Refuse) else { return Ok(()) };
    let key: &[&str] = if route.implied { &["defaults", "repeats"] } else { &["routes", &route.name, "repeats"] };
    let message = format!(
        "needs a fleet in Kubernetes, or another pod would send the same key again: check that {FLEET_URL_VARIABLE} is set \
         and that its Secret exists. If only one pod ever runs, with a volume of its own, write url = \"\" under [fleet]"
    );
    Err(Problem::at(key, message))
}

/// Returns the file that was named, or else the default file if it exists.
pub fn file_if_any(named: Option<&Path>) -> Option<&Path> {
    named.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists()))
}

/// Returns the breakers in a file, by route. It needs no other variable or file, which may be on another machine.
pub fn breakers_in(path: &Path) -> Result<BTreeMap<Arc<str>, breaker::Settings>, ConfigError> {
    let is_needed = |key: &[&str]| matches!(key, ["defaults", "breaker", ..] | ["routes", _, "breaker", ..]);
    let text = Files::default().read_text(path)?;
    let mut document = Document::new(path, &text);
    let file = document.parse(&mut |key, _| (!is_needed(key)).then_some(LEFT_OUT), &mut Budget::default())?;
    resolve::breakers(file).map_err(|problem| document.locate(problem))
}

/// Returns the admin address in a file.
pub fn admin_listen_in(path: &Path) -> Result<Option<Listen>, ConfigError> {
    Ok(admin_setting(path, "listen")?.and_then(|address| parse_address(&address).ok()))
}

/// Returns the admin token that a sidecar would have if it were started with this file, or with none.
pub fn admin_token_for(path: Option<&Path>) -> Result<Option<Token>, ConfigError> {
    let path = path.filter(|_| Token::in_environment().is_none());
    let named = path.map(|path| admin_setting(path, "token_file")).transpose()?.flatten();
    let file = path.and_then(Path::parent).zip(named).map(|(folder, name)| folder.join(name.trim()));
    Token::find(file.as_deref(), &mut Files::default())
        .map_err(|problem| ConfigError::new("the admin token", None, problem.message))
}

/// Reads a setting under `[admin]` even from a bad file, because a sidecar that refused a reload is still running.
fn admin_setting(path: &Path, key: &str) -> Result<Option<String>, ConfigError> {
    let unreadable = |cause| ConfigError::new(path.display(), None, format!("cannot be read: {cause}"));
    Document::new(path, &Files::default().read_lossy(path).map_err(unreadable)?).admin_setting(key)
}
