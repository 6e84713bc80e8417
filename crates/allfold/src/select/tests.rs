use allfold_exec::{DataType, Reduction};
use allfold_plan::Algorithm::*;
use allfold_topology::Machine;

use super::cluster::Description;
use super::*;
use crate::settings::tests::with;
use crate::state::agreement::Gpu;

type Variables<'a> = &'a [(&'a str, &'a str)];

const KIB: usize = 1 << 10;
const HGX: &str = include_str!("../../../../topology/machines/8xh200.xml");
const TWO_SOCKETS: &str = include_str!("../../../../topology/machines/8xrtx4090.xml");

/// Ranks that all lie on one GPU, or all on the host.
fn together(ranks: usize, on_gpu: bool, variables: Variables) -> Selector {
    let (settings, machine) = (with(variables).unwrap(), Machine::assumed(1, false));
    let gpu = on_gpu.then_some(Gpu { uuid: [0; 16], multiprocessors: 132 });
    let agreement = Agreement::reach(&vec![RankInfo::new(0, gpu, settings.clone()); ranks]).unwrap();
    let members = (0..ranks).map(|rank| (rank, on_gpu.then(|| machine.gpus()[0]))).collect();
    let cluster = Cluster::new(vec![Description::new(&machine, members, |_, _| on_gpu, false, true)], None);
    Selector::new(0, agreement, links::layout(&agreement), on_gpu, settings, cluster)
}

fn imagine(text: &str, hosts: usize, variables: Variables) -> Selector {
    Selector::imagine(&Machine::parse(text).unwrap(), hosts, true, with(variables).unwrap()).unwrap()
}

