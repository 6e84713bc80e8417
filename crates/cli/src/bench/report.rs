//! The table, or the JSON document, and the progress bar.

use std::collections::BTreeSet;
use std::io::Write;

use allfold::{Choice, Collective};
use allfold_harness::{Case, Library, Operation, Site};
use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;

use super::options::{Kind, OPERATOR_NAMES, Options, TYPE_NAMES};
use crate::sweep::{Timing, progress_bar, size};

/// One case, in place or out of place.
pub struct Measured {
    /// allfold's, and then the other library's.
    pub timings: Vec<Timing>,
    pub choice: Option<Choice>,
}

/// What `--json` prints. docs/benchmarking.md describes it.
#[derive(Serialize)]
struct Document {
    format: u32,
    allfold: &'static str,
    against: Option<String>,
    collective: Kind,
    ranks: usize,
    threads: bool,
    device: String,
    hosts: Vec<String>,
    transport: Option<String>,
    graph_launches: u32,
    windows: bool,
    agg_iters: u16,
    unalign: u16,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    size: usize,
    count: usize,
    r#type: &'static str,
    redop: Option<&'static str>,
    root: Option<usize>,
    out_of_place: Figures,
    in_place: Option<Figures>,
}

#[derive(Serialize)]
struct Figures {
    time_us: f64,
    algbw: f64,
    busbw: f64,
    wrong: Option<usize>,
    against: Option<Comparison>,
    choice: Option<Choice>,
}

#[derive(Serialize)]
struct Comparison {
    time_us: f64,
    wrong: Option<usize>,
    ratio: f64,
}

impl Figures {
    fn new(case: &Case, Measured { timings, choice }: &Measured) -> Self {
        let Timing { microseconds, wrong } = timings[0];
        let algbw = size(case) as f64 / microseconds / 1e3;
        let collective = if let Operation::Collective(it) = case.operation { Some(it) } else { None };
        let factor = bus_factor(collective, case.ranks);
        let compare = |other: &Timing| Comparison {
            time_us: other.microseconds,
            wrong: other.wrong,
            ratio: other.microseconds / microseconds,
        };
        Self {
            time_us: microseconds,
            algbw,
            busbw: algbw * factor,
            wrong,
            against: timings.get(1).map(compare),
            choice: *choice,
        }
    }

    fn cells(&self) -> Vec<String> {
        let wrong = |wrong: Option<usize>| wrong.map_or("N/A".into(), |wrong| wrong.to_string());
        let figure = |value: f64| format!("{value:.2}");
        let own = [figure(self.time_us), figure(self.algbw), figure(self.busbw), wrong(self.wrong)];
        let other =
            self.against.iter().flat_map(|it| [figure(it.time_us), wrong(it.wrong), figure(it.ratio)]);
        own.into_iter().chain(other).collect()
    }
}

/// What a rank's link carries for each byte of the buffer, in a collective or else in a send.
pub fn bus_factor(collective: Option<Collective>, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Some(Collective::AllReduce) => 2.0 * others,
        Some(Collective::Reduce(_) | Collective::Broadcast(_)) | None => 1.0,
        Some(_) => others,
    }
}

pub struct Report {
    document: Document,
    json: bool,
    progress: ProgressBar,
}

impl Report {
    pub fn new(
        options: &Options,
        (hosts, transport): (Vec<String>, Option<String>),
        site: &Site,
        libraries: &[Library],
        rows: usize,
    ) -> Result<Self> {
        let document = Document {
            format: 1,
            allfold: env!("CARGO_PKG_VERSION"),
            against: libraries.get(1).map(Library::version).transpose()?,
            collective: options.collective,
            ranks: hosts.len(),
            hosts,
            transport,
            threads: options.sweep.has_threads(),
            device: site.context().map_or(Ok("host".into()), |context| context.device().name())?,
            graph_launches: options.sweep.graph_launches,
            windows: options.has_windows(),
            agg_iters: options.group,
            unalign: options.unalign,
            rows: Vec::new(),
        };
        let report = Self { document, json: options.json, progress: progress_bar(rows)? };
        report.print_heading()?;
        Ok(report)
    }

