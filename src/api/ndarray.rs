//! `ndarray`'s arrays and views as operands and outputs, with no copy.

use ndarray::{ArrayBase, ArrayViewD, Data, DataMut, Dimension, IxDyn, ShapeBuilder};

use super::operand::{Loan, Sink, Source};
use super::{Operand, Output, Tensor};
use crate::error::{Error, Result};
use crate::spec::TensorDesc;
use crate::types::Element;

impl<T: Element, S: Data<Elem = T>, D: Dimension> Operand for ArrayBase<S, D> {}

impl<T: Element, S: Data<Elem = T>, D: Dimension> Source for ArrayBase<S, D> {
    fn lend(&self) -> Result<Loan<'_>> {
        Ok(Loan::host(TensorDesc::strided(self.shape(), self.strides(), T::DTYPE)?, self.as_ptr().cast_mut().cast()))
    }
}

impl<T: Element, S: DataMut<Elem = T>, D: Dimension> Output for ArrayBase<S, D> {}

impl<T: Element, S: DataMut<Elem = T>, D: Dimension> Sink for ArrayBase<S, D> {
    fn lend_mut(&mut self) -> Result<(Loan<'_>, bool)> {
        // This comes first, as it may unshare the array and so change its strides.
        let origin = self.as_mut_ptr().cast();
        Ok((Loan::host(TensorDesc::strided(self.shape(), self.strides(), T::DTYPE)?, origin), false))
    }
}

impl Tensor {
    /// The elements as an `ndarray` view, with no copy.
    ///
    /// ```
    /// let a = ndarray::array![[1.0, 2.0], [3.0, 4.0]];
    /// let c = einfold::contract("ij,jk->ik", &[&a, &a.t()])?;
    /// assert_eq!(c.as_array::<f64>()?[[0, 1]], 11.0);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`Tensor::as_slice`].
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        let shape = IxDyn(self.shape()).set_f(!self.window.desc.is_row_major());
        ArrayViewD::from_shape(shape, self.as_slice()?).map_err(|error| Error::descriptor(error.to_string()))
    }
}
