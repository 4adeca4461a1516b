use super::run::{Addresses, Input};
use super::{Failure, say};
use crate::config::Origin;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    addresses: Addresses,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let source = args.addresses.source(args.input.origin()?);
    let config = source.load()?;
    let subject =
        if let Origin::File(path) = &source.origin { path.display().to_string() } else { "--upstream".into() };
    let (memory, grace) = (config.worst_case_memory().div_ceil(1 << 20), config.stop_grace().as_secs_f64().ceil());
    say(format_args!(
        "# {subject} is valid. These settings are in effect:\n\n{config}\n\
         # Worst-case memory: {memory} MiB, with every limit reached at once.\n\
         # Stop grace needed: {grace}s, for shutdown_delay and the longest timeout."
    ))
}
