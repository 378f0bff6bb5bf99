//! Reductions and softmax along numbered axes, and their checks.

use super::operation::{Description, Kind};
use super::operators::check_reducer;
use super::{OperandDesc, TensorDesc};
use crate::error::{Error, Result};
use crate::types::{DType, Extents, Reduce};

/// A reduction as the user described it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AxisReduction {
    pub reduce: Reduce,
    /// In rising order.
    pub axes: Extents,
    pub keep_axes: bool,
}

/// A valid operation on whole rows. The arguments are the input, the values and any indices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RowOperation {
    /// `None` is softmax, along one axis.
    pub reduction: Option<AxisReduction>,
    /// The axes of a row, in rising order.
    pub axes: Extents,
    pub input: TensorDesc,
    pub values: TensorDesc,
    pub indices: Option<TensorDesc>,
}

pub(crate) fn check_axes(axes: &[usize], rank: usize) -> Result<()> {
    if let Some(&axis) = axes.iter().find(|&&axis| axis >= rank) {
        return Err(Error::Axis { axis, rank });
    }
    let repeated = axes.windows(2).find(|pair| pair[0] == pair[1]);
    repeated.map_or(Ok(()), |pair| Err(Error::descriptor(format!("axis {} is named twice", pair[0]))))
}

fn check_output(desc: &TensorDesc, shape: &[usize], dtype: Option<DType>) -> Result<()> {
    if desc.shape() != shape || dtype.is_some_and(|dtype| dtype != desc.dtype()) {
        let expected = format!("{}{shape:?}", dtype.unwrap_or(desc.dtype()));
        return Err(Error::OutputMismatch { expected, actual: desc.to_string() });
    }
    desc.check_writable()
}

/// The float that NumPy takes for `exp` of this dtype.
pub(crate) fn inexact(dtype: DType) -> DType {
    if dtype.real().is_float() { dtype.promoted() } else { DType::promote([dtype, DType::F16]) }
}

impl AxisReduction {
    /// The extent in the result of each axis of the input; `None` for one that is dropped.
    pub fn fates<'a>(&'a self, shape: &'a [usize]) -> impl Iterator<Item = Option<usize>> + 'a {
        shape.iter().enumerate().map(|(axis, &extent)| match self.reduce {
            _ if !self.axes.contains(&axis) => Some(extent),
            Reduce::TopK(k) if self.axes.last() == Some(&axis) => Some(k),
            _ => self.keep_axes.then_some(1),
        })
    }

    /// The descriptor of fresh values, with NumPy's dtype.
    pub fn result(&self, input: &TensorDesc) -> Result<TensorDesc> {
        check_axes(&self.axes, input.shape().len())?;
        let (dtype, exact) = (input.dtype(), !input.dtype().real().is_float());
        let dtype = match self.reduce {
            Reduce::Sum | Reduce::Product if dtype.is_integer() && !dtype.is_signed_integer() => DType::U64,
            Reduce::Sum | Reduce::Product if exact => DType::I64,
            Reduce::Mean | Reduce::LogSumExp if exact => DType::F64,
            Reduce::Sum | Reduce::Product | Reduce::Mean | Reduce::LogSumExp => dtype.promoted(),
            Reduce::Any | Reduce::All => DType::Bool,
            Reduce::MaxAbs => dtype.real(),
            _ => dtype,
        };
        if let Reduce::TopK(k) = self.reduce {
            if self.axes.is_empty() {
                return Err(Error::descriptor("top-k needs an axis"));
            }
            if k > self.terms(input) {
                return Err(Error::TopK { k, extent: self.terms(input) });
            }
        }
        TensorDesc::new(&self.fates(input.shape()).flatten().collect::<Extents>(), dtype)
    }

    fn terms(&self, input: &TensorDesc) -> usize {
        self.axes.iter().map(|&axis| input.shape()[axis]).product()
    }

    /// The reduction into `values`, without indices.
    pub fn describe(&self, input: &TensorDesc, values: &TensorDesc) -> Result<Description> {
        check_output(values, self.result(input)?.shape(), None)?;
        let modes: Vec<i64> = (0..).take(input.shape().len()).collect();
        // A kept axis of extent 1 gets a mode of its own.
        let mode = |axis: usize| if self.axes.contains(&axis) { !modes[axis] } else { modes[axis] };
        let kept = self.fates(input.shape()).enumerate().filter_map(|(axis, fate)| fate.map(|_| mode(axis)));
        let output = OperandDesc::new(values.clone(), &kept.collect::<Vec<i64>>())?;
        Ok(Description::new(Kind::Reduction(self.reduce), &[OperandDesc::new(input.clone(), &modes)?], None, &output))
    }

    /// The reduction by a search of each row.
    pub fn search(
        &self,
        input: &TensorDesc,
        values: &TensorDesc,
        indices: Option<&TensorDesc>,
    ) -> Result<RowOperation> {
        let (result, reduce) = (self.result(input)?, self.reduce);
        if !matches!(reduce, Reduce::Min | Reduce::Max | Reduce::MaxAbs | Reduce::TopK(_)) {
            return Err(Error::NoIndices { reduce });
        }
        check_reducer(reduce.reducer(), result.dtype())?;
        let terms = self.terms(input);
        if terms == 0 && reduce != Reduce::TopK(0) {
            return Err(Error::EmptyReduction { reduce });
        }
        check_output(values, result.shape(), Some(result.dtype()))?;
        if let Some(indices) = indices {
            check_output(indices, result.shape(), None)?;
            let (dtype, bits) = (indices.dtype(), 8 * indices.dtype().size() as u32);
            let most = 1u128 << (bits - u32::from(dtype.is_signed_integer())).min(64);
            if !dtype.is_integer() || bits < 32 || terms as u128 > most {
                let reason = format!("indices need an integer of 32 or 64 bits that counts to {terms}");
                return Err(Error::UnsupportedDType { dtype, reason });
            }
        }
        let (input, values, indices) = (input.clone(), values.clone(), indices.cloned());
        Ok(RowOperation { reduction: Some(self.clone()), axes: self.axes.clone(), input, values, indices })
    }
}

impl RowOperation {
    pub fn softmax(input: &TensorDesc, axis: usize, values: &TensorDesc) -> Result<RowOperation> {
        check_axes(&[axis], input.shape().len())?;
        if !input.dtype().is_float() {
            return Err(Error::UnsupportedDType { dtype: input.dtype(), reason: "softmax needs a real float".into() });
        }
        check_output(values, input.shape(), Some(input.dtype().promoted()))?;
        let (input, values) = (input.clone(), values.clone());
        Ok(RowOperation { reduction: None, axes: smallvec::smallvec![axis], input, values, indices: None })
    }

    pub fn arguments(&self) -> impl Iterator<Item = &TensorDesc> {
        [&self.input, &self.values].into_iter().chain(&self.indices)
    }
}
