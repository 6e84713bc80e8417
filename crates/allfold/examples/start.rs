//! The four ways to start ranks, each with a checked all-reduce. For GPUs, use `Location::Gpu` and cudarc's buffers.

use std::thread::spawn;

use allfold::{Builder, Communicator, Group, Host, Location, Op, Reduction, Result, UniqueId};

const RANKS: usize = 4;

fn main() -> Result<()> {
    sum(&Communicator::in_process(&[Location::Host; RANKS])?)?;
    println!("one thread for all ranks: the sums are right");

    // A process would get the id as text, or call `Builder::from_launcher`.
    launch("a thread for each rank", RANKS, |thread, id| sum(&[join(id, thread)?]))?;

    launch("two ranks in each thread", RANKS / 2, |thread, id| {
        // A join waits for all ranks, so the two must overlap.
        let second = spawn(move || join(id, 2 * thread + 1));
        sum(&[join(id, 2 * thread)?, second.join().expect("no panic")?])
    })?;

    launch("two communicators for each rank", RANKS, |thread, id| {
        let all = join(id, thread)?;
        let half = all.split(Some(thread as u32 % 2), 0)?.join()?.expect("the rank has a colour");
        sum(&[half])?;
        sum(&[all])
    })
}

fn join(id: UniqueId, rank: usize) -> Result<Communicator> {
    Builder::new(id, rank, RANKS, Location::Host)?.join()
}

/// A thread that drives several ranks makes their calls in one group.
fn sum(communicators: &[Communicator]) -> Result<()> {
    let mut values: Vec<_> = communicators.iter().map(|it| [it.rank() as u64]).collect();
    let mut group = Group::new();
    for (communicator, value) in communicators.iter().zip(&mut values) {
        group.add(communicator, Op::all_reduce_in_place(&Host, value, Reduction::Sum))?;
    }
    group.submit()?;
    let expected = (0..communicators[0].ranks() as u64).sum::<u64>();
    assert!(values.iter().all(|&value| value == [expected]));
    Ok(())
}

fn launch(title: &str, threads: usize, work: fn(usize, UniqueId) -> Result<()>) -> Result<()> {
    let id = UniqueId::generate()?;
    let threads: Vec<_> = (0..threads).map(|thread| spawn(move || work(thread, id))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?;
    println!("{title}: the sums are right");
    Ok(())
}
