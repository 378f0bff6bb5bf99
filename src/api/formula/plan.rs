//! A formula that is compiled for some descriptors and a device.

use std::fmt;
use std::sync::Arc;

use crate::api::binding::{Bindings, bind_inputs, bind_output};
use crate::api::operand::Source;
use crate::api::{Device, Operand, Output, Tensor};
use crate::backend::Binding;
use crate::error::{Error, Result};
use crate::plan::formula::{CompiledFormula, Prepared};
use crate::spec::TensorDesc;
use crate::types::{DType, Scalar};

/// A [`Formula`](super::Formula) that is ready to run many times, from any thread. Printing it shows each kernel, with
/// the statements that it holds a part of.
///
/// ```
/// use einfold::{Device, Formula, Tensor};
/// let x = Tensor::from_vec(vec![-1.0f32, 2.0], &[2])?;
/// let plan = Formula::parse("y[i] = relu(x[i]) * gain + i")?.plan(&[("x", x.desc())], &Device::cpu())?;
/// assert_eq!(plan.run(&[&x], &[("gain", 3.0.into())])?[0].to_vec::<f32>()?, [0.0, 7.0]);
/// assert!(plan.run(&[&x], &[]).is_err());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone)]
pub struct FormulaPlan {
    pub(super) planned: Arc<Planned>,
    pub(super) device: Device,
    pub(super) prepared: Option<Arc<Prepared>>,
}

/// The part of a plan that its device may cache, which does not keep that device alive.
pub(super) struct Planned {
    pub inner: CompiledFormula,
    pub tensors: Vec<(String, TensorDesc)>,
    pub numbers: Vec<String>,
    pub results: Vec<String>,
}

impl FormulaPlan {
    /// The results, in new row-major tensors. The tensors come in the order in which they were planned.
    ///
    /// # Errors
    /// [`Error::InputCount`], [`Error::OperandMismatch`] and [`Error::DeviceMismatch`]; [`Error::Descriptor`] if a number
    /// is missing, unknown, not of its kind, or too large for the integers beside it; or a failure of the device. [`Error::Position`] if a gather or a scatter
    /// leaves its tensor. A GPU reports that later: from a run after this one has ended, which then does nothing, or as
    /// [`Device::check_positions`] says.
    pub fn run(&self, tensors: &[&dyn Operand], numbers: &[(&str, Scalar)]) -> Result<Vec<Tensor>> {
        let (bound, numbers) = (self.bind(tensors)?, self.numbers(numbers)?);
        let fresh = |desc| Tensor::fresh(desc, &self.device);
        let results = self.planned.inner.results.iter().map(fresh).collect::<Result<Vec<_>>>()?;
        let mut bindings = bound.to_vec();
        for result in &results {
            bindings.push(result.lend()?.binding);
        }
        // SAFETY: the tensors were checked, and the results are new and made from the plan's own descriptors.
        unsafe { self.run_bound(&bindings, &numbers) }?;
        Ok(results)
    }

    /// Writes the results to tensors that match [`FormulaPlan::result_descs`]. Their old elements are never read.
    ///
    /// # Errors
    /// As for [`FormulaPlan::run`] and [`Plan::run_into`](crate::Plan::run_into), and [`Error::Descriptor`] for another
    /// number of results.
    pub fn run_into(
        &self,
        tensors: &[&dyn Operand],
        numbers: &[(&str, Scalar)],
        results: &mut [&mut dyn Output],
    ) -> Result<()> {
        let (planned, numbers) = (&self.planned.inner.results, self.numbers(numbers)?);
        if results.len() != planned.len() {
            return Err(Error::descriptor(format!(
                "{} tensors were given for {} results",
                results.len(),
                planned.len()
            )));
        }
        let results = results.iter_mut().map(|result| result.lend_mut()).collect::<Result<Vec<_>>>()?;
        let mut bindings: Bindings<'_> = self.bind(tensors)?.into_iter().collect();
        for ((result, shared), desc) in results.iter().zip(planned) {
            bind_output(desc, &self.device, result, *shared, &mut bindings)?;
        }
        // SAFETY: every argument was checked against its descriptor and the device, and the results are exclusive.
        unsafe { self.run_bound(&bindings, &numbers) }
    }

