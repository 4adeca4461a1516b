//! The command line. This file parses it and dispatches, and the commands are in the files below.

mod check;
mod client;
mod control;
mod demo;
mod doubts;
mod init;
mod output;
mod resolve;
mod run;
mod simulate;
mod status;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser};
use client::{AdminUrl, TOKEN_HELP};
use output::{Failure, say};

use crate::policy::breaker::Control;

/// A circuit-breaker sidecar for payment gateways
#[derive(Parser)]
#[command(name = "breakerd", version, after_help = "Exit status: 0 fine, 1 failure, 2 bad usage or bad configuration.")]
enum Command {
    /// Print a configuration file for one gateway or several
    Init(init::InitArgs),
    /// Run the sidecar
    Run(run::RunArgs),
    /// Check the configuration, and print the settings in effect
    Check(check::CheckArgs),
    /// Watch an outage and the recovery, with no set-up
    Demo(run::AddressArgs),
    /// Run a payment gateway whose faults can be switched while it runs
    Simulate(simulate::SimulateArgs),
    /// Show each route's state
    Status(status::StatusArgs),
    /// Hold a route's circuit open: its calls get 503
    ForceOpen(control::HoldArgs),
    /// Hold a route's circuit closed, however many calls fail
    ForceClose(control::HoldArgs),
    /// End any hold, close a route's circuit and clear what it has counted
    Reset(control::ControlArgs),
    /// List or search the writes that are in doubt, or were
    Doubts(doubts::DoubtsArgs),
    /// Say what became of writes in doubt, or correct what was said
    Resolve(resolve::ResolveArgs),
    /// Free an answered write's key, so that a route which refuses repeats sends it again
    ReleaseKey(resolve::ReleaseKeyArgs),
    /// End a gap early, after reconciling its period: a key that the journal lacks then counts as new
    #[command(after_help = TOKEN_HELP)]
    AcceptGap(control::AcceptGapArgs),
    /// Exit 0 if the sidecar is ready: a health check for containers with no shell
    Health(AdminUrl),
    /// Replay an access log through the breaker, and recommend settings
    Tune(tune::TuneArgs),
    /// Print the configuration file's JSON Schema, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let Err(Failure { status, message }) = run_on_runtime(parse()) else { return ExitCode::SUCCESS };
    if !message.is_empty() {
        let _ = writeln!(io::stderr(), "error: {message}");
    }
    status.into()
}

fn run_on_runtime(command: Command) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command.run());
    // Dropping the runtime would wait for any DNS lookup that hangs.
    runtime.shutdown_background();
    result
}

/// Parses the command line. An empty environment variable counts as unset, because Compose passes unset ones as empty.
fn parse() -> Command {
    let is_empty = |arg: &Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let ignore_empty =
        |command: clap::Command| command.mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg });
    let matches = Command::command().mut_subcommands(ignore_empty).get_matches();
    let mut command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let Command::Run(run::RunArgs { input, .. }) | Command::Check(check::CheckArgs { input, .. }) = &mut command
        && let Some((_, matches)) = matches.subcommand()
    {
        input.prefer_flag(matches);
    }
    command
}

impl Command {
    async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Init(args) => init::run(&args),
            Self::Run(args) => run::run(args).await,
            Self::Tune(args) => tune::run(&args),
            Self::Status(args) => status::run(args).await,
            Self::ForceOpen(args) => control::hold(Control::ForceOpen, args).await,
            Self::ForceClose(args) => control::hold(Control::ForceClose, args).await,
            Self::Reset(args) => control::run(Control::Reset, args, Vec::new()).await,
            Self::Doubts(args) => doubts::run(args).await,
            Self::Resolve(args) => resolve::resolve(args).await,
            Self::ReleaseKey(args) => resolve::release_key(args).await,
            Self::AcceptGap(args) => control::accept_gap(args).await,
            Self::Schema => say(crate::config::schema()),
            Self::Completions { shell } => {
                // The script is written to memory first, because clap panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "breakerd", &mut script);
                say(String::from_utf8_lossy(&script).trim_end())
            }
            Self::Check(args) => check::run(&args),
            Self::Demo(args) => demo::run(args).await,
            Self::Simulate(args) => simulate::run(args).await,
            Self::Health(args) => status::health(&args).await,
        }
    }
}
