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
    say(format_args!("# {subject} is valid. These settings are in effect:\n\n{config}"))
}
