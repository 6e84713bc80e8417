//! Reads a `ncclConfig_t` of any release.

use std::ffi::{c_int, c_void};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use super::boundary::Result;
use super::types::Header;

pub const UNSET: c_int = c_int::MIN;
const CTA_POLICY_ZERO: c_int = 2;

/// The fields that have a range: name, offset, the first release that reads it, and the range.
/// The size alone does not tell whether a field is there, since some took the place of padding.
const FIELDS: [(&str, usize, u32, RangeInclusive<c_int>); 8] = [
    ("blocking", 16, 21400, 0..=1),
    ("cgaClusterSize", 20, 21700, 0..=c_int::MAX),
    ("splitShare", 40, 21800, 0..=1),
    ("collnetEnable", 56, 22700, 0..=1),
    ("CTAPolicy", 60, 22700, 0..=3),
    ("shrinkShare", 64, 22700, 0..=1),
    ("nvlinkCentricSched", 76, 22800, 0..=1),
    ("graphUsageMode", 80, 22900, 0..=2),
];

/// The fields that allfold acts on.
#[derive(Clone, Copy)]
pub struct Config {
    /// The release that the program was compiled for, if it has given a config.
    pub version: Option<u32>,
    pub blocking: bool,
    pub max_ctas: Option<NonZeroUsize>,
    pub implicit_order: bool,
    pub zero_ctas: bool,
    pub collnet: bool,
    pub traffic_class: Option<u8>,
    /// Of one-sided calls: the contexts, and the signals in each.
    pub contexts: c_int,
    pub signals: c_int,
}

impl Config {
    pub const DEFAULT: Self = Self {
        version: None,
        blocking: true,
        max_ctas: None,
        implicit_order: false,
        zero_ctas: false,
        collnet: false,
        traffic_class: None,
        contexts: 1,
        signals: 1,
    };

    /// A null config gives `inherited`.
    ///
    /// # Safety
    /// `config` must be null or as long as its `size` says.
    pub unsafe fn read(config: *const c_void, inherited: Self) -> Result<Self> {
        // SAFETY: the caller vouches for the pointer.
        let mut read = match unsafe { config.cast::<Header>().as_ref() } {
            None => inherited,
            // SAFETY: as above.
            Some(&header) => unsafe { Self::from_fields(config, header) }?,
        };
        const VARIABLE: &str = "NCCL_COMM_BLOCKING";
        match allfold_settings::integer(VARIABLE) {
            None => {}
            Some(value @ (0 | 1)) => read.blocking = value == 1,
            Some(value) => allfold_settings::warn_once(
                VARIABLE,
                format_args!("{VARIABLE} is {value}, which is ignored: it must be 0 or 1"),
            ),
        }
        Ok(read)
    }

    unsafe fn from_fields(config: *const c_void, header: Header) -> Result<Self> {
        require!(
            header.magic == Header::MAGIC,
            ARGUMENT,
            "config was not set up with NCCL_CONFIG_INITIALIZER"
        );
        let field = |offset: usize, since| {
            let present = header.version >= since && offset + size_of::<c_int>() <= header.size;
            // SAFETY: the field lies within the struct's size.
            present
                .then(|| unsafe { config.byte_add(offset).cast::<c_int>().read() })
                .filter(|&it| it != UNSET)
        };
        for (name, offset, since, range) in FIELDS {
            let value = field(offset, since).unwrap_or(*range.start());
            require!(
                range.contains(&value),
                ARGUMENT,
                "config.{name} is {value}, which is outside {range:?}"
            );
        }
        let max_ctas = max_ctas(field(24, 21700), field(28, 21700))?;
        let [contexts, signals] = [field(84, 22900), field(100, 23100)].map(|it| it.unwrap_or(1).max(1));
        let implicit_order = field(96, 23100) == Some(1);
        let zero_ctas = field(60, 22700).is_some_and(|policy| policy & CTA_POLICY_ZERO != 0);
        Ok(Self {
            version: Some(header.version),
            blocking: field(16, 21400) != Some(0),
            max_ctas,
            implicit_order,
            zero_ctas,
            collnet: field(56, 22700) == Some(1),
            traffic_class: field(44, 22600).and_then(|it| it.try_into().ok()),
            contexts,
            signals,
        })
    }
}

/// Checks a config's `minCTAs` and `maxCTAs`.
pub fn max_ctas(min: Option<c_int>, max: Option<c_int>) -> Result<Option<NonZeroUsize>> {
    for (name, value) in [("minCTAs", min), ("maxCTAs", max)].map(|(name, it)| (name, it.unwrap_or(1))) {
        require!(value > 0, ARGUMENT, "config.{name} is {value}, but must be at least 1");
    }
    if let Some((min, max)) = min.zip(max) {
        require!(min <= max, ARGUMENT, "config.minCTAs is {min}, which is above config.maxCTAs, {max}");
    }
    Ok(max.and_then(|max| NonZeroUsize::new(max as usize)))
}
