//! Names of axes: the user's labels, and the dense modes that stand for them after validation.

use std::fmt;

use smallvec::SmallVec;

/// The name of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Label {
    /// A character of an expression.
    Char(char),
    /// An integer given through the API.
    Int(i64),
    /// An axis under an ellipsis, counted from the right, where the last is 0.
    Ellipsis(usize),
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Label::Char(label) => write!(f, "{label}"),
            Label::Int(label) => write!(f, "{label}"),
            Label::Ellipsis(back) => write!(f, "...[-{}]", back.saturating_add(1)),
        }
    }
}

/// A label's number within one operation. Modes count from 0 without gaps, so they index tables.
pub(crate) type Mode = usize;

/// The modes of one tensor.
pub(crate) type Modes = SmallVec<[Mode; 8]>;
