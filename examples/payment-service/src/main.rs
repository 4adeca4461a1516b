//! Authorizes orders from Kafka through breakerd. `gateway.rs` decides what each reply means, and `kafka.rs` records it.
//! `reconcile.rs` answers breakerd's questions about the charges that are in doubt.

mod backlog;
mod circuits;
mod gateway;
mod handler;
mod kafka;
mod order;
mod reconcile;
mod replay;
mod search;
mod stop;
mod waiting;

use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Parser, Subcommand};
use rdkafka::producer::FutureRecord;
use tracing::info;

use crate::gateway::Gateway;
use crate::kafka::{Kafka, Topic};
use crate::order::Order;
use crate::stop::Stop;

#[derive(Parser)]
#[command(about)]
struct Cli {
    #[command(flatten)]
    kafka: kafka::Settings,
    #[command(flatten)]
    gateway: gateway::Settings,
    /// How long a stop may take. Keep it above the route's timeout, and below the container's grace period
    #[arg(long, env = "STOP_SECONDS", default_value_t = 28)]
    stop_seconds: u64,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Authorize orders as they arrive
    Run {
        /// breakerd's admin port, to log its circuits' states
        #[arg(long, env = "SIDECAR_ADMIN_URL", value_parser = gateway::base_url)]
        sidecar_admin_url: Option<String>,
        #[command(flatten)]
        handler: handler::Settings,
    },
    /// Try the dead letters again, and end when none is left
    Replay(replay::Settings),
    /// Publish made-up orders, of which every tenth has a card that is declined
    PlaceOrders {
        #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
        per_second: u32,
    },
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let stop = Stop::on_signals(Duration::from_secs(cli.stop_seconds))?;
    let kafka = Kafka::new(cli.kafka)?;
    let gateway = Gateway::new(cli.gateway);
    match cli.command {
        Command::Run { sidecar_admin_url, handler } => {
            if let Some(url) = sidecar_admin_url {
                thread::spawn(move || circuits::log_changes(&url));
            }
            handler::start(handler, &kafka, &gateway)?;
            run(&kafka, &gateway, &stop)
        }
        Command::Replay(settings) => replay::replay(&settings, &kafka, &gateway, &stop),
        Command::PlaceOrders { per_second } => place_orders(per_second, &kafka, &stop),
    }
}

fn run(kafka: &Kafka, gateway: &Gateway, stop: &Stop) -> Result<()> {
    let inbox = kafka.inbox(Topic::Orders)?;
    inbox.subscribe()?;
    info!("started");
    while !stop.is_asked() {
        if let Some(message) = inbox.next()? {
            inbox.settle(&message, &gateway.authorize(&message))?;
        }
    }
    Ok(())
}

fn place_orders(per_second: u32, kafka: &Kafka, stop: &Stop) -> Result<()> {
    // An id is an idempotency key, so a restart must not use one again.
    let batch = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let topic = kafka.name(Topic::Orders);
    for number in (1..).take_while(|_| !stop.is_asked()) {
        let order = Order::made_up(batch, number);
        kafka.publish(FutureRecord::to(&topic).key(order.order_id.as_bytes()).payload(&serde_json::to_vec(&order)?))?;
        stop.sleep(Duration::from_secs(1) / per_second);
    }
    Ok(())
}
