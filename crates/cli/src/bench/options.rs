//! The flags, which are those of nccl-tests where it has them, and the cases that they ask for.

use std::path::PathBuf;

use allfold::{Collective, DataType};
use allfold_harness::{Case, Operation, Operator};
use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{ArgAction, Args, ValueEnum, value_parser};

pub const TYPE_NAMES: [&str; 12] = [
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3",
    "f8e5m2",
];
pub const OPERATOR_NAMES: [&str; 5] = ["sum", "prod", "max", "min", "avg"];
const OPERATORS: [Operator; 5] =
    [Operator::Sum, Operator::Product, Operator::Max, Operator::Min, Operator::Average];
const MOST_SIZES: usize = 100_000;

#[derive(Clone, Copy, ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Alltoall,
    Gather,
    Scatter,
    Sendrecv,
}

#[derive(Args)]
pub struct Options {
    #[arg(value_enum, ignore_case = true, default_value = "all_reduce")]
    pub collective: Kind,

    /// Ranks to start. They take the GPUs in turn [default: the launcher's, or one for each GPU and at least 2]
    #[arg(short = 'n', long, value_parser = value_parser!(u8).range(1..=128))]
    pub ranks: Option<u8>,
    /// Make the ranks threads of one process
    #[arg(long)]
    pub threads: bool,
    /// Use host memory even if there are GPUs
    #[arg(long)]
    pub host: bool,
    /// Also time this libnccl.so.2, or Open MPI's libmpi.so, and print its time over allfold's
    #[arg(long, value_name = "LIBRARY")]
    pub against: Option<PathBuf>,
    /// Print one JSON document in place of the table
    #[arg(long)]
    pub json: bool,

    /// The first size, such as 64K. A size is that of the largest buffer
    #[arg(short = 'b', long, value_parser = size, default_value = "1K", value_name = "SIZE")]
    minbytes: usize,
    /// The last size
    #[arg(short = 'e', long, value_parser = size, default_value = "32M", value_name = "SIZE")]
    maxbytes: usize,
    /// Multiply the size by this from row to row
    #[arg(short = 'f', long, value_parser = value_parser!(u32).range(2..), default_value = "2", value_name = "N")]
    stepfactor: u32,
    /// Add this to the size from row to row
    #[arg(short = 'i', long, value_parser = size, conflicts_with = "stepfactor", value_name = "SIZE")]
    stepbytes: Option<usize>,
    /// Exactly these sizes, such as 1K,64K,1M
    #[arg(long, value_parser = size, value_delimiter = ',', conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<usize>,

    /// The type of the elements
    #[arg(short = 'd', long, value_parser = names_or_all(&TYPE_NAMES), ignore_case = true, default_value = "float")]
    datatype: String,
    /// The operator
    #[arg(short = 'o', long, value_parser = names_or_all(&OPERATOR_NAMES), ignore_case = true, default_value = "sum")]
    op: String,
    /// The root, where the collective has one
    #[arg(short = 'r', long, default_value = "0", value_name = "RANK")]
    root: usize,

    /// Timed calls in a round [default: as many as move 64 MiB, from 5 to 200]
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub iters: Option<u32>,
    /// Untimed calls before each size
    #[arg(short = 'w', long = "warmup_iters", default_value = "5", value_name = "N")]
    pub warmups: u32,
    /// Rounds of each size. The median is reported
    #[arg(long, value_parser = value_parser!(u32).range(1..), default_value = "5", value_name = "N")]
    pub rounds: u32,
    /// Capture a round's calls in a CUDA graph, and launch it this often
    #[arg(short = 'G', long = "cudagraph", default_value = "0", value_name = "N")]
    pub graph_launches: u32,
    /// Check the results
    #[arg(short = 'c', long, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), default_value = "1", value_name = "0|1")]
    pub check: bool,
}

fn size(text: &str) -> Result<usize> {
    Ok(parse_size::Config::new().with_binary().parse_size(text.trim())?.try_into()?)
}

fn names_or_all(names: &[&'static str]) -> PossibleValuesParser {
    PossibleValuesParser::new([names, &["all"]].concat())
}

fn chosen<T: Copy>(choice: &str, names: &[&str], values: &[T]) -> Vec<T> {
    let wanted = |name: &str| choice.eq_ignore_ascii_case(name) || choice.eq_ignore_ascii_case("all");
    names.iter().zip(values).filter(|(name, _)| wanted(name)).map(|(_, &value)| value).collect()
}

impl Options {
    fn sizes(&self) -> Result<Vec<usize>> {
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let (first, last) = (self.minbytes, self.maxbytes);
        ensure!(first <= last, "--minbytes ({first}) is above --maxbytes ({last})");
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => Some(size.checked_mul(self.stepfactor as usize)?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MOST_SIZES + 1).collect();
        ensure!(sizes.len() <= MOST_SIZES, "the sweep has over {MOST_SIZES} sizes: raise --stepbytes");
        Ok(sizes)
    }

    pub fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        ensure!(self.root < ranks, "--root is {}, but the ranks are 0 to {}", self.root, ranks - 1);
        // The other kinds are in the order of the collectives.
        let is_collective = !matches!(self.collective, Kind::Sendrecv);
        let collective = is_collective.then(|| Collective::all(self.root)[self.collective as usize]);
        let operation = collective.map_or(Operation::Shift(1), Operation::Collective);
        let parts = collective.map_or(1, |collective| collective.parts(ranks));
        let operators = match collective.is_some_and(Collective::reduces) {
            true => chosen(&self.op, &OPERATOR_NAMES, &OPERATORS),
            false => vec![Operator::Sum],
        };

        let (sizes, mut cases) = (self.sizes()?, Vec::new());
        for data_type in chosen::<DataType>(&self.datatype, &TYPE_NAMES, &nccl::DATA_TYPES) {
            for &operator in &operators {
                for size in &sizes {
                    let (count, seed) = (size / data_type.size() / parts, cases.len() as u64);
                    cases.push(Case {
                        operation,
                        ranks,
                        count,
                        data_type,
                        operator,
                        seed,
                        rank_order: false,
                    });
                }
            }
        }
        Ok(cases)
    }
}
