//! Starts and stops the breakerd that is being trained.

use std::path::Path;
use std::process::Command;

use test_kit::{ANY_PORTS, Folder, Sidecar};

use crate::Result;
use crate::gateway::Gateways;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    Plain,
    /// This setup adds an access log, traces, and a reference that is read from a body.
    Observed,
}

/// Starts `binary`, which will write its profile into the folder `profiles`.
pub fn start(binary: &Path, profiles: &Path, setup: Setup, gateways: &Gateways) -> Result<Sidecar> {
    let folder = Folder::with_config(configuration(setup, gateways)).with("ca.pem", gateways.authority.pem());
    let mut command = Command::new(binary.canonicalize()?);
    command.args(ANY_PORTS).current_dir(folder.path());
    // The builder's own variables could name a proxy, a collector or other settings.
    command.env_clear().env("LLVM_PROFILE_FILE", profiles.canonicalize()?.join(format!("{setup:?}.profraw")));
    if setup == Setup::Observed {
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", gateways.http));
    }
    Ok(Sidecar::spawn(&mut command, folder))
}

/// Asks for the pages that Prometheus and a health check ask for.
pub fn scrape(sidecar: &Sidecar) {
    sidecar.admin("/metrics");
    sidecar.admin("/healthz");
}

/// Stops the sidecar with a signal, because only a normal exit writes the profile.
pub async fn stop(sidecar: Sidecar) -> Result<()> {
    // The wait is on another thread, so that the gateways go on serving meanwhile.
    let finished = tokio::task::spawn_blocking(|| sidecar.stop()).await?;
    if finished.code != Some(0) {
        return Err(format!("breakerd did not stop normally (exit status {:?})", finished.code).into());
    }
    Ok(())
}

fn configuration(setup: Setup, Gateways { https, http, h2c, .. }: &Gateways) -> String {
    let (access_log, reference) = match setup {
        Setup::Plain => ("off", ""),
        Setup::Observed => ("access.log", r#", reference = { json = "/reference" }"#),
    };
    format!(
        r#"
        state_dir = "state"
        access_log = "{access_log}"

        [defaults]
        retry.backoff = "1ms"
        # A busy machine must not pass for a slow gateway, which would change the paths that calls take.
        breaker = {{ slow_call = "20s" }}

        [upstreams]
        cards = {{ url = "https://{https}", ca_file = "ca.pem" }}
        risk = {{ url = "https://{https}", ca_file = "ca.pem" }}
        bank = {{ url = "http://{http}" }}
        ledger = {{ url = "http://{h2c}" }}

        [routes]
        pay = {{ upstream = "cards", path = "/v1/payment_intents", exact = true, methods = ["POST"] }}
        capture = {{ upstream = "cards", path = "/v1/payment_intents/{{id}}/capture", methods = ["POST"] }}
        lookup = {{ upstream = "cards", path = "/v1/payment_intents/{{id}}", methods = ["GET"] }}
        refund = {{ upstream = "cards", path = "/v1/refunds", methods = ["POST"], repeats = "refuse" }}
        payout = {{ upstream = "cards", path = "/v1/payouts" }}
        other = {{ upstream = "cards", path = "/" }}
        transfer = {{ upstream = "bank", path = "/bank"{reference} }}
        score = {{ upstream = "risk", path = "/risk.v1.Scoring", read_only = true }}
        post = {{ upstream = "ledger", path = "/ledger.v1.Ledger" }}
        "#
    )
}
