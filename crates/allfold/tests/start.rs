//! Starting ranks, and the options of one communicator.

use std::time::Duration;

use allfold::{Builder, Communicator, ErrorKind, Group, Host, Location, Op, Reduction, UniqueId};

/// Joins two ranks, each with its own options.
fn pair(set: impl Fn(usize, Builder) -> Builder) -> [allfold::Result<Communicator>; 2] {
    let id = UniqueId::fresh(false).unwrap();
    let builders = [0, 1].map(|rank| set(rank, Builder::new(id, rank, 2, Location::Host).unwrap()));
    builders.map(|builder| std::thread::spawn(|| builder.join())).map(|thread| thread.join().unwrap())
}

#[test]
fn one_thread_drives_all_ranks_of_a_process() {
    let (ranks, mut data) = (Communicator::in_process(&[Location::Host; 3]).unwrap(), [[1], [20], [300]]);
    let mut group = Group::new();
    for (communicator, data) in ranks.iter().zip(&mut data) {
        group.add(communicator, Op::all_reduce_in_place(&Host, data, Reduction::Sum)).unwrap();
    }
    group.submit().unwrap();
    assert_eq!(data, [[321]; 3]);
}

#[test]
fn no_locations_and_no_id_are_errors() {
    assert_eq!(Communicator::in_process(&[]).err().unwrap().kind(), ErrorKind::Argument);
    assert!("c0ffee".parse::<UniqueId>().unwrap_err().to_string().contains("256 hexadecimal digits"));
}

#[test]
fn a_barrier_that_a_rank_misses_times_out_and_names_it() {
    let [first, _late] = pair(|_, builder| builder.timeout(Duration::from_secs(3))).map(Result::unwrap);
    let error = first.run(Op::barrier(&Host)).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
}

#[test]
fn ranks_must_agree_on_reproducible_sums() {
    for outcome in pair(|rank, builder| builder.reproducible(rank == 1)) {
        let text = outcome.err().unwrap().to_string();
        assert!(text.contains("ALLFOLD_REPRODUCIBLE is 1 on rank 1"), "{text}");
    }
}
