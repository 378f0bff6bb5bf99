//! Plain methods for the everyday cases. Each runs on its tensor's device, where its plans are cached.

use super::operand::Source;
use super::reduction::run_fresh;
use super::{OperationPlan, Reduction, Tensor, contract};
use crate::error::{Error, Result};
use crate::spec::{Description, Kind, OperandDesc, RowOperation, TensorDesc, inexact};
use crate::types::{Binary, DType, Extents, Label, Reduce, Scalar, Unary};

impl Tensor {
    /// The matrix product, as `numpy.matmul`: leading axes broadcast, and a vector stands for a row or a column.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.matmul(&a)?.to_vec::<i32>()?, [7, 10, 15, 22]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Extent`] if the inner extents differ, [`Error::Rank`] for a tensor with no axis, and those of
    /// [`contract`].
    pub fn matmul(&self, other: &Tensor) -> Result<Tensor> {
        let (expression, inner) = match (self.shape(), other.shape()) {
            ([.., left], [.., right, _]) if self.shape().len() > 1 => ("...ij,...jk->...ik", [*left, *right]),
            ([left], [.., right, _]) => ("j,...jk->...k", [*left, *right]),
            ([.., left], [right]) => ("...j,j->...", [*left, *right]),
            (left, _) => return Err(Error::Rank { operand: usize::from(!left.is_empty()), rank: 0, labels: 1 }),
        };
        // An einsum would broadcast an inner extent of 1.
        if inner[0] != inner[1] {
            return Err(Error::Extent { label: Label::Char('j'), operands: [0, 1], extents: inner });
        }
        contract(expression, &[self, other])
    }

    /// The same elements with the last two axes swapped. Nothing is copied.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.transpose()?.to_vec::<i32>()?, [1, 3, 2, 4]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Axis`] if there are fewer than two axes.
    pub fn transpose(&self) -> Result<Tensor> {
        let rank = self.shape().len();
        let first = rank.checked_sub(2).ok_or(Error::Axis { axis: 1, rank })?;
        self.permute(&(0..first).chain([first + 1, first]).collect::<Extents>())
    }

