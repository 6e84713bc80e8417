//! The predictions, as JSON and as a table.

use allfold::forecast::Forecast;
use allfold::{Choice, Collective};
use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub format: u32,
    pub ranks: usize,
    /// None on one host.
    pub network: Option<Network>,
    pub predictions: Vec<Row>,
    pub assumptions: Vec<String>,
}

#[derive(Serialize)]
pub struct Network {
    pub kind: &'static str,
    /// Of a host's NICs together, if the file does not tell.
    pub assumed_speed: Option<f64>,
}

#[derive(Serialize)]
pub struct Row {
    pub size: usize,
    #[serde(flatten)]
    pub chosen: Figures,
    /// The fastest first, if they were asked for.
    pub algorithms: Vec<Figures>,
}

#[derive(Serialize)]
pub struct Figures {
    #[serde(flatten)]
    choice: Choice,
    time_us: f64,
    links_us: f64,
    busbw: f64,
    bound: &'static str,
    /// For each GPU of the host that sends the most, and of the one that sends the least.
    nic_bytes: Vec<u64>,
    least_nic_bytes: Vec<u64>,
}

impl Figures {
    pub fn new(Forecast { choice, time, link_time, bound, nic_bytes }: Forecast, bus_bytes: f64) -> Self {
        let rounded = |time: f64| (time * 10.0).round() / 10.0;
        let [least_nic_bytes, nic_bytes] =
            nic_bytes.map(|host| host.into_iter().map(|it| it.round() as u64).collect());
        Self {
            nic_bytes,
            least_nic_bytes,
            choice,
            time_us: rounded(time),
            links_us: rounded(link_time),
            busbw: bus_bytes / time / 1e3,
            bound,
        }
    }

    fn line(&self, label: &str, size: usize) -> String {
        let Self {
            choice: Choice { algorithm, protocol, channels, .. },
            time_us,
            links_us,
            busbw,
            bound,
            ..
        } = self;
        let (algorithm, algbw) = (algorithm.unwrap_or_default(), size as f64 / time_us / 1e3);
        format!(
            "{label:>13}  {algorithm:<15} {protocol:<8} {time_us:>12.1} {links_us:>12.1} {algbw:>12.2} {channels:>8} {busbw:>12.2}  {bound}\n"
        )
    }
}

impl Report {
    pub fn table(&self, collective: Collective, hosts: usize) -> String {
        let hosts = self
            .network
            .as_ref()
            .map_or("one host".into(), |it| format!("{hosts} hosts joined by {}", it.kind));
        let mut text = format!(
            "A prediction, not a measurement: {} on {} ranks, {hosts}.\n\n",
            collective.name(),
            self.ranks
        );
        text += "     size (B)  algorithm       protocol    time (us)   links (us) algbw (GB/s) channels busbw (GB/s)  bound\n";
        for Row { size, chosen, algorithms } in &self.predictions {
            text += &chosen.line(&size.to_string(), *size);
            let others = algorithms.iter().filter(|it| it.choice.algorithm != chosen.choice.algorithm);
            text.extend(others.map(|it| it.line("or", *size)));
        }
        if let Some(Row { size, chosen, .. }) = self.predictions.last().filter(|_| self.network.is_some()) {
            let list = |host: &[u64]| Vec::from_iter(host.iter().map(u64::to_string)).join(" ");
            text += &format!(
                "\nAt {size} B, the bytes that leave by each GPU's NIC:\n- on the host that sends the most: {}\n- on the host that sends the least: {}\n",
                list(&chosen.nic_bytes),
                list(&chosen.least_nic_bytes)
            );
        }
        text + "\nAssumptions:" + &String::from_iter(self.assumptions.iter().map(|it| format!("\n- {it}")))
    }
}