/// Eight GPUs with one or two NVLinks to four others.
fn cube_mesh() -> String {
    let links = |a: usize| (1..5).map(move |bits| (a ^ bits, [0, 1, 1, 2, 2][bits]));
    let link = |(to, count)| format!(r#"<nvlink target="0:{to}:0.0" count="{count}"/>"#);
    let gpu = |at| {
        format!(
            r#"<pci busid="0:{at}:0.0"><gpu sm="70">{}</gpu></pci>"#,
            String::from_iter(links(at).map(link))
        )
    };
    format!(r#"<system><cpu numaid="0">{}</cpu></system>"#, String::from_iter((0..8).map(gpu)))
}

/// The algorithms for every size, without repeats.
fn algorithms(selector: &Selector, collective: Collective) -> Vec<Algorithm> {
    let mut all: Vec<_> = (0..63).map(|power| selector.choose(collective, 1 << power >> 7, None).0).collect();
    all.dedup();
    all
}

#[test]
fn the_measured_choices_hold() {
    use Collective::*;
    use DataType::{F8E4M3, F32, U8};
    use Protocol::*;
    use Traffic::{AllPairs as StraightLine, Collective as Interpreted};
    let [one_ll, one_ll128, two_ll, two_ll128] =
        [(OneShot, Ll), (OneShot, Ll128), (TwoShot, Ll), (TwoShot, Ll128)];
    let [one_simple, two_simple] = [(OneShot, Simple), (TwoShot, Simple)];
    // The last size of one choice, and the choices on both sides of it.
    for (ranks, on_gpu, collective, data_type, last, traffic, expected) in [
        (2, true, AllReduce, F32, 256 * KIB, StraightLine, [one_ll, one_ll128]),
        (2, true, AllReduce, F32, 3072 * KIB, StraightLine, [one_ll128, two_ll128]),
        (4, true, AllReduce, F32, 128 * KIB, StraightLine, [one_ll, two_ll]),
        (4, true, AllReduce, F32, 512 * KIB, StraightLine, [two_ll, two_ll128]),
        (8, true, AllReduce, F32, 16 * KIB, StraightLine, [one_ll, two_ll]),
        (8, true, AllReduce, F32, 240 * KIB / 7 * 8, StraightLine, [two_ll, two_ll128]),
        (8, true, AllReduce, F32, 1 << 34, StraightLine, [two_ll128; 2]),
        (4, true, ReduceScatter, F32, 128 * KIB, StraightLine, [one_ll, one_ll128]),
        (4, true, AllToAll, U8, 128 * KIB - 1, StraightLine, [one_ll, one_ll128]),
        (5, true, ReduceScatter, F32, 60 * KIB, StraightLine, [one_ll, one_ll128]),
        (5, true, AllGather, F32, 48 * KIB, StraightLine, [one_ll, one_ll128]),
        (2, true, AllReduce, U8, 256 * KIB, StraightLine, [one_ll, one_ll128]),
        (2, true, AllReduce, F8E4M3, 256 * KIB, StraightLine, [one_ll, one_ll128]),
        (2, true, Broadcast(1), F32, 2048 * KIB, Interpreted, [two_ll128, two_simple]),
        (3, true, Broadcast(0), F32, 1 << 34, Interpreted, [two_ll128; 2]),
        (17, true, AllReduce, F32, 8 * KIB, Interpreted, [one_ll, two_ll]),
        (3, false, AllReduce, F32, 64 * KIB, Interpreted, [one_simple, two_simple]),
        (3, false, ReduceScatter, F32, 1 << 30, Interpreted, [one_simple; 2]),
    ] {
        let selector = together(ranks, on_gpu, &[]);
        let arithmetic = collective.reduces().then(|| Arithmetic::new(data_type, Reduction::Sum, ranks));
        let choices = [last, last + 4].map(|bytes| selector.choose(collective, bytes, arithmetic));
        assert_eq!(
            choices.map(|(it, class)| (it, class.protocol, class.traffic)),
            expected.map(|(algorithm, protocol)| (algorithm, protocol, traffic)),
            "{collective:?} among {ranks} ranks"
        );
    }
}

#[test]
fn a_ring_on_one_host_and_short_calls_get_their_own_links() {
    let traffic = |selector: &Selector, size| {
        let (operation, mapped) = (Operation::Collective(Collective::AllReduce), Mapped::default());
        let request = Request { operation, bytes: size * KIB, arithmetic: None, config: None, mapped };
        selector.select(&request).schedule.class.traffic
    };
    let ring = [("NCCL_ALGO", "Ring")];
    for selector in [together(4, true, &ring), together(8, true, &ring), imagine(HGX, 1, &ring)] {
        assert_eq!([1, 4 << 10].map(|size| traffic(&selector, size)), [Traffic::Ring; 2]);
    }
    for selector in [together(3, true, &ring), together(8, true, &[]), imagine(HGX, 1, &[])] {
        assert_eq!([1, 4 << 10].map(|size| traffic(&selector, size)), [Traffic::Short, Traffic::AllPairs]);
        assert_eq!(selector.layout.class(Traffic::Ring, Protocol::Ll128).queues.channels, 0);
    }
    assert_eq!(traffic(&imagine(&cube_mesh(), 1, &ring), 1), Traffic::Collective);
    assert_eq!(traffic(&imagine(HGX, 2, &ring), 1), Traffic::Wide);
}

#[test]
fn with_more_blocks_few_ranks_keep_to_ll_for_longer() {
    for (ranks, last) in [(2, 512 * KIB), (4, 224 * KIB)] {
        let selector = together(ranks, true, &[("NCCL_MAX_CTAS", "64")]);
        let protocols =
            [last, last + 4].map(|bytes| selector.choose(Collective::AllGather, bytes, None).1.protocol);
        assert_eq!(protocols, [Protocol::Ll, Protocol::Ll128], "among {ranks} ranks");
    }
}

#[test]
fn on_a_shared_gpu_sends_leave_ll_and_ipc_registrations_begin_at_the_measured_sizes() {
    for (ranks, in_ll, beyond_ll, for_ipc) in
        [(2, 128, 129, 16 << 10), (4, 32, 48, 7 << 10), (8, 12, 24, 2560)]
    {
        let selector = together(ranks, true, &[]);
        let protocols = [in_ll, beyond_ll].map(|size| selector.transfer_class(1, size * KIB).protocol);
        assert_eq!(protocols, [Protocol::Ll, Protocol::Ll128], "among {ranks} ranks");
        assert_eq!(selector.least_ipc_bytes(), for_ipc * KIB, "among {ranks} ranks");
    }
}

#[test]
fn of_two_ways_that_load_the_links_alike_a_long_call_takes_that_with_less_memory_traffic() {
    let gpu = |at: usize| {
        let link = format!(r#"<nvlink target="0:{}:0.0" count="18"/>"#, 1 - at);
        format!(r#"<pci busid="0:{at}:0.0"><gpu sm="90">{link}</gpu></pci>"#)
    };
    let pair = format!(r#"<system><cpu numaid="0">{}{}</cpu></system>"#, gpu(0), gpu(1));
    let selector = imagine(&pair, 1, &[("NCCL_MAX_CTAS", "32")]);
    assert_eq!(selector.choose(Collective::AllReduce, 256 << 20, None).0, TwoShot);
}

#[test]
fn the_choices_for_eight_h100_on_nvswitch_hold() {
    use Protocol::*;
    let (selector, sum) = (imagine(HGX, 1, &[]), Some(Arithmetic::new(DataType::F32, Reduction::Sum, 8)));
    let choices = [1, 64, 1 << 10, 16 << 10, 256 << 10].map(|size| {
        let (algorithm, class) = selector.choose(Collective::AllReduce, size * KIB, sum);
        (algorithm, class.protocol)
    });
    assert_eq!(
        choices,
        [(OneShot, Ll), (OneShot, Ll), (TwoShot, Ll128), (TwoShot, Ll128), (TwoShot, Simple)]
    );
    assert_eq!(selector.agreement.ctas, 24);
    assert_eq!([selector.least_window_bytes(), selector.least_ipc_bytes()], [16 << 20, 64 << 20]);
}

#[test]
fn fully_connected_ranks_reduce_in_rank_order_unless_told_otherwise() {
    assert_eq!(algorithms(&imagine(HGX, 1, &[]), Collective::AllReduce), [OneShot, TwoShot]);
    assert_eq!(algorithms(&imagine(HGX, 1, &[]), Collective::ReduceScatter), [OneShot]);
    assert_eq!(algorithms(&imagine(HGX, 1, &[("NCCL_ALGO", "Ring")]), Collective::AllReduce), [Ring]);
    assert_eq!(algorithms(&imagine(HGX, 1, &[("NCCL_ALGO", "Tree")]), Collective::ReduceScatter), [OneShot]);
}

#[test]
fn reproducible_reduces_outrank_everything() {
    for variables in
        [&[("ALLFOLD_REPRODUCIBLE", "1"), ("NCCL_ALGO", "Ring")][..], &[("ALLFOLD_REPRODUCIBLE", "1")]]
    {
        for selector in
            [together(4, false, variables), imagine(&cube_mesh(), 1, variables), imagine(HGX, 3, variables)]
        {
            for collective in Collective::all(1) {
                assert!(algorithms(&selector, collective).iter().all(|it| it.keeps_rank_order(collective)));
            }
            assert!(variables.len() == 1 || algorithms(&selector, Collective::AllGather) == [Ring]);
        }
    }
}

#[test]
fn large_calls_avoid_direct_paths_where_those_are_slow() {
    // Halving sends less between the sockets than a ring does.
    for (text, large) in [(&cube_mesh()[..], Ring), (TWO_SOCKETS, HalvingDoubling)] {
        let chosen = algorithms(&imagine(text, 1, &[]), Collective::AllReduce);
        assert_eq!((chosen[0], chosen[chosen.len() - 1]), (OneShot, large));
    }
    let plans = Ring.plans(Collective::AllReduce, &imagine(&cube_mesh(), 1, &[]).programs.placement).unwrap();
    for (rank, plan) in plans.iter().enumerate() {
        let sent = |bits| {
            plan.stages().flat_map(|it| Vec::from_iter(it.sends())).filter(|peer| peer ^ rank == bits).count()
        };
        assert_eq!([1, 2, 3, 4, 5, 6, 7].map(sent), [1, 1, 2, 2, 0, 0, 0].map(|links| links * sent(1)));
    }
}

#[test]
fn a_gpu_with_no_near_nic_sends_through_a_neighbour() {
    let without = |line: &&str| !["mlx5_0", "mlx5_5"].iter().any(|name| line.contains(name));
    let text = String::from_iter(HGX.lines().filter(without));
    for (disabled, relayed) in [("0", &[0, 5][..]), ("1", &[])] {
        let selector = imagine(&text, 2, &[("NCCL_PXN_DISABLE", disabled)]);
        for collective in [Collective::AllReduce, Collective::AllGather] {
            let plans = RailShot.plans(collective, &selector.programs.placement).unwrap();
            let crosses = |rank: usize| {
                plans[rank].stages().flat_map(|it| Vec::from_iter(it.sends())).any(|peer| peer >= 8)
            };
            assert_eq!(Vec::from_iter((0..8).filter(|&rank| !crosses(rank))), relayed);
        }
    }
}

#[test]
fn beside_a_network_a_host_s_ranks_keep_their_protocols_and_windows() {
    let selector = imagine(HGX, 2, &[]);
    let select = |operation, bytes, windows| {
        let mapped = Mapped { windows, ipc: false };
        let Selection { schedule, path } =
            selector.select(&Request { operation, bytes, arithmetic: None, config: None, mapped });
        (schedule.class.protocol, matches!(path, Path::DirectResults))
    };
    let all_reduce =
        |size, windows| select(Operation::Collective(Collective::AllReduce), size * KIB, windows);
    assert_eq!(
        [1, 1 << 10].map(|size| all_reduce(size, true)),
        [(Protocol::Ll, false), (Protocol::Ll128, false)]
    );
    assert_eq!(
        [true, false].map(|it| all_reduce(16 << 10, it)),
        [true, false].map(|it| (Protocol::Simple, it))
    );
    let send = |peer| select(Operation::Transfer(peer, allfold_transports::Direction::Send), KIB, true).0;
    assert_eq!([7, 8].map(send), [Protocol::Ll, Protocol::Simple]);
}

#[test]
fn data_keeps_to_its_rail_if_asked() {
    let selector = imagine(HGX, 4, &[("NCCL_CROSS_NIC", "0")]);
    for collective in [Collective::AllReduce, Collective::ReduceScatter, Collective::Broadcast(9)] {
        for algorithm in algorithms(&selector, collective) {
            for (rank, plan) in
                algorithm.plans(collective, &selector.programs.placement).unwrap().iter().enumerate()
            {
                let mut peers = plan.stages().flat_map(|it| Vec::from_iter(it.sends()));
                assert!(peers.all(|peer| peer / 8 == rank / 8 || peer % 8 == rank % 8), "{algorithm:?}");
            }
        }
    }
}

#[test]
fn a_ring_loads_all_nics_alike() {
    let all =
        [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter, Collective::Broadcast(3)];
    for (hosts, collective) in [2, 3, 4, 16].into_iter().flat_map(|hosts| all.map(|it| (hosts, it))) {
        let placement = imagine(HGX, hosts, &[]).programs.placement;
        let plans = Ring.plans(collective, &placement).unwrap();
        allfold_plan::check(collective, &plans).unwrap();
        let sent = |rank: usize| {
            plans[rank]
                .stages()
                .flat_map(|it| Vec::from_iter(it.sends()))
                .filter(|peer| peer / 8 != rank / 8)
                .count()
        };
        let loads = Vec::from_iter((8..16).map(sent));
        let (least, most) = (loads.iter().min().unwrap(), loads.iter().max().unwrap());
        assert!(
            10 * least >= 9 * most || (*most <= 2 && least + 1 >= *most),
            "{collective:?} on {hosts} hosts: {loads:?}"
        );
    }
}

#[test]
fn every_rank_chooses_alike_whatever_the_root() {
    let choices = |rank, root| {
        let mut selector = imagine(HGX, 2, &[]);
        selector.programs = Programs::new(selector.cluster.placement(), rank, selector.layout.clone());
        Collective::all(root).map(|collective| algorithms(&selector, collective))
    };
    assert_eq!(choices(0, 0), choices(11, 5));
}

#[test]
fn nccl_s_usual_buffer_sizes_do_not_lower_the_sizes_for_windows_and_ipc_registrations() {
    let selector = imagine(HGX, 1, &[("NCCL_BUFFSIZE", "4194304")]);
    assert_eq!([selector.least_window_bytes(), selector.least_ipc_bytes()], [16 << 20, 64 << 20]);
}

/// The remote peers of a rank that makes all-reduces of every size, and the GPU memory of its links and connectors.
fn cost_of_all_reduces(selector: &Selector) -> (usize, usize) {
    let (operation, layout) = (Operation::Collective(Collective::AllReduce), &selector.layout);
    let request = |power: u32| Request {
        operation,
        bytes: 1usize << power,
        arithmetic: None,
        config: None,
        mapped: Mapped::default(),
    };
    let links = BTreeSet::from_iter(
        (2..35).flat_map(|power| selector.remote_links(&request(power))).map(|it| (it.peer, it.traffic)),
    );
    let remote: usize = links.iter().map(|link| 2 * layout.proxied(&[link.1]).inbox_bytes()).sum();
    let table = layout.connector_count() * size_of::<allfold_kernels::Connector>();
    (links.len(), remote + layout.rank_bytes(8) + table)
}

#[test]
fn from_1024_to_16384_ranks_links_at_most_double_and_take_under_128_mib() {
    let [small, large] = [128, 2048].map(|hosts| {
        let first = imagine(HGX, hosts, &[]);
        // Rank 0's host is a leaf of the tree.
        let Selector { agreement, settings, cluster, programs, .. } = first;
        let mut inner =
            Selector::new(2 * hosts + 3, agreement, links::layout(&agreement), true, settings, cluster);
        inner.programs.too_long = programs.too_long;
        assert!(Collective::all(9).iter().all(|&it| !algorithms(&inner, it).is_empty()));
        cost_of_all_reduces(&inner)
    });
    println!("links and bytes: {small:?} at 1,024 ranks, and {large:?} at 16,384");
    assert!(large.0 <= 2 * small.0 && large.1.max(small.1) < 128 << 20, "{small:?} {large:?}");
}

#[test]
fn a_program_with_no_room_in_a_block_is_not_chosen() {
    let [few, many] = [17, 512].map(|hosts| imagine(HGX, hosts, &[("NCCL_ALGO", "PAT")]));
    assert_eq!(algorithms(&few, Collective::AllGather), [Pat]);
    assert!(!algorithms(&many, Collective::AllGather).contains(&Pat));
    assert_eq!(algorithms(&many, Collective::Broadcast(700)), [Pat]);
}
