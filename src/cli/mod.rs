//! The command line: one file a command.

mod check;
mod client;
mod control;
mod demo;
mod doubts;
mod health;
mod init;
mod run;
mod simulate;
mod status;
mod tune;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::app::StartError;
use crate::config::{self, ConfigError};
use crate::policy::breaker::Control;

/// A circuit-breaker sidecar for payment gateways
#[derive(Parser)]
#[command(name = "breakerd", version, after_help = "Exit status: 0 fine, 1 failure, 2 bad usage or bad configuration.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a configuration file for one gateway or several
    Init(init::Args),
    /// Run the sidecar
    Run(run::Args),
    /// Check the configuration, and print the settings in effect
    Check(check::Args),
    /// Watch an outage and the recovery, with no set-up
    Demo(demo::Args),
    /// Run a payment gateway whose faults can be switched while it runs
    Simulate(simulate::Args),
    /// Show each route's state
    Status(status::Args),
    /// Hold a route's circuit open: its calls get 503
    ForceOpen(control::HoldArgs),
    /// Hold a route's circuit closed, however many calls fail
    ForceClose(control::HoldArgs),
    /// End any hold, close a route's circuit and clear what it has counted
    Reset(control::Args),
    /// List the writes that are in doubt, and have to be reconciled
    Doubts(doubts::Args),
    /// Take writes off that list, once the gateway has said what became of them
    Resolve(doubts::ResolveArgs),
    /// Take a key that the journal lacks for a new one, although the journal may have lost some
    AcceptGap(control::GapArgs),
    /// Exit 0 if the sidecar is ready: a health check for containers with no shell
    Health(health::Args),
    /// Replay an access log through the breaker, and recommend settings
    Tune(tune::Args),
    /// Print the configuration file's JSON Schema, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let command = parse().command;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Failure::from).and_then(|runtime| {
        let result = runtime.block_on(command.run());
        // Doesn't wait for a name look-up that hangs.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

/// An empty variable, as Compose makes of an unset one, is no variable.
fn parse() -> Cli {
    let is_empty = |arg: &Arg| arg.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    let ignore_empty =
        |command: clap::Command| command.mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg });
    let matches = Cli::command().mut_subcommands(ignore_empty).get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let (Command::Run(run::Args { input, .. }) | Command::Check(check::Args { input, .. }), Some((_, matches))) =
        (&mut cli.command, matches.subcommand())
    {
        input.prefer_flag(matches);
    }
    cli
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
            Self::Doubts(args) => doubts::list(args).await,
            Self::Resolve(args) => doubts::resolve(args).await,
            Self::AcceptGap(args) => control::accept_gap(args).await,
            Self::Schema => say(config::schema()),
            Self::Completions { shell } => {
                // Into memory first, because clap panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "breakerd", &mut script);
                say(String::from_utf8_lossy(&script).trim_end())
            }
            Self::Check(args) => check::run(&args),
            Self::Demo(args) => demo::run(args).await,
            Self::Simulate(args) => simulate::run(args).await,
            Self::Health(args) => health::run(args).await,
        }
    }
}

struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    fn new(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    fn usage(message: impl Display) -> Self {
        Self { status: 2, ..Self::new(message) }
    }

    fn report(self) -> ExitCode {
        let _ = writeln!(io::stderr(), "error: {}", self.message);
        self.status.into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::usage(error)
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Config(error) => error.into(),
            StartError::System(error) => error.into(),
        }
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no failure.
fn say(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// With those that set the direction of text, which would reverse the rest of a row.
fn is_control(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
