//! The addresses and ports on which a process may listen.

use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::{Variables, bad_setting};

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    /// 0 if the speed is not known.
    pub megabits: u32,
}

impl Interface {
    /// Less is better.
    pub(super) fn standing(&self) -> impl Ord + use<> {
        const LOCAL_BRIDGES: [&str; 5] = ["docker", "br-", "virbr", "cni", "veth"];
        let is_bridge = LOCAL_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix));
        let class = (self.address.is_loopback(), is_bridge, !self.name.starts_with("ib"));
        (class, std::cmp::Reverse(self.megabits), self.address.is_ipv6())
    }
}

/// The addresses of interfaces that are up. Link-local ones are left out, since they mean nothing elsewhere.
pub(super) fn of_host() -> io::Result<Vec<Interface>> {
    let describe = |found: if_addrs::Interface| {
        let speed =
            std::fs::read_to_string(format!("/sys/class/net/{}/speed", found.name)).unwrap_or_default();
        Interface { address: found.ip(), megabits: speed.trim().parse().unwrap_or(0), name: found.name }
    };
    Ok(if_addrs::get_if_addrs()?
        .into_iter()
        .filter(|it| it.is_oper_up() && !it.is_link_local())
        .map(describe)
        .collect())
}

/// Those that the settings allow, best first.
pub(super) fn select(all: &[Interface], variable: Variables) -> io::Result<Vec<Interface>> {
    let (names, family) = (variable("NCCL_SOCKET_IFNAME"), variable("NCCL_SOCKET_FAMILY"));
    let ipv6 = match family.as_deref().map(str::to_uppercase).as_deref() {
        None => None,
        Some("AF_INET") => Some(false),
        Some("AF_INET6") => Some(true),
        Some(_) => {
            let family = family.unwrap_or_default();
            return Err(bad_setting(format!(
                "NCCL_SOCKET_FAMILY is {family:?}, but must be AF_INET or AF_INET6"
            )));
        }
    };
    let mut chosen = all.to_vec();
    chosen.retain(|it| ipv6.is_none_or(|ipv6| ipv6 == it.address.is_ipv6()));
    chosen.retain(|it| names.as_ref().is_none_or(|names| names_device(names, &it.name, None)));
    chosen.sort_by_key(|it| (it.standing(), it.address));
    chosen.dedup_by_key(|it| it.address);
    if chosen.is_empty() && (names.is_some() || family.is_some()) {
        let settings = [("NCCL_SOCKET_IFNAME", names), ("NCCL_SOCKET_FAMILY", family)];
        let settings: Vec<_> =
            settings.iter().flat_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))).collect();
        let all: Vec<_> = all.iter().map(|it| format!("{} {}", it.name, it.address)).collect();
        return Err(bad_setting(format!(
            "no interface fits {}; the host has: {}",
            settings.join(" and "),
            all.join(", ")
        )));
    }
    Ok(chosen)
}

/// Reads a list as `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA` have it: prefixes, or whole names after `=`, and
/// after `^` those to leave out. If the device has ports, a name may end in one, as in `mlx5_0:1`.
pub fn names_device(list: &str, name: &str, port: Option<u8>) -> bool {
    let (negated, list) = list.strip_prefix('^').map_or((false, list), |list| (true, list.trim()));
    let mut words = list
        .split(',')
        .map(|word| word.trim().trim_start_matches('=').trim())
        .filter(|word| !word.is_empty());
    negated
        != words.any(|word| {
            let mut fields = word.splitn(if port.is_some() { 3 } else { 1 }, ':');
            let (word, number) =
                (fields.next().unwrap_or(word), fields.next().filter(|number| !number.is_empty()));
            (if list.starts_with('=') { name == word } else { name.starts_with(word) })
                && number.is_none_or(|it| it.parse().ok() == port)
        })
}

/// `None` leaves the choice to the system.
pub(super) fn ports(variable: Variables) -> io::Result<Option<RangeInclusive<u16>>> {
    let parse = |text: String| {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((&text, &text));
        let range = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
        range.filter(|range| *range.start() > 0 && !range.is_empty()).ok_or_else(|| {
            bad_setting(format!(
                "ALLFOLD_PORT_RANGE is {text:?}, but must be like 40000-40099, within 1 to 65535"
            ))
        })
    };
    variable("ALLFOLD_PORT_RANGE").map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str, value: &str) -> io::Result<String> {
        let all = [
            ("lo", "127.0.0.1", 0),
            ("docker0", "172.17.0.1", 0),
            ("eth1", "10.0.0.2", 1000),
            ("eth10", "fd00::2", 100_000),
            ("ib0", "10.1.0.2", 0),
        ];
        let all = all.map(|(name, address, megabits)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            megabits,
        });
        let chosen = select(&all, &|asked| (asked == name).then(|| value.into()))?;
        Ok(chosen.into_iter().map(|it| it.name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn interfaces_are_chosen_as_nccl_users_expect() {
        assert_eq!(chosen("", "").unwrap(), "ib0 eth10 eth1 docker0 lo");
        assert_eq!(chosen("NCCL_SOCKET_FAMILY", "af_inet6").unwrap(), "eth10");
        for (list, names) in [
            ("eth1", "eth10 eth1"),
            ("=eth1", "eth1"),
            ("=eth1, =lo,", "eth1 lo"),
            ("^docker,lo", "ib0 eth10 eth1"),
            ("^=eth1,ib0", "eth10 docker0 lo"),
        ] {
            assert_eq!(chosen("NCCL_SOCKET_IFNAME", list).unwrap(), names, "{list}");
        }
        let text = chosen("NCCL_SOCKET_IFNAME", "bond").unwrap_err().to_string();
        assert!(text.contains("NCCL_SOCKET_IFNAME=bond") && text.contains("eth1 10.0.0.2"), "{text}");
        assert!(chosen("NCCL_SOCKET_FAMILY", "ipv4").unwrap_err().to_string().contains("AF_INET or"));
    }

    #[test]
    fn a_list_may_name_a_port() {
        let named = |list| {
            [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)]
                .map(|(name, port)| names_device(list, name, Some(port)))
        };
        assert_eq!(named("mlx5_1"), [true; 3]);
        assert_eq!(named("=mlx5_1:2"), [false, true, false]);
        assert_eq!(named("^mlx5:1"), [false, true, false]);
    }

    #[test]
    fn a_range_of_ports_is_read_as_people_type_it() {
        let read = |text: &str| ports(&|_| Some(text.into())).map_err(|error| error.to_string());
        for text in ["40000-40009", "40000 - 40009", "40000:40009"] {
            assert_eq!(read(text), Ok(Some(40000..=40009)));
        }
        assert_eq!(read("5000"), Ok(Some(5000..=5000)));
        for text in ["9-1", "0-5", "1-70000", "5,6"] {
            assert!(read(text).unwrap_err().contains(&format!("ALLFOLD_PORT_RANGE is {text:?}")));
        }
    }
}