    /// # Safety
    /// As for [`CompiledFormula::run`].
    unsafe fn run_bound(&self, bindings: &[Binding<'_>], numbers: &[Scalar]) -> Result<()> {
        // Recorded work may outlive the plan, so it makes its own tables.
        let prepared = self.prepared.as_deref().filter(|_| !self.device.backend().is_recording());
        // SAFETY: the caller's promises.
        unsafe { self.planned.inner.run(bindings, numbers, prepared, self.device.verdicts()) }
    }

    /// This plan, with the work on some tensors alone done once and for all: positions are computed, checked and sorted.
    /// The new plan holds the outcome, beside its [`FormulaPlan::peak_memory`].
    ///
    /// Its runs still take every tensor. If a constant then has other elements, the results are unspecified, but no other
    /// memory is touched. While work is being recorded, nothing is done ahead.
    ///
    /// ```
    /// use einfold::{Device, Formula, Tensor};
    /// let (x, to) = (Tensor::from_vec(vec![1.0, 2.0, 4.0], &[3])?, Tensor::from_vec(vec![2, 0, 2], &[3])?);
    /// let plan = Formula::parse("y[to[i]:i] = x[i]")?.plan(&[("x", x.desc()), ("to", to.desc())], &Device::cpu())?;
    /// let plan = plan.with_constants(&[("to", &to)])?;
    /// assert_eq!(plan.run(&[&x, &to], &[])?[0].to_vec::<f64>()?, [2.0, 0.0, 5.0]);
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if a name is not that of a planned tensor; [`Error::OperandMismatch`] and
    /// [`Error::DeviceMismatch`]; a failure of the device; and [`Error::Position`], for which this waits.
    pub fn with_constants(&self, constants: &[(&str, &dyn Operand)]) -> Result<FormulaPlan> {
        let planned = &self.planned.tensors;
        let find = |(name, _): &(&str, &dyn Operand)| {
            let unknown = || Error::descriptor(format!("the plan has no tensor named {name:?}"));
            planned.iter().position(|tensor| tensor.0 == *name).ok_or_else(unknown)
        };
        let places = constants.iter().map(find).collect::<Result<Vec<_>>>()?;
        let (tensors, mut bound) = (constants.iter().map(|constant| constant.1).collect::<Vec<_>>(), Bindings::new());
        bind_inputs(places.iter().map(|&at| &planned[at].1), &self.device, &tensors, &mut bound)?;
        if self.device.backend().is_recording() {
            return Ok(self.clone());
        }
        let mut bindings = vec![None; planned.len()];
        places.into_iter().zip(bound).for_each(|(at, binding)| bindings[at] = Some(binding));
        // SAFETY: the constants were checked against their descriptors and the device.
        let prepared = unsafe { self.planned.inner.prepare(&bindings) }?;
        Ok(FormulaPlan { prepared: Some(Arc::new(prepared)), ..self.clone() })
    }

    /// The row-major descriptor of each result.
    pub fn result_descs(&self) -> &[TensorDesc] {
        &self.planned.inner.results
    }

    /// The bytes that a run needs beside its operands and results.
    pub fn peak_memory(&self) -> usize {
        self.planned.inner.peak()
    }

    /// In how many parts a run is done, for the memory limit, the cache or a mask; 1 if it is done whole.
    pub fn slices(&self) -> u64 {
        self.planned.inner.slices()
    }

    /// The floating-point operations of a run, where a multiply-add is two and any other function one.
    pub fn flops(&self) -> f64 {
        self.planned.inner.flops()
    }

    fn bind<'a>(&self, tensors: &[&'a dyn Operand]) -> Result<Bindings<'a>> {
        let (planned, mut bindings) = (&self.planned.tensors, Bindings::new());
        if tensors.len() != planned.len() {
            return Err(Error::InputCount { expected: planned.len(), actual: tensors.len() });
        }
        bind_inputs(planned.iter().map(|tensor| &tensor.1), &self.device, tensors, &mut bindings)?;
        Ok(bindings)
    }

    /// The given numbers, in the plan's order.
    fn numbers(&self, given: &[(&str, Scalar)]) -> Result<Vec<Scalar>> {
        let Planned { inner, numbers, .. } = &*self.planned;
        for (at, (name, _)) in given.iter().enumerate() {
            if !numbers.iter().any(|own| own == name) || given[..at].iter().any(|earlier| earlier.0 == *name) {
                return Err(Error::descriptor(format!("{name:?} is given twice, or is no number of the formula")));
            }
        }
        let find = |(name, &kind): (&String, &DType)| {
            let missing = || Error::descriptor(format!("no tensor or number is given for operand {name}"));
            let value = given.iter().find(|number| number.0 == name).ok_or_else(missing)?.1;
            let fits = match kind {
                DType::Bool => value == false.into() || value == true.into(),
                DType::I64 => value == (value.wrapped() as i64).into(),
                _ => value.fits(kind),
            };
            let (re, im) = value.parts();
            fits.then_some(value).ok_or_else(|| Error::descriptor(format!("{name} is {re}{im:+}j, which is no {kind}")))
        };
        numbers.iter().zip(&inner.numbers.given).map(find).collect()
    }
}

impl fmt::Display for FormulaPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Planned { inner, tensors, results, .. } = &*self.planned;
        let all = tensors.iter().map(|(name, desc)| (name, desc)).chain(results.iter().zip(&inner.results));
        let (names, shown): (Vec<&str>, Vec<String>) =
            all.map(|(name, desc)| (&**name, format!("{name}: {desc}"))).unzip();
        let (inputs, outputs) = shown.split_at(tensors.len());
        writeln!(f, "{} → {} on {}", inputs.join(", "), outputs.join(", "), self.device.name())?;
        f.write_str(&inner.describe(&names))
    }
}

impl fmt::Debug for FormulaPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FormulaPlan({} tensors → {:?} on {})", self.planned.tensors.len(), self.result_descs(), self.device)
    }
}
