//! Puts a payment service's traffic through an instrumented breakerd, on loopback, for `deploy/build-tuned`.
//!
//! The test kit launches breakerd. The callers and gateways here use hyper and h2 instead of the kit's, because the
//! profile must come from the bytes that real libraries send, and the kit's HTTP/2 peer compresses no headers.

mod caller;
mod gateway;
mod sidecar;
mod traffic;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tokio::task::JoinSet;

use caller::{Caller, Version};
use gateway::Gateways;
use sidecar::Setup;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Each phase has an HTTP version, a number of concurrent callers, and a percentage of the calls. A lone caller wakes
/// breakerd for every step of a call, while many callers share wake-ups and commits, so the two run different code.
const PHASES: [(Version, u64, u64); 5] = [
    (Version::Http1, 1, 15),
    (Version::Http1, 6, 15),
    (Version::Http1, 48, 45),
    (Version::Http2, 1, 7),
    (Version::Http2, 32, 18),
];
/// Each setup is listed with its percentage of the calls.
const SETUPS: [(Setup, u64); 2] = [(Setup::Plain, 75), (Setup::Observed, 25)];
/// The training fails if fewer calls than this get their planned status, because it would profile the wrong code. The
/// share is below 100% because a run of planned failures may open a circuit.
const LEAST_PERCENT_AS_PLANNED: u64 = 90;

#[derive(Parser)]
struct Args {
    /// An instrumented breakerd
    binary: PathBuf,
    /// The folder that the profiles are written to
    folder: PathBuf,
    #[arg(long, default_value_t = 60_000)]
    calls: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match train(&Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: the training failed: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn train(args: &Args) -> Result<()> {
    let gateways = Gateways::start().await?;
    let mut seeds = fastrand::Rng::with_seed(1);
    for (setup, setup_percent) in SETUPS {
        let sidecar = sidecar::start(&args.binary, &args.folder, setup, &gateways)?;
        for (version, callers, percent) in PHASES {
            let each = (args.calls * setup_percent * percent).div_ceil(100 * 100 * callers);
            let mut running = JoinSet::new();
            for caller in Caller::group(sidecar.address, version, callers).await? {
                running.spawn(caller.make_calls(each, seeds.fork()));
            }
            let as_planned = running.join_all().await.into_iter().sum::<Result<u64>>()?;
            let calls = each * callers;
            println!("{setup:?}, {version:?}, {callers} at once: {as_planned} of {calls} calls ended as planned");
            if as_planned * 100 < calls * LEAST_PERCENT_AS_PLANNED {
                return Err("too few calls ended as planned".into());
            }
            sidecar::scrape(&sidecar);
        }
        sidecar::stop(sidecar).await?;
    }
    Ok(())
}
