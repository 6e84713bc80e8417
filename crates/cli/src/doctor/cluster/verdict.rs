//! Which NICs, and which paths between sound NICs, fall behind.

use serde::{Deserialize, Serialize};

use crate::doctor::report::Report;

/// A rate below this share of the median is slow.
const SLOW: f64 = 0.7;
const CHECK_NIC: &str = "See the speed that the link and its PCIe slot have trained to, their error counters, the cable and the \
                         switch's port. Stop other work on the host.";
const CHECK_PATH: &str =
    "Both NICs do well with other hosts, so see the switches, routes and firewalls between these two.";

#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub rails: Vec<Rail>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rail {
    pub name: String,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    pub partner: usize,
    /// In Gb/s.
    pub rate: Result<f64, String>,
}

impl Rail {
    fn best(&self) -> Option<f64> {
        self.samples.iter().filter_map(|it| it.rate.as_ref().ok().copied()).reduce(f64::max)
    }
}

pub fn judge(hosts: &[Host], report: &mut Report) {
    let mut rates = Vec::from_iter(hosts.iter().flat_map(|host| &host.rails).filter_map(Rail::best));
    rates.sort_by(f64::total_cmp);
    let median = rates.get(rates.len() / 2).copied().unwrap_or(0.0);
    let is_sound = |rail: &Rail| rail.best().is_some_and(|rate| rate >= SLOW * median);
    let behind = |rate: f64| format!("{rate:.2} Gb/s, where the median is {median:.2}");
    let most = hosts.iter().map(|it| it.rails.len()).fold(1, usize::max);

    for (rank, Host { name, rails }) in hosts.iter().enumerate() {
        if rails.len() < most {
            let detail = format!("it has only {} of {most} NICs up", rails.len());
            report.on("nic").of(name).warn(detail, "Run allfold doctor on that host.");
        }
        for (place, rail) in rails.iter().enumerate() {
            let subject = format!("{name} {}", rail.name);
            match (rail.best(), rail.samples.first().map(|it| &it.rate)) {
                (Some(_), _) if is_sound(rail) => {}
                (Some(rate), _) => report.on("nic").of(&subject).warn(behind(rate), CHECK_NIC),
                (None, Some(Err(cause))) => report.on("nic").of(&subject).fail(cause, CHECK_NIC),
                (None, _) => report.on("nic").of(&subject).skip("none of its partners has this rail"),
            }
            for Sample { partner, rate } in rail.samples.iter().filter(|it| rank < it.partner) {
                let other = &hosts[*partner];
                if is_sound(rail) && is_sound(&other.rails[place]) {
                    let entry = report.on("path").of(format!("{subject} to {}", other.name));
                    match rate {
                        Ok(rate) if *rate >= SLOW * median => {}
                        Ok(rate) => entry.warn(behind(*rate), CHECK_PATH),
                        Err(cause) => entry.fail(cause, CHECK_PATH),
                    }
                }
            }
        }
    }
    rates.retain(|&rate| rate >= SLOW * median);
    if let Some((least, most)) = rates.first().zip(rates.last()) {
        let sound = rates.len();
        report.on("nic").pass(format!("{sound} NICs exchange correct data at {least:.2} to {most:.2} Gb/s"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings among five hosts with two rails, in which all pairs have met.
    fn findings(rate: impl Fn([usize; 2], usize) -> Option<f64>) -> Vec<String> {
        let rail = |host: usize, rail| {
            let sample = |partner: usize| {
                let rate = rate([host.min(partner), host.max(partner)], rail).ok_or("no answer".into());
                Sample { partner, rate }
            };
            Rail {
                name: format!("eth{rail}"),
                samples: (0..5).filter(|&it| it != host).map(sample).collect(),
            }
        };
        let host = |host| Host { name: format!("node{host}"), rails: vec![rail(host, 0), rail(host, 1)] };
        let mut report = Report::new(true);
        judge(&Vec::from_iter((0..5).map(host)), &mut report);
        report.titles()
    }

    #[test]
    fn a_bad_nic_is_named_and_its_partners_are_not() {
        let with =
            |bad| findings(|pair, rail| if pair.contains(&3) && rail == 1 { bad } else { Some(400.0) });
        assert_eq!(with(Some(390.0)), ["Ok nic"]);
        assert_eq!(with(Some(200.0)), ["Warning nic node3 eth1", "Ok nic"]);
        assert_eq!(with(None), ["Failed nic node3 eth1", "Ok nic"]);
    }

    #[test]
    fn a_bad_path_between_sound_nics_is_named_once() {
        let with = |bad| findings(|pair, rail| if (pair, rail) == ([1, 4], 0) { bad } else { Some(400.0) });
        assert_eq!(with(Some(200.0)), ["Warning path node1 eth0 to node4", "Ok nic"]);
        assert_eq!(with(None), ["Failed path node1 eth0 to node4", "Ok nic"]);
    }

    #[test]
    fn a_whole_rail_that_is_slow_is_named() {
        assert_eq!(findings(|_, rail| Some([400.0, 100.0][rail])).len(), 6);
    }
}
