//! Reads indices from a buffer, for kernels whose tables are too long to pass with a launch.

use super::{Builder, Expr, IntoExpr, Ty};
use crate::program::Place;
use crate::types::DType;

impl Builder {
    /// The four indices from `at` on, which is a multiple of 4, of a buffer whose entries are as wide as an index.
    pub fn record<'b>(&'b self, place: Place, at: impl IntoExpr<'b>) -> [Expr<'b>; 4] {
        let dtype = if self.index_ty() == Ty::I64 { DType::U64 } else { DType::U32 };
        let entries = self.buffer(place, dtype).load(at, 4);
        std::array::from_fn(|at| entries[at].re.cast(self.index_ty()))
    }
}
