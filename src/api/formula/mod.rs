//! Whole computations in index notation.

mod plan;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

pub use self::plan::FormulaPlan;
use self::plan::Planned;
use super::{Device, Operand, Tensor};
use crate::error::{Error, Result};
use crate::plan::Options;
use crate::plan::formula::CompiledFormula;
use crate::program::formula::Draft;
use crate::spec::formula::{Request, Settings};
use crate::spec::{Contraction, TensorDesc};
use crate::syntax;
use crate::types::{DType, Precision, Scalar, limits};

/// Statements in index notation, with sums, functions and any reduction between their products. `docs/formulas.md`
/// defines the notation.
///
/// ```
/// use einfold::{Formula, Tensor};
/// let nearest = Formula::parse("best[n] = argmin[c](sum[d]((X[n,d] - C[c,d])**2))")?;
/// let points = Tensor::from_vec(vec![0.0f32, 1.0, 9.0, 9.0, 1.0, 0.0], &[3, 2])?;
/// let centres = Tensor::from_vec(vec![10.0f32, 10.0, 0.0, 0.0], &[2, 2])?;
/// let results = nearest.run(&[("X", &points), ("C", &centres)], &[])?;
/// assert_eq!(results[0].to_vec::<i64>()?, [1, 0, 1]);
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Formula {
    request: Request,
    memory_limit: Option<usize>,
    specialize: bool,
}

/// All that a cached plan depends on, beside its device.
struct Call {
    formula: Formula,
    tensors: Vec<(String, TensorDesc)>,
}

fn owned(names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| name.as_ref().to_owned()).collect()
}

fn owned_tensors(tensors: &[(&str, TensorDesc)]) -> Vec<(String, TensorDesc)> {
    tensors.iter().map(|(name, desc)| ((*name).to_owned(), desc.clone())).collect()
}

impl Formula {
    /// Parses and checks the text.
    ///
    /// # Errors
    /// [`Error::Formula`], with carets under the fault, also past 1 MiB, 4,096 operations and operands, 256 indices or
    /// 100 levels of nesting.
    pub fn parse(text: &str) -> Result<Formula> {
        let syntax = Arc::new(syntax::formula::Formula::parse(text)?);
        Ok(Formula { request: Request { syntax, settings: Settings::default() }, memory_limit: None, specialize: true })
    }

    /// The formula for an einsum whose operand number `sparse` is a list of entries. `operands` have the shapes and dtypes
    /// of all, as if that one were dense. [`SparseTensor`](super::SparseTensor) runs this for you.
    ///
    /// The formula takes the vector `values`, a vector `positions0`, `positions1` and so on for each sparse axis that it
    /// needs, and the dense operands as `operand0`, `operand1` and so on, by their numbers in the expression.
    ///
    /// ```
    /// use einfold::{DType, Formula, TensorDesc};
    /// let operands = [TensorDesc::new(&[9, 4], DType::F32)?, TensorDesc::new(&[4], DType::F32)?];
    /// let formula = Formula::sparse("ij,j->i", &operands, 0)?;
    /// assert_eq!(formula.operands(), ["positions0", "values", "positions1", "operand1"]);
    /// assert_eq!(formula.extents()[0].1, 9);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`contract`](super::contract) for a bad expression or shape; [`Error::Descriptor`] if there is no such
    /// operand; and [`Error::Formula`] past the limits of a formula.
    pub fn sparse(expression: &str, operands: &[TensorDesc], sparse: usize) -> Result<Formula> {
        let contraction = Contraction::new(&syntax::parse(expression)?, operands, false)?;
        if sparse >= operands.len() {
            return Err(Error::descriptor(format!(
                "operand {sparse} is to be sparse, but there are {}",
                operands.len()
            )));
        }
        let (text, extents) = contraction.as_sparse_formula(sparse);
        let mut formula = Formula::parse(&text)?;
        formula.request.settings.extents = extents;
        Ok(formula)
    }

    /// The extents that have been given, each with its index.
    pub fn extents(&self) -> &[(String, usize)] {
        &self.request.settings.extents
    }

    /// Gives the extent of an index. One that subscripts no axis alone needs that.
    pub fn extent(mut self, index: &str, extent: usize) -> Formula {
        self.request.settings.extents.push((index.to_owned(), extent));
        self
    }

    /// Names the statements that are results, in place of those that nothing reads.
    pub fn outputs(mut self, names: &[impl AsRef<str>]) -> Formula {
        self.request.settings.outputs = Some(owned(names));
        self
    }

    /// Says that the number `name` is a bool, an integer or complex, by any dtype of that kind; otherwise it is real.
    /// A number has no width of its own, and takes that of the tensors beside it.
    pub fn number(mut self, name: &str, kind: DType) -> Formula {
        self.request.settings.numbers.push((name.to_owned(), kind));
        self
    }

    /// How exactly f32 and c64 products are made.
    pub fn precision(mut self, precision: Precision) -> Formula {
        self.request.settings.precision = precision;
        self
    }

    /// The most bytes that a run may take beside its operands and results. The default is half the device's memory.
    pub fn memory_limit(mut self, bytes: usize) -> Formula {
        self.memory_limit = Some(bytes);
        self
    }

    /// Whether [`Formula::plan`] waits for a GPU's fastest kernels, as it does unless this is `false`; see
    /// [`Einsum::specialize`](super::Einsum::specialize). Even then, as in [`Formula::run`], the first plan
    /// for a set of dtypes that has much work to do waits for them.
    pub fn specialize(mut self, specialize: bool) -> Formula {
        self.specialize = specialize;
        self
    }

