//! Resolves `[fleet]`.

use std::time::Duration;

use crate::config::file::Fleet;
use crate::config::files::Files;
use crate::config::problem::{Problem, refuse};
use crate::config::resolved::FleetConfig;
use crate::config::tls::TlsReader;
use crate::config::values::FLEET_URL_VARIABLE;

/// Resolves the fleet. If its URL is empty there is none, and the table is removed so that `check` leaves it out.
pub fn resolve(table: &mut Option<Fleet>, files: Option<&mut Files>) -> Result<Option<FleetConfig>, Problem> {
    table.take_if(|typed| typed.url.value == Some(None));
    let Some(typed) = table else { return Ok(None) };
    // A replica that was meant for a fleet must not run alone by an oversight.
    let Some(url) = typed.url.get().flatten() else {
        let fix = format!("add it or set {FLEET_URL_VARIABLE}, or write url = \"\" to run alone without either");
        return refuse(&["fleet", "url"], format!("is missing: {fix}"));
    };
    typed.sentinel_password.value.take_if(|password| password.is_empty());
    if typed.sentinel_password.is_set() && url.sentinel_primary.is_none() {
        let fix = "has no effect without Sentinel: use redis+sentinel://, or remove it";
        return refuse(&["fleet", "sentinel_password"], fix);
    }
    if typed.ca_file.is_set() && !url.tls {
        return refuse(&["fleet", "ca_file"], "has no effect without TLS: use rediss://");
    }
    let ca = files.zip(typed.ca_file.get()).map(|(files, path)| TlsReader::new(files).roots_as_pem(&path));
    Ok(Some(FleetConfig {
        url,
        name: typed.name.or_set("breakerd".to_owned()),
        replica: typed.replica.get(),
        timeout: typed.timeout.or_set(Duration::from_millis(100)),
        ca: ca.transpose().map_err(|problem| problem.under(&["fleet"]))?,
        sentinel_password: typed.sentinel_password.get(),
    }))
}