    /// The sum over `axes`. Integers are summed in 64 bits, as in NumPy.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.sum(&[0])?.to_vec::<i64>()?, [4, 6]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn sum(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Sum, axes).run(self)
    }

    /// The product over `axes`. Integers are multiplied in 64 bits, as in NumPy.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.product(&[0])?.to_vec::<i64>()?, [3, 8]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn product(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Product, axes).run(self)
    }

    /// The mean over `axes`.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0], &[2, 2])?;
    /// assert_eq!(a.mean(&[0])?.to_vec::<f64>()?, [2.0, 3.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn mean(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Mean, axes).run(self)
    }

    /// The least element over `axes`, or NaN if there is one.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.min(&[0])?.to_vec::<i32>()?, [1, 2]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn min(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Min, axes).run(self)
    }

    /// The greatest element over `axes`, or NaN if there is one.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.max(&[0])?.to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn max(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Max, axes).run(self)
    }

    /// The greatest magnitude over `axes`.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![-5, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.max_abs(&[0])?.to_vec::<i32>()?, [5, 4]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn max_abs(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::MaxAbs, axes).run(self)
    }

    /// Whether any element over `axes` is not zero.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![0, 2, 0, 0], &[2, 2])?;
    /// assert_eq!(a.any(&[0])?.to_vec::<bool>()?, [false, true]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn any(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Any, axes).run(self)
    }

    /// Whether no element over `axes` is zero.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![0, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.all(&[0])?.to_vec::<bool>()?, [false, true]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn all(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::All, axes).run(self)
    }

    /// `log Σ eˣ` over `axes`, without overflow.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1000.0, 2.0, 0.0, f64::NEG_INFINITY], &[2, 2])?;
    /// assert_eq!(a.log_sum_exp(&[0])?.to_vec::<f64>()?, [1000.0, 2.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn log_sum_exp(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::LogSumExp, axes).run(self)
    }

    /// The i64 index of the first least element over `axes`, or of the first NaN.
    /// [`Reduction::run_with_indices`] gives the values too.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![5, 2, 3, 3], &[2, 2])?;
    /// assert_eq!(a.argmin(&[1])?.to_vec::<i64>()?, [1, 0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn argmin(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Min, axes).run_with_indices(self).map(|(_, indices)| indices)
    }

    /// The i64 index of the first greatest element over `axes`, or of the first NaN.
    /// [`Reduction::run_with_indices`] gives the values too.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![5, 2, 3, 3], &[2, 2])?;
    /// assert_eq!(a.argmax(&[1])?.to_vec::<i64>()?, [0, 0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn argmax(&self, axes: &[usize]) -> Result<Tensor> {
        Reduction::new(Reduce::Max, axes).run_with_indices(self).map(|(_, indices)| indices)
    }

    /// The `k` greatest elements along `axis`, greatest first, and their i64 indices.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![3, 9, 1, 9], &[4])?;
    /// let (values, indices) = a.top_k(3, 0)?;
    /// assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i64>()?), (vec![9, 9, 3], vec![1, 3, 0]));
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Reduction::run`].
    pub fn top_k(&self, k: usize, axis: usize) -> Result<(Tensor, Tensor)> {
        Reduction::new(Reduce::TopK(k), &[axis]).run_with_indices(self)
    }

    /// `eˣ / Σ eˣ` along `axis`, without overflow. A row with NaN, with infinity, or with nothing but minus infinity
    /// gives NaN.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1e30, 1e30, f64::NEG_INFINITY, 0.0], &[2, 2])?;
    /// assert_eq!(a.softmax(1)?.to_vec::<f64>()?, [0.5, 0.5, 0.0, 1.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Axis`], [`Error::UnsupportedDType`] unless the elements are real floats, or a failure of the device.
    pub fn softmax(&self, axis: usize) -> Result<Tensor> {
        let spec =
            RowOperation::softmax(&self.window.desc, axis, &TensorDesc::new(self.shape(), self.dtype().promoted())?)?;
        run_fresh(spec, &self.lend()?).map(|mut outputs| outputs.remove(0))
    }

    /// A row-major copy with another dtype, as NumPy's `astype`. What becomes of a float that the integer dtype cannot
    /// hold depends on the device.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1.9, -2.5], &[2])?;
    /// assert_eq!(a.cast(einfold::DType::I32)?.to_vec::<i32>()?, [1, -2]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnsupportedDType`] if imaginary parts would be lost or the device lacks the dtype, or a failure of the
    /// device.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        elementwise(&[self], Unary::Identity, None, 1.into(), dtype)
    }

    /// `unary` of each element. Integers become floats where the operator needs it, as in NumPy.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![4, 9], &[2])?;
    /// assert_eq!(a.map(einfold::Unary::Sqrt)?.to_vec::<f64>()?, [2.0, 3.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnsupportedDType`] if the dtype lacks the operator, or a failure of the device.
    pub fn map(&self, unary: Unary) -> Result<Tensor> {
        let dtype = match unary {
            Unary::Abs => self.dtype().real(),
            Unary::Identity | Unary::Negate | Unary::Relu | Unary::Conjugate => self.dtype(),
            _ => inexact(self.dtype()),
        };
        elementwise(&[self], unary, None, 1.into(), dtype)
    }

    /// Each element times `factor`.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2], &[2])?;
    /// assert_eq!(a.scale(3)?.to_vec::<i32>()?, [3, 6]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnsupportedDType`] if the dtype cannot hold the factor, or a failure of the device.
    pub fn scale(&self, factor: impl Into<Scalar>) -> Result<Tensor> {
        elementwise(&[self], Unary::Identity, None, factor.into(), self.dtype().promoted())
    }

    /// `binary` of each element and its fellow in `other`. Shapes broadcast and dtypes promote as in NumPy, so integers
    /// divide as f64.
    ///
    /// ```
    /// let a = einfold::Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(a.zip(einfold::Binary::Subtract, &a.select(0, 0)?)?.to_vec::<i32>()?, [0, 0, 2, 2]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Extent`], [`Error::DeviceMismatch`], [`Error::UnsupportedDType`] if the dtype lacks the operator, or a
    /// failure of the device.
    pub fn zip(&self, binary: Binary, other: &Tensor) -> Result<Tensor> {
        let common = DType::promote([self.dtype(), other.dtype()]);
        let dtype = if binary == Binary::Divide && !common.real().is_float() { DType::F64 } else { common };
        elementwise(&[self, other], Unary::Identity, Some(binary), 1.into(), dtype)
    }
}

/// `factor·unary(input)` of one or two inputs, joined, into a new tensor. Modes count from the last axis.
fn elementwise(inputs: &[&Tensor], unary: Unary, join: Option<Binary>, factor: Scalar, dtype: DType) -> Result<Tensor> {
    let mut shape = Extents::from_elem(1, inputs.iter().map(|input| input.shape().len()).max().unwrap_or(0));
    for input in inputs {
        let axes = shape.iter_mut().rev().zip(input.shape().iter().rev());
        axes.filter(|(known, _)| **known == 1).for_each(|(known, &extent)| *known = extent);
    }
    let operand = |desc: TensorDesc| {
        let modes: Vec<i64> = (-(desc.shape().len() as i64)..0).collect();
        OperandDesc::new(desc, &modes)
    };
    let descs = inputs.iter().map(|input| Ok(operand(input.desc())?.unary(unary))).collect::<Result<Vec<_>>>()?;
    let output = operand(TensorDesc::new(&shape, dtype)?)?;
    let description = Description::new(Kind::Elementwise(join.into_iter().collect()), &descs, None, &output);
    let operands: Vec<&dyn super::Operand> = inputs.iter().map(|&input| input as _).collect();
    OperationPlan::cached(description, inputs[0].device())?.run(&operands, &[factor; 2][..inputs.len()])
}
