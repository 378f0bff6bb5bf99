//! The timings that a profile is fitted to.
//!
//! Each timing is stored with the features that the model gave its kernel. So a fit needs no device, and old timings stay
//! true when the kernels change.

use std::fmt;
use std::path::Path;

use serde::Deserialize;

use super::{Profile, VERSION, parse_versioned, read_text};
use crate::error::{Error, Result};

const FORMAT: &str = "einfold-timings";

/// About 100,000 timings. Parsing them takes some twenty times their bytes at worst.
const MOST_BYTES: u64 = 16 << 20;

/// The column of the measured time.
pub(crate) const SECONDS: &str = "seconds";

/// Timings are no more exact than this many significant digits.
const DIGITS: usize = 4;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Timings {
    format: String,
    version: u64,
    pub backend: String,
    pub device: String,
    pub cases: Vec<Case>,
}

/// One problem, with a row for each kernel that was timed on it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    pub name: String,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<f64>>,
}

/// A profile that was fitted, and a few lines on how well it fits.
#[derive(Clone, Debug)]
pub(crate) struct Fitted {
    pub profile: Profile,
    pub report: String,
}

pub(crate) fn rounded(value: f64) -> f64 {
    format!("{value:.*e}", DIGITS - 1).parse().unwrap_or(value)
}

impl Case {
    /// A case whose rows each name their values. A column is 0 in a row that lacks it.
    pub fn new(name: String, rows: &[Vec<(String, f64)>]) -> Case {
        let mut columns: Vec<String> = Vec::new();
        for (column, _) in rows.iter().flatten() {
            if !columns.contains(column) {
                columns.push(column.clone());
            }
        }
        let value = |row: &[(String, f64)], column: &String| {
            row.iter().find(|(name, _)| name == column).map_or(0.0, |&(_, value)| rounded(value))
        };
        let rows = rows.iter().map(|row| columns.iter().map(|column| value(row, column)).collect()).collect();
        Case { name, columns, rows }
    }

    /// The position of a column whose values must all be positive.
    pub fn positive(&self, column: &str) -> Result<usize, String> {
        let at = self.columns.iter().position(|name| name == column);
        let at = at.ok_or_else(|| format!("case `{}` has no column `{column}`", self.name))?;
        if self.rows.iter().any(|row| row[at] <= 0.0) {
            return Err(format!("case `{}` has a 0 in the column `{column}`", self.name));
        }
        Ok(at)
    }

    fn check(&self) -> Result<(), String> {
        /// No time, rate or amount of work comes near these, and the model's powers of them stay finite.
        const PLAUSIBLE: std::ops::RangeInclusive<f64> = 1e-20..=1e20;
        let name = &self.name;
        if self.rows.is_empty() || self.rows.iter().any(|row| row.len() != self.columns.len()) {
            return Err(format!("case `{name}` must have rows of {} numbers, one for each column", self.columns.len()));
        }
        match self.rows.iter().flatten().find(|&value| *value != 0.0 && !PLAUSIBLE.contains(value)) {
            Some(value) => Err(format!("case `{name}` has the number {value:e}, which is no time or amount")),
            None => self.positive(SECONDS).map(drop),
        }
    }
}

impl Timings {
    pub fn new(backend: &str, device: &str, cases: Vec<Case>) -> Timings {
        Timings { format: FORMAT.into(), version: VERSION, backend: backend.into(), device: device.into(), cases }
    }

    pub fn parse(text: &str) -> Result<Timings, String> {
        let timings: Timings = parse_versioned(text, FORMAT)?;
        timings.cases.iter().try_for_each(Case::check)?;
        Ok(timings)
    }

    pub fn load(path: &Path) -> Result<Timings> {
        Timings::parse(&read_text(path, MOST_BYTES)?).map_err(|reason| Error::Profile { file: path.into(), reason })
    }
}

/// The stored form: JSON, with a line for each row.
impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use serde_json::json;
        let row = |row: &Vec<f64>| format!("[{}]", row.iter().map(f64::to_string).collect::<Vec<_>>().join(","));
        let case = |Case { name, columns, rows }: &Case| {
            let rows = rows.iter().map(row).collect::<Vec<_>>().join(",\n");
            format!("{{\"name\":{},\"columns\":{},\"rows\":[\n{rows}]}}", json!(name), json!(columns))
        };
        let [format, backend, device] = [&self.format, &self.backend, &self.device].map(|text| json!(text));
        write!(f, "{{\"format\":{format},\"version\":{},\"backend\":{backend},\"device\":{device},", self.version)?;
        writeln!(f, "\"cases\":[\n{}]}}", self.cases.iter().map(case).collect::<Vec<_>>().join(",\n"))
    }
}
