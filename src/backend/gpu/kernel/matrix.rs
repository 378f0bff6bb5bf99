//! Cooperative matrices: small square matrices that the threads of a subgroup hold, and multiply, together.
//!
//! Every thread of the block must reach each operation, and those of a subgroup must pass the same index.

use super::{Builder, Expr, MatrixOp, Memory, Statement, Submatrix};

/// A left factor, a right factor, or a sum of their products. Factors are f16 and sums f32.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'b> {
    builder: &'b Builder,
    number: usize,
}

impl Builder {
    /// A sum that starts as zeros.
    pub fn matrix(&self, side: usize) -> Matrix<'_> {
        let matrix = self.fresh();
        self.push(Statement::Matrix(MatrixOp::Zero { matrix, side }));
        Matrix { builder: self, number: matrix }
    }
}

impl<'b> Memory<'b> {
    /// A factor from workgroup memory. `strides` lead to the next row and to the next column: one is 1, and the other,
    /// like `index`, is a multiple of 16 bytes.
    pub fn factor(self, side: usize, right: bool, index: Expr<'b>, strides: [usize; 2]) -> Matrix<'b> {
        let (builder, from) = (self.builder, self.submatrix(index, strides));
        let matrix = builder.fresh();
        builder.push(Statement::Matrix(MatrixOp::Load { matrix, side, right, from }));
        Matrix { builder, number: matrix }
    }

    fn submatrix(self, index: Expr<'b>, [down, across]: [usize; 2]) -> Submatrix {
        debug_assert!(down.min(across) == 1 && (down.max(across) * self.dtype.size()).is_multiple_of(16));
        Submatrix { space: self.space, index: index.id, pitch: down.max(across), row_major: across == 1 }
    }
}

impl<'b> Matrix<'b> {
    pub fn add_product(self, left: Matrix<'b>, right: Matrix<'b>) {
        let (sum, left, right) = (self.number, left.number, right.number);
        self.builder.push(Statement::Matrix(MatrixOp::AddProduct { sum, left, right }));
    }

    /// Stores a sum in workgroup memory, laid out as for [`Memory::factor`].
    pub fn store(self, memory: Memory<'b>, index: Expr<'b>, strides: [usize; 2]) {
        let to = memory.submatrix(index, strides);
        self.builder.push(Statement::Matrix(MatrixOp::Store { matrix: self.number, to }));
    }
}
