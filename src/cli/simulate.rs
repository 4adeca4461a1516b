use super::client::reachable;
use super::{Failure, say};
use crate::app::StopSignals;
use crate::config::parse_address;
use crate::net::Listen;
use crate::simulate::{DEFAULT_LISTEN, Simulator};

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's address
    // Not read from BREAKERD_LISTEN, which is the address of the sidecar in front of it.
    #[arg(long, value_name = "ADDR", value_parser = parse_address, default_value_t = Listen::only(DEFAULT_LISTEN))]
    listen: Listen,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    // Each hung call holds a descriptor, and the usual soft limit would leave none for the call that ends them.
    crate::app::raise_descriptor_limit();

    let mut stop = StopSignals::listen()?;
    let simulator = Simulator::listen(args.listen)?;
    let url = format!("http://{}", reachable(simulator.address));
    say(format_args!("simulated gateway listening on http://{}\n\n{}", simulator.address, examples(&url, &url)))?;
    tokio::spawn(simulator.serve());
    stop.next().await;
    Ok(())
}

/// Commands to pay at `front` and to control the simulator at `gateway`.
pub fn examples(front: &str, gateway: &str) -> String {
    format!(
        r#"  pay      curl {front}/v1/charges -d amount=1200 -d currency=usd -d source=tok_visa
  decline  curl {front}/v1/charges -d amount=1200 -d currency=usd -d source=tok_chargeDeclined
  break    curl {gateway}/_sim/faults -d '{{"errors": 1, "latency": "400ms"}}'
  fix      curl {gateway}/_sim/faults -d '{{}}'
  ledger   curl {gateway}/_sim/ledger"#
    )
}
