//! Takes breakerd's requests over HTTP, one at a time, and passes them to `reconcile.rs`.

use std::io::Read;
use std::net::SocketAddr;
use std::{process, thread};

use anyhow::{Result, anyhow};
use subtle::ConstantTimeEq;
use tiny_http::{Request, Response, Server};
use tracing::{error, warn};

use crate::gateway::Gateway;
use crate::kafka::Kafka;
use crate::reconcile::Reconciler;

const MAX_BODY_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[group(id = "handler")]
pub struct Settings {
    /// Where to take breakerd's questions about charges in doubt, such as 127.0.0.1:8470
    #[arg(long, env = "RECONCILE_LISTEN", requires = "reconcile_token")]
    reconcile_listen: Option<SocketAddr>,
    /// The `token` in the route's `reconcile` table
    #[arg(long, env = "RECONCILE_TOKEN", hide_env_values = true)]
    reconcile_token: Option<String>,
}

/// The handler's thread ends with the process, even in the middle of a request, since breakerd then asks again.
pub fn start(settings: Settings, kafka: &Kafka, gateway: &Gateway) -> Result<()> {
    let Settings { reconcile_listen: Some(address), reconcile_token: Some(token) } = settings else { return Ok(()) };
    let server = Server::http(address).map_err(|error| anyhow!("could not listen on {address}: {error}"))?;
    let (kafka, gateway) = (kafka.clone(), gateway.clone());
    thread::spawn(move || {
        if let Err(error) = serve(&server, &format!("Bearer {token}"), &kafka, &gateway) {
            error!(%error, "the reconcile handler has failed");
            process::exit(1);
        }
    });
    Ok(())
}

fn serve(server: &Server, authorization: &str, kafka: &Kafka, gateway: &Gateway) -> Result<()> {
    let mut reconciler = Reconciler::new(kafka, gateway)?;
    loop {
        let mut request = server.recv()?;
        let (status, body) = if is_authorized(&request, authorization) {
            match answer(&mut request, &mut reconciler) {
                Ok(body) => (200, body),
                // A 200 would tell breakerd that a resolution has been applied.
                Err(error) => {
                    warn!(%error, "could not reconcile");
                    (500, String::new())
                }
            }
        } else {
            (401, String::new())
        };
        if let Err(error) = request.respond(Response::from_data(body).with_status_code(status)) {
            warn!(%error, "could not answer breakerd");
        }
    }
}

fn is_authorized(request: &Request, authorization: &str) -> bool {
    let header = request.headers().iter().find(|header| header.field.equiv("Authorization"));
    header.is_some_and(|header| header.value.as_bytes().ct_eq(authorization.as_bytes()).into())
}

fn answer(request: &mut Request, reconciler: &mut Reconciler) -> Result<String> {
    let doubt = serde_json::from_reader(request.as_reader().take(MAX_BODY_BYTES))?;
    Ok(serde_json::to_string(&reconciler.reconcile(&doubt)?)?)
}
