//! Judges rings by the machine's own lists of links, with none of the library's paths.

use std::collections::BTreeMap;

use allfold_topology::{Machine, Peer};

/// Asserts that each ring visits every GPU once, and that no link carries more than it can.
/// Returns the speed of all rings together.
pub fn check_rings(machine: &Machine) -> f64 {
    let (gpus, rings) = (machine.gpus(), machine.rings());
    let nvlink =
        |gpu, peer| machine.nvlinks.iter().find(|it| (it.gpu, it.peer) == (gpu, peer)).map(|it| it.speed);
    let mut spare = BTreeMap::new();
    for ring in &rings {
        let mut visited = ring.order.clone();
        visited.sort();
        assert!(visited.into_iter().eq(0..gpus.len()), "{ring:?}");
        for (at, &from) in ring.order.iter().enumerate() {
            let (from, to) = (gpus[from], gpus[ring.order[(at + 1) % gpus.len()]]);
            let mut carry = |link: String, speed: f64| {
                let left = spare.entry(link.clone()).or_insert(speed);
                *left -= ring.speed;
                assert!(*left > -1e-6, "{link} is oversubscribed by {rings:?}");
            };
            if let Some(speed) = nvlink(from, Peer::Gpu(to)) {
                carry(format!("{from} to {to}"), speed);
            } else if let Some((up, down)) = nvlink(from, Peer::Switch).zip(nvlink(to, Peer::Switch)) {
                carry(format!("{from} to the switch"), up);
                carry(format!("the switch to {to}"), down);
            } else {
                for (way, own, other) in [("up from", from, to), ("down to", to, from)] {
                    if let Some(speed) = nvlink(own, Peer::Cpu) {
                        carry(format!("{way} {own}"), speed);
                        continue;
                    }
                    for node in
                        machine.ancestry(own).filter(|&node| machine.ancestry(other).all(|it| it != node))
                    {
                        carry(format!("{way} {node}"), machine.nodes[node].speed.unwrap_or(f64::INFINITY));
                    }
                }
            }
        }
    }
    assert_eq!(rings.is_empty(), gpus.len() < 2);
    (rings.iter().map(|ring| ring.speed).sum::<f64>() * 100.0).round() / 100.0
}

/// For each GPU, its NIC's name and the bus id of any relay.
pub fn uplinks(machine: &Machine) -> Vec<String> {
    let describe = |uplink: allfold_topology::Uplink| {
        let allfold_topology::Kind::Nic { name } = &machine.nodes[uplink.nic].kind else { panic!("no NIC") };
        let relay = uplink.relay.map(|relay| format!(" by {}", machine.nodes[relay].bus_id.unwrap()));
        format!("{name}{}", relay.unwrap_or_default())
    };
    machine.uplinks().into_iter().map(|uplink| uplink.map_or("none".into(), describe)).collect()
}
