use std::net::SocketAddr;
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

use super::Failure;
use crate::config::{self, Origin, Source, parse_address};
use crate::report::log;
use crate::server::Sidecar;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// error, warn, info, debug or trace
    #[arg(long, env = "BREAKERD_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

#[derive(clap::Args)]
pub struct Input {
    /// The configuration file [default: proxy.toml]
    #[arg(long, short, env = "BREAKERD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use no file: one upstream and one route, both named "default"
    // Text, because clap would repeat a refused value with any credentials in it.
    #[arg(long, env = "BREAKERD_UPSTREAM", value_name = "URL", hide_env_values = true)]
    upstream: Option<String>,
    #[command(flatten)]
    addresses: Addresses,
}

#[derive(clap::Args)]
pub struct Addresses {
    /// The address for calls [default: 127.0.0.1:8480]
    #[arg(long, env = "BREAKERD_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    /// The address for state, metrics and health [default: 127.0.0.1:8481]
    #[arg(long, env = "BREAKERD_ADMIN_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub admin_listen: Option<SocketAddr>,
}

impl Addresses {
    pub fn source(&self, origin: Origin) -> Source {
        Source { origin, listen: self.listen, admin_listen: self.admin_listen }
    }
}

impl Input {
    pub fn source(&self) -> Result<Source, Failure> {
        Ok(self.addresses.source(self.origin()?))
    }

    fn origin(&self) -> Result<Origin, Failure> {
        let from_variable = |name, value: &std::ffi::OsStr| std::env::var_os(name).is_some_and(|set| set == value);
        let upstream = match (&self.config, &self.upstream) {
            // A flag beats a variable here too.
            (Some(file), Some(url)) => {
                match (
                    from_variable("BREAKERD_CONFIG", file.as_ref()),
                    from_variable("BREAKERD_UPSTREAM", url.as_ref()),
                ) {
                    (true, false) => Some(url),
                    (false, true) => None,
                    _ => {
                        return Err(Failure::usage("--config and --upstream can't be used together: give one of them"));
                    }
                }
            }
            (_, url) => url.as_ref(),
        };
        match upstream {
            Some(url) => {
                url.parse().map(Origin::Upstream).map_err(|cause| Failure::usage(format!("--upstream: {cause}")))
            }
            None => (config::file_if_any(self.config.as_deref()).map(|file| Origin::File(file.to_owned()))).ok_or_else(
                || {
                    Failure::usage(
                        "there is no proxy.toml here: name a file with --config, or a gateway with --upstream",
                    )
                },
            ),
        }
    }
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let source = args.input.source()?;
    let _log = log::start(args.log_level)?;
    Sidecar::start(source)?.run_until_stopped().await;
    Ok(())
}
