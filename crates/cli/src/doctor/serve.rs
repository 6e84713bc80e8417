//! The worker's side: it answers each line of its input with a line of JSON. When its input ends, it aborts its rank
//! and exits.

use std::process::ExitCode;

use allfold::ErrorKind;
use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, to_value};

use super::worker::{Reply, Request, VARIABLE};
use super::{cluster, gpus, rank, rdma, tcp};

pub fn is_this_process() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

pub fn serve() -> ExitCode {
    _ = set_parent_process_death_signal(Some(Signal::KILL));
    rank::collect_warnings();
    std::thread::scope(|scope| {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            scope.spawn(move || {
                let reply =
                    std::panic::catch_unwind(|| answer(&line)).unwrap_or_else(|_| std::process::exit(101));
                println!("\n{}", serde_json::json!(reply.map_or_else(failure, Reply::Done)));
            });
        }
        rank::abort();
    });
    ExitCode::SUCCESS
}

fn answer(request: &str) -> Result<Value> {
    Ok(match serde_json::from_str(request)? {
        Request::Driver => to_value(gpus::inventory()?),
        Request::Interfaces => to_value(tcp::interfaces()?),
        Request::RdmaPorts => to_value(rdma::ports()),
        Request::NearestDevices(devices) => to_value(rdma::nearest_devices(&devices)?),
        Request::AllReduce(part) => to_value(part.play()?),
        Request::Nics => to_value(cluster::nics()?),
        Request::Exchange(exchange) => to_value(exchange.rate()?),
    }?)
}

fn failure(error: anyhow::Error) -> Reply {
    match error.downcast_ref().map(allfold::Error::kind) {
        Some(ErrorKind::Peer) => Reply::Echo(format!("{error:#}")),
        _ => Reply::Failed(format!("{error:#}")),
    }
}
