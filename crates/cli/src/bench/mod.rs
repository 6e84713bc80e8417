//! `allfold bench`. Rank 0 reports.

mod options;
mod report;

use allfold_harness::ranks::{Worker, stop_at_fault};
use allfold_harness::{Endpoint, Library, Site};
use anyhow::{Result, ensure};

pub use self::options::{Kind, Options};
pub use self::report::bus_factor;
use self::report::{Measured, Report};
use crate::sweep::{Bench, Contender};

pub fn run(options: &Options) -> Result<()> {
    let check = |ranks| options.cases(ranks).and_then(|_| libraries(options)).map(drop);
    options.sweep.launch(check, |worker, site| run_rank(options, worker, site))
}

/// allfold, and then the library that it is compared with.
fn libraries(options: &Options) -> Result<Vec<Library>> {
    let other = options.against.as_deref().map(Library::load).transpose()?;
    let fits =
        options.sweep.host && !options.sweep.has_threads() && matches!(options.collective, Kind::AllReduce);
    ensure!(
        fits || !other.is_some_and(|it| it.only_all_reduces),
        "MPI is compared on all_reduce with --host, under mpirun"
    );
    Ok([Library::ALLFOLD].into_iter().chain(other).collect())
}

fn run_rank(options: &Options, mut worker: Worker, site: &Site) -> Result<()> {
    let (rank, ranks) = (worker.index, worker.workers);
    let (cases, libraries, mut peers) = (options.cases(ranks)?, libraries(options)?, Vec::new());
    for library in &libraries {
        let comm = library.join(library.share_id(&mut worker.bootstrap, rank == 0)?, rank, ranks)?;
        peers.push((library, Endpoint { comm, rank, stream: site.stream() }));
    }
    if site.gpu().is_some() {
        let comm = peers[0].1.comm;
        stop_at_fault(comm.0, rank, move || Library::allfold_fault(comm));
    }
    let contenders = peers.iter().map(|&(library, endpoint)| -> Contender {
        Box::new(move |case, buffers| {
            // SAFETY: a bench's buffers hold its cases.
            let call = |&(input, output): &_| unsafe {
                library.call(case, case.operator as i32, endpoint, input, output)
            };
            match buffers {
                [lone] => call(lone),
                _ => library.group(|| buffers.iter().try_for_each(call)),
            }
        })
    });
    let contenders: Vec<_> = contenders.collect();

    let largest = cases.iter().map(|case| options.layout().bytes(case)).max().unwrap_or(0);
    let allocate = || {
        if options.has_windows() {
            libraries[libraries.len() - 1].allocate(largest)
        } else {
            site.allocate(largest)
        }
    };
    let (buffers, mut windows) = ([allocate()?, allocate()?], Vec::new());
    for (library, endpoint) in peers.iter().filter(|_| options.has_windows()) {
        for buffer in &buffers {
            // SAFETY: each communicator is its library's, and ends after the windows.
            windows.push(unsafe { library.register(endpoint.comm, buffer) }?);
        }
    }
    let mut bench = Bench::new(&options.sweep, options.layout(), worker, site, buffers);
    let hosts = || Library::allfold_hosts(peers[0].1.comm);
    let mut report =
        (rank == 0).then(|| Report::new(options, hosts(), site, &libraries, cases.len())).transpose()?;
    for case in &cases {
        let mut measure = |in_place| {
            let timings = bench.measure(case, in_place, &contenders)?;
            anyhow::Ok(Measured { timings, choice: Library::allfold_choice(peers[0].1.comm) })
        };
        let in_place = case.in_place_offsets(rank).filter(|_| !options.out_of_place_only);
        let (out_of_place, in_place) = (measure(None)?, in_place.map(|it| measure(Some(it))).transpose()?);
        report.iter_mut().try_for_each(|report| report.add(case, &out_of_place, in_place.as_ref()))?;
    }
    bench.barrier()?;
    windows.into_iter().try_for_each(|deregister| deregister())?;
    // SAFETY: each communicator is its library's.
    peers.iter().try_for_each(|(library, endpoint)| unsafe { library.destroy(endpoint.comm) })?;
    report.map_or(Ok(()), Report::finish)
}