    fn print_heading(&self) -> Result<()> {
        let Document { allfold, against, ranks, threads, device, graph_launches, .. } = &self.document;
        let kind = if *threads { "threads" } else { "processes" };
        let mode = if *graph_launches > 0 { "in a CUDA graph" } else { "eager" };
        let other = against
            .as_ref()
            .map_or(String::new(), |version| format!(", against a library of version {version}"));
        self.print(&format!("# allfold {allfold}: {ranks} {kind} on {device}, {mode}{other}"))?;
        self.print_hosts()?;

        let columns = [
            ("time", "(us)"),
            ("algbw", "(GB/s)"),
            ("busbw", "(GB/s)"),
            ("#wrong", ""),
            ("other", "(us)"),
            ("#wrong", ""),
            ("ratio", ""),
        ];
        let columns = &columns[..if against.is_some() { 7 } else { 4 }];
        let width = columns.len() * (FIGURE_WIDTH + 1);
        self.print(&format!("#{:LABELS_WIDTH$}{:^width$}{:^width$}", "", "out-of-place", "in-place"))?;
        let (names, units): (Vec<_>, Vec<_>) = columns.repeat(2).into_iter().unzip();
        let names = line('#', ["size", "count", "type", "redop", "root"], &names);
        self.print(&(names + &choice_cells(["algorithm", "protocol", "channels", "path"])))?;
        self.print(&line('#', ["(B)", "(elements)", "", "", ""], &units))
    }

    fn print_hosts(&self) -> Result<()> {
        let Document { hosts, transport, .. } = &self.document;
        let names = Vec::from_iter(BTreeSet::from_iter(hosts.iter().map(String::as_str)));
        if names.len() > 1 || transport.is_some() {
            let transport = transport.as_deref().unwrap_or("none");
            self.print(&format!("# Network: {transport}. Hosts: {}", names.join(" ")))?;
        }
        self.print("#")
    }

    fn print(&self, text: &str) -> Result<()> {
        if !self.json {
            self.progress.suspend(|| writeln!(std::io::stdout(), "{}", text.trim_end()))?;
        }
        Ok(())
    }

    pub fn add(&mut self, case: &Case, out_of_place: &Measured, in_place: Option<&Measured>) -> Result<()> {
        let row = Row {
            size: size(case),
            count: case.count,
            r#type: TYPE_NAMES[case.data_type as usize],
            redop: case.reduces().then(|| OPERATOR_NAMES[case.operator as usize]),
            root: match case.operation {
                Operation::Collective(collective) => collective.root(),
                Operation::Shift(_) => None,
            },
            out_of_place: Figures::new(case, out_of_place),
            in_place: in_place.map(|it| Figures::new(case, it)),
        };
        let mut cells = row.out_of_place.cells();
        cells.extend(row.in_place.as_ref().map_or(vec!["N/A".into(); cells.len()], Figures::cells));
        let root = row.root.map_or("-1".into(), |root| root.to_string());
        let labels =
            [&row.size.to_string(), &row.count.to_string(), row.r#type, row.redop.unwrap_or("none"), &root];
        let choice = row.out_of_place.choice.map_or(choice_cells(["-"; 4]), |it| {
            choice_cells([it.algorithm.unwrap_or("-"), it.protocol, &it.channels.to_string(), it.path.into()])
        });
        self.print(&(line(' ', labels, &cells) + &choice))?;
        self.document.rows.push(row);
        self.progress.inc(1);
        Ok(())
    }

    /// Fails if any result was wrong.
    pub fn finish(self) -> Result<()> {
        let rows = self.document.rows.iter();
        let all: Vec<_> = rows.flat_map(|row| [&row.out_of_place].into_iter().chain(&row.in_place)).collect();
        let compared: Vec<_> = all.iter().flat_map(|figures| &figures.against).collect();
        let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
        self.print(&format!(
            "# Avg bus bandwidth : {:.2}",
            mean(all.iter().map(|figures| figures.busbw).collect())
        ))?;
        if !compared.is_empty() {
            let ratio = mean(compared.iter().map(|other| other.ratio.ln()).collect()).exp();
            self.print(&format!(
                "# Geometric mean of the ratios, the other's time over allfold's : {ratio:.2}"
            ))?;
        }
        if self.json {
            self.progress
                .suspend(|| writeln!(std::io::stdout(), "{:#}", serde_json::json!(self.document)))?;
        }
        let own: usize = all.iter().flat_map(|figures| figures.wrong).sum();
        let other: usize = compared.iter().flat_map(|other| other.wrong).sum();
        ensure!(own == 0, "allfold gave {own} wrong elements");
        ensure!(other == 0, "the other library gave {other} wrong elements");
        Ok(())
    }
}

const LABELS_WIDTH: usize = 46;
const FIGURE_WIDTH: usize = 8;

fn line(start: char, [size, count, kind, operator, root]: [&str; 5], cells: &[impl AsRef<str>]) -> String {
    let cells: String = cells.iter().map(|cell| format!(" {:>FIGURE_WIDTH$}", cell.as_ref())).collect();
    format!("{start}{size:>12} {count:>12} {kind:>8} {operator:>6} {root:>4}{cells}")
}

fn choice_cells([algorithm, protocol, channels, path]: [&str; 4]) -> String {
    format!("  {algorithm:<15} {protocol:<8} {channels:>8}  {path}")
}
