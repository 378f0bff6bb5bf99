//! An expression and its options, before any shape is known.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Device, Plan, Tensor};
use crate::error::{Error, Result};
use crate::plan::{ContractionPlan, Options};
use crate::spec::{Contraction, TensorDesc};
use crate::syntax::{self, Expression};
use crate::types::{DType, Precision, Semiring};

/// How a plan's result lies in memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResultLayout {
    /// Dense, with the last axis fastest.
    #[default]
    RowMajor,
    /// Dense, with the first axis fastest.
    ColumnMajor,
    /// Dense, in whichever order of axes is fastest to write.
    Free,
    /// The strides of this descriptor, such as those of a block of a larger tensor.
    Like(TensorDesc),
}

/// A parsed expression with its options, ready to be planned for any shapes and device.
///
/// ```
/// use einfold::{Device, Einsum, ResultLayout, Tensor};
/// let a = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
/// let einsum = Einsum::parse("ij,jk->ik")?.result_layout(ResultLayout::ColumnMajor);
/// let plan = einsum.plan(&[a.desc(), a.desc()], &Device::cpu())?;
/// assert_eq!(plan.run(&[&a, &a])?.as_slice::<i32>()?, [7, 15, 10, 22]);
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Einsum {
    pub(super) expression: Expression,
    pub(super) strict: bool,
    pub(super) layout: ResultLayout,
    pub(super) dtype: Option<DType>,
    pub(super) precision: Precision,
    pub(super) semiring: Semiring,
    pub(super) options: Options,
    pub(super) constants: BTreeMap<usize, Tensor>,
}

impl Einsum {
    fn new(expression: Expression) -> Einsum {
        let ((layout, precision, semiring, constants), options) = (Default::default(), Options::explicit());
        Einsum { expression, strict: false, layout, dtype: None, precision, semiring, options, constants }
    }

    /// Parses NumPy's notation, with parentheses and labels beyond ASCII.
    ///
    /// # Errors
    /// [`Error::Expression`], which shows the place of the fault.
    pub fn parse(expression: &str) -> Result<Einsum> {
        syntax::parse(expression).map(Einsum::new)
    }

    /// An expression with integer labels. With no `output`, it is the labels that occur once, in rising order.
    ///
    /// ```
    /// let product = einfold::Einsum::from_labels(&[[0, 1], [1, 2]], Some(&[0, 2]))?;
    /// assert_eq!(product.to_string(), "0 1,1 2->0 2");
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if there is no operand, or an output label is repeated or in no operand.
    pub fn from_labels(inputs: &[impl AsRef<[i64]>], output: Option<&[i64]>) -> Result<Einsum> {
        Expression::from_integers(inputs.iter().map(AsRef::as_ref), output).map(Einsum::new)
    }

    /// Whether to refuse an extent of 1 against another extent, which otherwise broadcasts.
    pub fn strict(mut self, strict: bool) -> Einsum {
        self.strict = strict;
        self
    }

    /// How the result lies in memory; row-major unless set.
    pub fn result_layout(mut self, layout: ResultLayout) -> Einsum {
        self.options.free_layout = layout == ResultLayout::Free;
        self.layout = layout;
        self
    }

    /// The dtype of the result; unless set, the one that the operands promote to. Operands are widened to it as they are
    /// read, with no copy. A narrower float rounds the finished sums.
    ///
    /// ```
    /// use einfold::{DType, Device, Einsum, Tensor};
    /// let a = Tensor::from_vec(vec![100i8, -100], &[2])?;
    /// let plan = Einsum::parse("i,i")?.result_dtype(DType::I32).plan(&[a.desc(), a.desc()], &Device::cpu())?;
    /// assert_eq!(plan.run(&[&a, &a])?.to_vec::<i32>()?, [20_000]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    pub fn result_dtype(mut self, dtype: DType) -> Einsum {
        self.dtype = Some(dtype);
        self
    }

    /// How exactly f32 and c64 products are made; [`Precision::Full`] unless set.
    pub fn precision(mut self, precision: Precision) -> Einsum {
        self.precision = precision;
        self
    }

    /// The sum and the product; the usual ones unless set. Any α and β keep ordinary arithmetic.
    ///
    /// ```
    /// use einfold::{Device, Einsum, Semiring, Tensor};
    /// let roads = Tensor::from_vec(vec![0, 1, 9, 1, 0, 2, 9, 2, 0], &[3, 3])?;
    /// let two_legs = Einsum::parse("ij,jk->ik")?.semiring(Semiring::MinPlus);
    /// let plan = two_legs.plan(&[roads.desc(), roads.desc()], &Device::cpu())?;
    /// assert_eq!(plan.run(&[&roads, &roads])?.to_vec::<i32>()?, [0, 1, 3, 1, 0, 2, 3, 2, 0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    pub fn semiring(mut self, semiring: Semiring) -> Einsum {
        self.semiring = semiring;
        self
    }

    /// Whether planning times the best few kernels for each step on the device, and keeps the winners.
    pub fn tune(mut self, tune: bool) -> Einsum {
        self.options.compile.tune = tune;
        self
    }

    /// Whether planning waits for the kernels that are compiled for these very shapes; it does unless set. If not, a GPU
    /// starts at once with generic kernels, as [`contract`](super::contract()) does. The bits are the same.
    pub fn specialize(mut self, specialize: bool) -> Einsum {
        self.options.compile.specialize = specialize;
        self
    }

    /// Checks the operands' descriptors, chooses the order and compiles the kernels.
    ///
    /// # Errors
    /// [`Error::InputCount`], [`Error::Rank`] and [`Error::Extent`] if the descriptors do not fit the expression;
    /// [`Error::OutputMismatch`] and [`Error::OutputOverlapsItself`] for a bad [`ResultLayout::Like`];
    /// [`Error::Path`] for a bad path or another network's order; [`Error::MemoryLimit`];
    /// [`Error::SizeOverflow`], [`Error::UnsupportedDType`] and [`Error::Compilation`].
    pub fn plan(&self, inputs: &[TensorDesc], device: &Device) -> Result<Plan> {
        if !self.constants.is_empty() {
            return self.plan_with_constants(inputs, device);
        }
        Ok(Plan { inner: Arc::new(self.compile(inputs, device)?), device: device.clone(), constants: None })
    }

    pub(super) fn compile(&self, inputs: &[TensorDesc], device: &Device) -> Result<ContractionPlan> {
        ContractionPlan::new(self.bind(inputs)?, &self.options, device.backend())
    }

    pub(super) fn bind(&self, inputs: &[TensorDesc]) -> Result<Contraction> {
        let mut spec = Contraction::new(&self.expression, inputs, self.strict)?;
        self.dtype.map_or(Ok(()), |dtype| spec.set_result_dtype(dtype))?;
        spec.precision = self.precision;
        spec.set_semiring(self.semiring)?;
        let result = &spec.output.desc;
        match &self.layout {
            ResultLayout::RowMajor | ResultLayout::Free => {}
            ResultLayout::ColumnMajor => spec.output.desc = TensorDesc::column_major(result.shape(), result.dtype())?,
            ResultLayout::Like(desc) => spec.set_output(desc)?,
        }
        Ok(spec)
    }
}

impl FromStr for Einsum {
    type Err = Error;

    fn from_str(expression: &str) -> Result<Einsum> {
        Einsum::parse(expression)
    }
}

impl fmt::Display for Einsum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.expression.fmt(f)
    }
}
