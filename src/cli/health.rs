use super::client::{self, AdminUrl};
use super::{Failure, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminUrl,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let base = args.admin.resolve()?;
    match client::get(&base, "/readyz").await?.status() {
        status if status.is_success() => say("ready"),
        status => Err(Failure::new(format!("not ready: {base}/readyz answered {status}"))),
    }
}
