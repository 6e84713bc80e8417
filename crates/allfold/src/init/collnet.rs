//! Joins the ranks of each rail in a group whose data the net plugin sums. If any step fails on any rank, all go on without.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use allfold_control::Bootstrap;
use allfold_cuda::{Context, relax_capture_mode};
use allfold_kernels::Connector;
use allfold_plugins::Job;
use allfold_plugins::net::collnet::{CollNet, Listener};
use allfold_plugins::net::{Address, Net};
use allfold_transports::Layout;
use allfold_transports::net::Proxies;
use allfold_transports::net::collnet::Rail;

use crate::error::Result;
use crate::state::consensus::{self, Step, Stop, agree, gather};

const ROUND: Duration = Duration::from_millis(100);

pub(super) struct Member {
    pub job: Job,
    /// If one joins the hosts, with the name of the rank's device.
    pub plugin: Option<(Arc<Net>, String)>,
    /// The ranks of its rail, if it is on one.
    pub rail: Option<Vec<usize>>,
    /// It is current.
    pub context: Option<Context>,
    pub timeout: Duration,
}

impl Member {
    /// Fills in the connectors of the rank's link to itself. Says for each summand whether the network sums it.
    pub fn join(
        &self,
        proxies: &Proxies,
        layout: &Layout,
        table: &mut [Connector],
        bootstrap: &mut Bootstrap,
    ) -> Result<[bool; 3]> {
        let mut attempt = || {
            let rail = self.connect(bootstrap)?;
            let (name, own) =
                (rail.as_ref().map(|it| it.plugin().to_owned()), rail.as_ref().map(Rail::can_sum));
            let offers = gather(own.transpose(), bootstrap)?;
            let opened = agree(rail.map(|it| proxies.open_collnet(it, layout)).transpose(), bootstrap)?;
            Layout::fill(table, &opened.unwrap_or_default());
            name.inspect(|name| log::info!("rank {} has the CollNet plugin {name}", self.job.rank));
            Ok(std::array::from_fn(|at| offers.iter().flatten().all(|it| it[at])))
        };
        Ok(consensus::outcome(attempt())?.unwrap_or_else(|why| {
            if self.job.rank == 0 {
                log::warn!("CollNet is asked for, but not used: {why}");
            }
            [false; 3]
        }))
    }

    fn listen(&self) -> io::Result<Option<(Listener, Address)>> {
        let (net, device) =
            self.plugin.clone().ok_or_else(|| io::Error::other("no net plugin joins the hosts"))?;
        self.rail.as_ref().map(|_| CollNet::start(net, self.job)?.listen(&device)).transpose()
    }

    /// The plugin waits for all members, and nothing can stop it. So it does that on a thread, which is left behind if another rank fails.
    fn connect(&self, bootstrap: &mut Bootstrap) -> Step<Option<Rail>> {
        let own = self.listen();
        let addresses =
            gather(own.as_ref().map(|it| it.as_ref().map_or(Vec::new(), |it| it.1.to_vec())), bootstrap)?;
        let (sender, outcome) = mpsc::channel();
        let start = |((listener, _), rail): ((Listener, _), &Vec<usize>)| {
            let addresses = Vec::from_iter(
                rail.iter().map(|&it| Address::try_from(&addresses[it][..]).expect("it listens")),
            );
            let place = rail.iter().position(|&it| it == self.job.rank).expect("it is on its rail");
            let Self { context, timeout, .. } = *self;
            let connect = move || {
                let _entered = context.map(Context::enter).transpose().map_err(io::Error::other)?;
                _ = sender.send(
                    listener.connect(&addresses, place).and_then(|group| Rail::new(group, place, timeout)),
                );
                io::Result::Ok(())
            };
            std::thread::Builder::new().name("allfold-collnet".into()).spawn(|| relax_capture_mode(connect))
        };
        agree(own.ok().flatten().zip(self.rail.as_ref()).map(start).transpose(), bootstrap)?;

        let mut rail = None;
        for _ in 0..=self.timeout.as_millis() / ROUND.as_millis() {
            let waits = self.rail.is_some() && rail.is_none();
            let news = waits.then(|| outcome.recv_timeout(ROUND).ok()).flatten().transpose();
            let own = news.map(|new| {
                rail = new.or(rail.take());
                self.rail.is_none() || rail.is_some()
            });
            if gather(own, bootstrap)?.iter().all(|&it| it) {
                return Ok(rail);
            }
        }
        Err(Stop::Declined("the plugin has not joined the hosts (see ALLFOLD_HOST_TIMEOUT)".into()))
    }
}
