use std::time::Duration;

use bytes::Bytes;
use hyper::header::AUTHORIZATION;
use hyper::{Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::client::{self, AdminUrl};
use super::{Failure, say};
use crate::admin::{Overview, RouteState};
use crate::policy::breaker::Control;
use crate::units;

#[derive(clap::Args)]
#[command(
    after_help = "The admin token comes from BREAKERD_ADMIN_TOKEN, or from the configuration's admin.token_file."
)]
pub struct Args {
    /// The route's name
    route: String,
    #[command(flatten)]
    admin: AdminUrl,
}

#[derive(clap::Args)]
pub struct HoldArgs {
    #[command(flatten)]
    pub target: Args,
    /// End the hold after this long, as in 10m [default: at a reset or a restart]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_period)]
    pub duration: Option<Duration>,
}

pub async fn run(control: Control, args: &Args, duration: Option<Duration>) -> Result<(), Failure> {
    let (base, route) = (args.admin.resolve()?, utf8_percent_encode(&args.route, NON_ALPHANUMERIC));
    // At a wrong port, such as the one that relays to the gateway, the token and the POST would reach a stranger.
    client::json::<Overview>(&base, &client::get(&base, "/internal/circuit-breaker").await?)?;
    let query = duration.map(|duration| format!("?for={}", units::duration(duration))).unwrap_or_default();
    let mut request = Request::post(format!("{base}/internal/circuit-breaker/{route}/{}{query}", control.name()));
    if let Some(token) = args.admin.token()? {
        request = request.header(AUTHORIZATION, token.as_bearer());
    }
    let reply = client::send(request.body(Bytes::new())).await.map_err(|cause| client::no_sidecar(&base, &cause))?;
    if reply.status() == StatusCode::UNAUTHORIZED {
        return Err(Failure::new(
            "the admin token is missing or wrong (401): put it in BREAKERD_ADMIN_TOKEN, or name the sidecar's file with --config",
        ));
    }
    let state: RouteState = client::json(&base, &reply)?;
    say(format_args!("{} is {}: {}", args.route, state.state.name(), state.reason))
}
