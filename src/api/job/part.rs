//! The sum of some slices, on the host.

use crate::api::operand::Source;
use crate::api::plan::run_fresh;
use crate::api::{Device, Einsum, Tensor, contract_into};
use crate::backend::Binding;
use crate::error::Result;
use crate::plan::{Compiled, Options};
use crate::program::Ending;
use crate::spec::Factor;
use crate::types::{DType, Reducer};

/// `tensor · 2^exponent`. The tensor is row-major, in the compute dtype, and shares its storage with no other.
pub(super) struct Part {
    pub tensor: Tensor,
    pub exponent: i64,
}

impl Part {
    /// The exponent of a part that is all zeros, below every other.
    pub const ZERO: i64 = i64::MIN / 2;

    /// This part times `factor`, with its largest real or imaginary part brought to between 1 and 2.
    pub fn normalised(self, factor: f64) -> Result<Part> {
        let (bytes, single) = (self.tensor.to_bytes()?, self.tensor.dtype().real() == DType::F32);
        let numbers = bytes.chunks_exact(if single { 4 } else { 8 }).map(|number| match single {
            true => f64::from(bytemuck::pod_read_unaligned::<f32>(number)),
            false => bytemuck::pod_read_unaligned::<f64>(number),
        });
        if numbers.clone().all(|number| number == 0.0) {
            return Ok(Part { exponent: Part::ZERO, ..self });
        }
        let largest = numbers.filter(|number| number.is_finite()).fold(0.0, |top, number| number.abs().max(top));
        // The scalar must itself be a number of the dtype.
        let bound = if single { 120.0 } else { 1000.0 };
        let power = if largest > 0.0 { (largest * factor).log2().floor().clamp(-bound, bound) } else { 0.0 };
        let mut tensor = Tensor::uninitialised(&self.tensor.desc(), Device::host())?;
        contract_into("...", &[&self.tensor], factor * 2f64.powi(-power as i32), 0, &mut tensor)?;
        Ok(Part { tensor, exponent: self.exponent + power as i64 })
    }

    /// `total` with this part merged in.
    pub fn added_to(self, total: Option<Part>, reducer: Reducer) -> Result<Part> {
        let Some(mut total) = total else { return Ok(self) };
        if reducer != Reducer::Sum {
            let shape = [&[2], self.tensor.shape()].concat();
            let bytes = [total.tensor.to_bytes()?, self.tensor.to_bytes()?].concat();
            let both = Tensor::from_bytes(&bytes, &shape, self.tensor.dtype())?;
            let mut spec = Einsum::parse("i...->...")?.bind(&[both.desc()])?;
            spec.reducer = reducer;
            let compiled = Compiled::new(spec, &Options::default(), Device::host().backend())?;
            let tensor = run_fresh(&compiled, Device::host(), [both.lend()?.binding].into_iter().collect())?;
            return Ok(Part { tensor, exponent: 0 });
        }
        let exponent = self.exponent.max(total.exponent);
        let scale = |part: &Part| 2f64.powi((part.exponent - exponent).max(-2000) as i32);
        contract_into("...", &[&self.tensor], scale(&self), scale(&total), &mut total.tensor)?;
        Ok(Part { exponent, ..total })
    }

    /// Writes the tensor as the result `factor`, with its dtype, layout and operator.
    ///
    /// # Safety
    /// `output` is on `device`, matches the factor's descriptor, and nothing else uses it.
    pub unsafe fn store(self, factor: &Factor, output: Binding<'_>, device: &Device) -> Result<()> {
        let tensor = self.tensor.to(device)?;
        let mut spec = Einsum::parse("...")?.bind(&[tensor.desc()])?;
        (spec.output.desc, spec.output.unary) = (factor.desc.clone(), factor.unary);
        let compiled = Compiled::new(spec, &Options::default(), device.backend())?;
        // SAFETY: the copy was planned for this tensor, and the caller promises the rest.
        unsafe { compiled.run(&[tensor.lend()?.binding, output], Ending::Store, &[]) }
    }
}
