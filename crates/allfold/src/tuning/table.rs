//! A tuning table: rows of CSV that name a way to run a collective for a range of sizes. docs/tuning.md has its format.

use std::io::Read;
use std::ops::RangeInclusive;

use allfold_kernels::Protocol;
use allfold_plan::{Algorithm, Collective};
use serde::{Deserialize, Serialize};

use super::Way;
use crate::settings::Choices;

const FORMAT: &str = "# allfold tuning format ";
const COLUMNS: [&str; 10] = [
    "collective_type",
    "min_bytes",
    "max_bytes",
    "algorithm",
    "protocol",
    "channels",
    "nNodes",
    "nRanks",
    "numPipeOps",
    "regBuff",
];
const LARGEST_FILE: u64 = 1 << 20;
const MOST_ROWS: usize = 1000;

/// The rows that apply to one communicator. The first that fits a call holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table(pub(super) Vec<Row>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Row {
    /// Its index.
    pub collective: usize,
    bytes: RangeInclusive<usize>,
    pub way: Way,
}

impl Table {
    pub(super) fn read(path: &str, hosts: usize, ranks: usize) -> Result<Self, String> {
        let mut text = String::new();
        match std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_string(&mut text)) {
            Ok(bytes) if bytes as u64 == LARGEST_FILE => Err("it has 1 MiB or more".into()),
            Ok(_) => Self::parse(&text, hosts, ranks),
            Err(error) => Err(error.to_string()),
        }
    }

    fn parse(text: &str, hosts: usize, ranks: usize) -> Result<Self, String> {
        let (text, mut rows) = (text.trim_start_matches('\u{feff}').replace("\r\n", "\n"), Vec::new());
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            rows.extend(Row::parse(line, hosts, ranks).map_err(|cause| format!("line {number}: {cause}"))?);
            if rows.len() > MOST_ROWS {
                return Err(format!("line {number}: more than {MOST_ROWS} rows apply"));
            }
        }
        Ok(Self(rows))
    }

    /// The text of a table for these hosts and ranks. A size is that of the largest buffer.
    pub fn write(rows: &[(Collective, RangeInclusive<usize>, Way)], hosts: usize, ranks: usize) -> String {
        let or_any = |number: Option<usize>| number.map_or("-1".into(), |number| number.to_string());
        let row = |(collective, bytes, way): &(Collective, RangeInclusive<usize>, Way)| {
            let (name, first, last) =
                (collective.name(), bytes.start(), or_any(Some(*bytes.end()).filter(|&it| it < usize::MAX)));
            format!(
                "{name},{first},{last},{},{},{hosts},{ranks}\n",
                way.names().join(","),
                or_any(way.ctas())
            )
            .to_lowercase()
        };
        format!("{FORMAT}1\n{}\n{}", COLUMNS[..8].join(","), rows.iter().map(row).collect::<String>())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn ways(&self, collective: Collective, bytes: usize) -> impl Iterator<Item = Way> {
        let fits = move |row: &&Row| row.collective == collective.index() && row.bytes.contains(&bytes);
        self.0.iter().filter(fits).map(|row| row.way)
    }
}

/// Names are the same in any case, and with or without `_`, `-` and spaces.
fn is_named(name: &str, cell: &str) -> bool {
    let plain = |text: &str| text.replace(['_', '-', ' '], "").to_lowercase();
    plain(name) == plain(cell)
}

/// A line's separator is its first, since its first cell holds none.
fn cells(line: &str) -> Result<Vec<String>, String> {
    let separator = line.trim().bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(separator).from_reader(line.trim().as_bytes());
    let record = reader.records().next().transpose().map_err(|error| error.to_string())?.unwrap_or_default();
    let mut cells: Vec<_> = record.iter().map(|cell| cell.trim().to_owned()).collect();
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    Ok(cells)
}