    /// The formula whose results are the gradients of these operands. It has one more operand for each result `Y` of
    /// this formula: its cotangent `Y'`, with the same shape and dtype, which is zero if it is not given. A name that is
    /// taken gets a further prime. Complex gradients are as for [`GradientPlan`](super::GradientPlan).
    ///
    /// ```
    /// use einfold::{Formula, Tensor};
    /// let gradient = Formula::parse("loss = sum[i](x[i]**3)")?.gradient(&["x"])?;
    /// let (x, one) = (Tensor::from_vec(vec![1.0, 2.0], &[2])?, Tensor::from_vec(vec![1.0], &[])?);
    /// assert_eq!(gradient.run(&[("x", &x), ("loss'", &one)], &[])?[0].to_vec::<f64>()?, [3.0, 12.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if a name is not an operand's, or for a fourth derivative.
    pub fn gradient(&self, operands: &[impl AsRef<str>]) -> Result<Formula> {
        let (mut gradient, known, wanted) = (self.clone(), self.operands(), owned(operands));
        if let Some(name) = wanted.iter().find(|name| !known.contains(name)) {
            return Err(Error::descriptor(format!("the formula has no operand named {name:?}")));
        }
        if self.request.settings.gradients.len() == limits::FORMULA_DERIVATIVES {
            let most = limits::FORMULA_DERIVATIVES;
            return Err(Error::descriptor(format!("a formula can be differentiated at most {most} times")));
        }
        gradient.request.settings.gradients.push(wanted);
        Ok(gradient)
    }

    /// The names of the tensors and numbers that a run takes, in the order in which they first occur. Those in a tensor's
    /// subscripts come before it.
    pub fn operands(&self) -> Vec<String> {
        self.request.names().0
    }

    /// The names of the results, in the order in which a run returns them.
    pub fn results(&self) -> Vec<String> {
        self.request.names().2
    }

    /// The shape and dtype of each result for these tensors, with no planning.
    ///
    /// # Errors
    /// As for [`Formula::plan`], but for those of a device.
    pub fn result_descs(&self, tensors: &[(&str, TensorDesc)]) -> Result<Vec<TensorDesc>> {
        Ok(Draft::new(&self.request.bind(&owned_tensors(tensors))?, Default::default())?.result_descs())
    }

    /// Plans and compiles the formula for these tensors, unless the device has that plan cached. An operand without axes
    /// that is not among them is a number, which each run is given.
    ///
    /// # Errors
    /// [`Error::Formula`] if extents disagree or are unknown, an affine subscript can leave its axis, or a dtype does not suit an
    /// operation; [`Error::Descriptor`] for a name that is missing, unknown or given twice;
    /// [`Error::EmptyReduction`], [`Error::SizeOverflow`], [`Error::UnsupportedDType`] and [`Error::MemoryLimit`].
    pub fn plan(&self, tensors: &[(&str, TensorDesc)], device: &Device) -> Result<FormulaPlan> {
        let mut hasher = FxHasher::default();
        (self.key(), tensors).hash(&mut hasher);
        let fits = |call: &Call, _: &Arc<Planned>| {
            let mut pairs = call.tensors.iter().zip(tensors);
            (call.formula.key(), call.tensors.len()) == (self.key(), tensors.len())
                && pairs.all(|(own, given)| own.0 == given.0 && own.1 == given.1)
        };
        let cached = device.plans().find(hasher.finish(), fits, || {
            let (tensors, mut options) = (owned_tensors(tensors), Options::default());
            (options.memory_limit, options.compile.specialize) = (self.memory_limit, self.specialize);
            let bound = self.request.bind(&tensors)?;
            let inner = CompiledFormula::new(&bound, &options, device.backend())?;
            let bytes = inner.footprint() + self.request.syntax.footprint();
            let planned =
                Planned { inner, numbers: bound.numbers(), tensors: tensors.clone(), results: self.results() };
            Ok((Call { formula: self.clone(), tensors }, Arc::new(planned), bytes))
        })?;
        Ok(FormulaPlan { planned: Arc::clone(&cached.plan), device: device.clone(), prepared: None })
    }

    /// The results, in new row-major tensors on the device of the first tensor. With no tensor that is the CPU.
    ///
    /// # Errors
    /// As for [`Formula::plan`] and [`FormulaPlan::run`].
    pub fn run(&self, tensors: &[(&str, &dyn Operand)], numbers: &[(&str, Scalar)]) -> Result<Vec<Tensor>> {
        let loans = tensors.iter().map(|tensor| tensor.1.lend()).collect::<Result<Vec<_>>>()?;
        let device = loans.first().map_or(Device::host(), |loan| loan.device);
        let descs: Vec<_> = tensors.iter().zip(&loans).map(|(tensor, loan)| (tensor.0, loan.desc().clone())).collect();
        let plan = self.clone().specialize(false).plan(&descs, device)?;
        plan.run(&tensors.iter().map(|tensor| tensor.1).collect::<Vec<_>>(), numbers)
    }

    fn key(&self) -> (&str, &Settings, Option<usize>, bool) {
        (&self.request.syntax.text, &self.request.settings, self.memory_limit, self.specialize)
    }
}

/// Shows the text.
impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.request.syntax.text)
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Formula({:?} → {:?})", self.request.syntax.text, self.results())
    }
}
