//! The ways in which many elements become one: reductions and semirings.

use std::fmt;

use super::{Binary, Reducer};

/// What a reduction computes.
///
/// NaN wins every comparison, as in NumPy, and of equal elements the one with the lowest index wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum; 0 of no elements.
    Sum,
    /// The product; 1 of no elements.
    Product,
    /// The sum divided by the count, which must not be 0.
    Mean,
    /// The least of at least one element. Its index is the argmin.
    Min,
    /// The greatest of at least one element. Its index is the argmax.
    Max,
    /// The greatest magnitude, which has an index too; 0 of no elements.
    MaxAbs,
    /// Whether any element is not zero.
    Any,
    /// Whether no element is zero.
    All,
    /// `log Σ eˣ`, without overflow; minus infinity of no elements.
    LogSumExp,
    /// So many of the greatest elements, greatest first, and their indices.
    TopK(usize),
}

impl Reduce {
    pub(crate) fn reducer(self) -> Reducer {
        match self {
            Reduce::Sum | Reduce::Mean | Reduce::Any => Reducer::Sum,
            Reduce::Product | Reduce::All => Reducer::Product,
            Reduce::Min => Reducer::Min,
            Reduce::Max | Reduce::MaxAbs | Reduce::TopK(_) => Reducer::Max,
            Reduce::LogSumExp => Reducer::LogSumExp,
        }
    }
}

/// What a contraction uses for its sum and its product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Semiring {
    /// The sum of products.
    #[default]
    SumProduct,
    /// The greatest of sums. Minus infinity marks what is forbidden; integers wrap.
    MaxPlus,
    /// The least of sums, as in shortest paths. Infinity marks what is forbidden; integers wrap.
    MinPlus,
    /// The greatest of products, as in Viterbi's algorithm. With negative elements the result depends on the order.
    MaxTimes,
    /// The sum of products, on logarithms.
    LogSumExp,
}

impl Semiring {
    /// Every semiring.
    pub const ALL: &'static [Semiring] =
        &[Semiring::SumProduct, Semiring::MaxPlus, Semiring::MinPlus, Semiring::MaxTimes, Semiring::LogSumExp];

    /// The name that `--semiring` takes, such as `max-plus`.
    pub const fn name(self) -> &'static str {
        ["sum-product", "max-plus", "min-plus", "max-times", "log-sum-exp"][self as usize]
    }

    /// The semiring with this name.
    pub fn from_name(name: &str) -> Option<Semiring> {
        Self::ALL.iter().copied().find(|semiring| semiring.name() == name)
    }

    pub(crate) fn operators(self) -> (Reducer, Binary) {
        match self {
            Semiring::SumProduct => (Reducer::Sum, Binary::Multiply),
            Semiring::MaxPlus => (Reducer::Max, Binary::Add),
            Semiring::MinPlus => (Reducer::Min, Binary::Add),
            Semiring::MaxTimes => (Reducer::Max, Binary::Multiply),
            Semiring::LogSumExp => (Reducer::LogSumExp, Binary::Add),
        }
    }
}

impl fmt::Display for Semiring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