impl Row {
    fn parse(line: &str, hosts: usize, ranks: usize) -> Result<Option<Self>, String> {
        let start = line.trim_start().trim_start_matches('"');
        if let Some(format) = start.to_lowercase().strip_prefix(FORMAT) {
            let format = format.trim_end_matches([',', ';', '"', ' ', '\t']);
            return if format == "1" {
                Ok(None)
            } else {
                Err(format!("format {format} needs a later allfold"))
            };
        }
        let cells = if start.is_empty() || start.starts_with('#') { Vec::new() } else { cells(line)? };
        if cells.is_empty() {
            return Ok(None);
        }
        let is_heading = cells.iter().any(|cell| COLUMNS.iter().any(|name| is_named(name, cell)));
        if !(8..=10).contains(&cells.len())
            || (is_heading && !COLUMNS.iter().zip(&cells).all(|(name, cell)| is_named(name, cell)))
        {
            return Err(format!(
                "the columns must be {}, in that order, and the last two may be left out",
                COLUMNS.join(", ")
            ));
        } else if is_heading {
            return Ok(None);
        }

        let bad = |column: usize, allowed: &str| {
            format!("{} is {:?}, but must be {allowed}", COLUMNS[column], cells[column])
        };
        let name = |column: usize, names: &[&str]| {
            names
                .iter()
                .position(|name| is_named(name, &cells[column]))
                .ok_or_else(|| bad(column, &format!("one of {}", names.join(", "))))
        };
        let number = |column: usize| match cells.get(column).map(String::as_str) {
            None | Some("-1") => Ok(None),
            Some(cell) => {
                cell.parse().map(Some).map_err(|_| bad(column, "a whole number in plain digits, or -1"))
            }
        };
        let collective = name(0, &Collective::all(0).map(Collective::name))?;
        let bytes = number(1)?.unwrap_or(0)..=number(2)?.unwrap_or(usize::MAX);
        if bytes.is_empty() {
            return Err(bad(2, "at least min_bytes"));
        }
        let is_foreign = Choices::FOREIGN.iter().any(|name| is_named(name, &cells[3]));
        let algorithm = (!is_foreign).then(|| name(3, &Algorithm::ALL.map(Algorithm::name))).transpose()?;
        let (protocol, ctas) =
            (name(4, &Protocol::ALL.map(Protocol::name))?, number(5)?.filter(|&ctas| ctas > 0));
        // Each call is tuned on its own, and a way knows nothing of windows.
        let facts = [number(6)?, number(7)?, number(8)?, number(9)?].into_iter().zip([hosts, ranks, 1, 0]);
        let applies = facts.into_iter().all(|(wanted, fact)| wanted.is_none_or(|wanted| wanted == fact));
        let way =
            |algorithm: usize| Way::new(Algorithm::ALL[algorithm], Protocol::ALL[protocol]).capped(ctas);
        Ok(algorithm.filter(|_| applies).map(|algorithm| Self { collective, bytes, way: way(algorithm) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As format 1 was first written.
    const SAVED: &str = "# allfold tuning format 1\n\
        collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\n\
        allreduce,0,65536,twoshot,ll128,4,1,8\n\
        reducescatter,1024,-1,ring,simple,-1,1,8\n";

    fn parse(text: &str) -> Result<Table, String> {
        Table::parse(text, 1, 8)
    }

    #[test]
    fn what_is_written_is_read() {
        let small = Way::new(Algorithm::TwoShot, Protocol::Ll128).capped(Some(4));
        let large = Way::new(Algorithm::Ring, Protocol::Simple);
        let rows = [
            (Collective::AllReduce, 0..=65536, small),
            (Collective::ReduceScatter, 1024..=usize::MAX, large),
        ];
        assert_eq!(Table::write(&rows, 1, 8), SAVED);
        let table = parse(SAVED).unwrap();
        let way = |collective, bytes| table.ways(collective, bytes).next();
        assert_eq!([65536, 65537].map(|bytes| way(Collective::AllReduce, bytes)), [Some(small), None]);
        assert_eq!([1023, 1 << 50].map(|bytes| way(Collective::ReduceScatter, bytes)), [None, Some(large)]);
    }

    #[test]
    fn a_spreadsheet_s_table_reads_the_same() {
        let quoted: String =
            SAVED.lines().map(|line| format!("\"{}\",,\n", line.replace(',', "\",\""))).collect();
        for text in [
            format!("\u{feff}{}", SAVED.replace(',', ";").replace('\n', ";;\r\n;;;;\r\n").to_uppercase()),
            SAVED.replace(',', "\t").replace('\n', "\r"),
            SAVED.replace(',', " , ").replace("allreduce", "All_Reduce"),
            format!("\"# ours, \"\"new\"\"\"\n# and, \"unclosed\n{quoted}"),
        ] {
            assert_eq!(parse(&text), parse(SAVED), "{text:?}");
        }
    }

    #[test]
    fn rows_for_other_jobs_and_nccl_s_own_algorithms_are_passed_over() {
        let rows = [
            "ring,ll,2,2,-1",
            "ring,ll,2,-1,4",
            "ring,ll,2,1,8,4",
            "ring,ll,2,1,8,-1,1",
            "nvls_tree,simple,2,1,8",
            "tree,ll,24,-1,-1,1,0",
        ];
        let table = parse(&rows.map(|row| format!("allreduce,0,4294967295,{row}\n")).concat()).unwrap();
        let ways: Vec<_> = table.ways(Collective::AllReduce, 1).map(|way| way.to_string()).collect();
        assert_eq!(ways, ["Tree_LL in at most 16 CTAs"]);
    }

    #[test]
    fn a_bad_row_is_named_with_its_cause() {
        for (row, words) in [
            ("allreduse,0,1,ring,ll,1,1,8", "collective_type is \"allreduse\""),
            ("allreduce;0;65,536;ring;ll;1;1;8", "max_bytes is \"65,536\""),
            ("allreduce,0,1.1E+12,ring,ll,1,1,8", "plain digits"),
            ("allreduce,9,8,ring,ll,1,1,8", "at least min_bytes"),
            ("allreduce,0,1,rnig,ll,1,7,7", "algorithm is \"rnig\""),
            ("allreduce,0,1,ring,ll,,1,8", "channels is \"\""),
            ("allreduce,0,1,ring,ll", "the columns must be"),
            (
                "collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nRanks,nNodes",
                "in that order",
            ),
            ("# allfold tuning format 2;;", "format 2 needs a later allfold"),
        ] {
            let text = parse(&format!("{SAVED}{row}")).unwrap_err();
            assert!(text.starts_with("line 5: ") && text.contains(words), "{text}");
        }
        assert!(parse(&SAVED.repeat(501)).unwrap_err().contains("more than 1000 rows"));
    }
}
