//! All that ranks must agree on in a collective, as one number.
//!
//! From the low bits up, it holds the collective, the root, the type, the operator, the [`AlgoConfig`] that was asked for, and
//! the amount. A collective that only copies has no type and no operator, and its amount is in bytes. An all-reduce with a norm has the
//! width of its rows for a root.

use allfold_control::health::Signature;
use allfold_exec::{DataType, Reduction};
use allfold_plan::Collective;

use super::config::AlgoConfig;

const WIDTHS: [u32; 6] = [6, 32, 6, 4, 16, 64];
/// Each rank may have its own scalar, so PreMulSum is one operator.
const OPERATORS: [&str; 6] = ["Sum", "Prod", "Max", "Min", "Avg", "PreMulSum"];
/// In the order of [`DataType`].
pub const TYPES: [&str; 14] = [
    "int8",
    "uint8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bfloat16",
    "float8e4m3",
    "float8e5m2",
    "int16",
    "uint16",
];

pub fn of(
    collective: Collective,
    count: usize,
    data_type: DataType,
    reduction: Reduction,
    config: Option<AlgoConfig>,
) -> Signature {
    let operator = match reduction {
        Reduction::Sum => 0,
        Reduction::Product => 1,
        Reduction::Max => 2,
        Reduction::Min => 3,
        Reduction::Average => 4,
        Reduction::ScaledSum(_) | Reduction::ScaledSumAt(_) => 5,
    };
    let (data_type, operator, amount) = if collective.reduces() {
        (data_type as usize, operator, count)
    } else {
        (0, 0, count * data_type.size())
    };
    let config = config.map_or(0, AlgoConfig::to_bits).into();
    let fields = [collective.index(), collective.root().unwrap_or(0), data_type, operator, config, amount];
    // Unlike a zip of the arrays, this is unrolled.
    (0..WIDTHS.len()).rfold(0, |word, index| word << WIDTHS[index] | fields[index] as Signature)
}

/// That of an all-reduce, with a norm over rows of that width.
pub fn with_norm(signature: Signature, width: usize) -> Signature {
    signature | (width as Signature) << WIDTHS[0]
}

pub fn describe(mut signature: Signature) -> String {
    let [index, root, data_type, operator, config, amount] = WIDTHS.map(|width| {
        let field = signature & ((1 << width) - 1);
        signature >>= width;
        field as usize
    });
    let collective = Collective::all(root)[index];
    let root = match (collective.root(), root) {
        (Some(root), _) => format!(" with root {root}"),
        (None, 0) => String::new(),
        (None, width) => format!(" with an RMSNorm over rows of {width}"),
    };
    let config =
        AlgoConfig::from_bits(config as u16).map(|config| format!(", as {config}")).unwrap_or_default();
    match (collective.name(), TYPES.get(data_type).zip(OPERATORS.get(operator))) {
        (name, Some((kind, operator))) if collective.reduces() => {
            format!("{name} of {amount} {kind} by {operator}{root}{config}")
        }
        (name, _) => format!("{name} of {amount} bytes{root}{config}"),
    }
}

#[cfg(test)]
mod tests {
    use allfold_kernels::Protocol;
    use allfold_plan::Algorithm;

    use super::*;

    #[test]
    fn a_signature_holds_what_must_agree_and_no_more() {
        let words = |collective, count, data_type, reduction| {
            describe(of(collective, count, data_type, reduction, None))
        };
        assert_eq!(
            words(Collective::Reduce(i32::MAX as usize), 5 << 59, DataType::F8E5M2, Reduction::ScaledSum(7)),
            "Reduce of 2882303761517117440 float8e5m2 by PreMulSum with root 2147483647"
        );
        assert_eq!(
            words(Collective::AllReduce, 1, DataType::Bf16, Reduction::Min),
            "AllReduce of 1 bfloat16 by Min"
        );
        assert_eq!(
            words(Collective::Scatter(3), 5, DataType::F64, Reduction::Max),
            "Scatter of 40 bytes with root 3"
        );
        let gather =
            |count, data_type, reduction| of(Collective::AllGather, count, data_type, reduction, None);
        assert_eq!(gather(8, DataType::U8, Reduction::Sum), gather(2, DataType::F32, Reduction::Max));
        let scaled = |reduction| of(Collective::AllReduce, 1, DataType::F32, reduction, None);
        assert_eq!(scaled(Reduction::ScaledSum(1)), scaled(Reduction::ScaledSumAt(2)));
    }

    #[test]
    fn a_signature_names_every_algorithm_protocol_and_cap() {
        for (algorithm, protocol) in
            Algorithm::ALL.into_iter().flat_map(|it| Protocol::ALL.map(|other| (it, other)))
        {
            for ctas in [None, Some(1), Some(64)] {
                let config = AlgoConfig::new(algorithm, protocol).capped(ctas);
                let signature =
                    of(Collective::Broadcast(4095), 3, DataType::U8, Reduction::Sum, Some(config));
                assert_eq!(describe(signature), format!("Broadcast of 3 bytes with root 4095, as {config}"));
            }
        }
    }
}
