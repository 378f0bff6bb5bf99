//! Tensors in the host's memory.

use candle_core::{CpuStorage, Error, Result, Storage, bail};
use einfold::{TensorDesc, View, ViewMut};

use crate::dtype::{to_candle, with_elements, with_variant};
use crate::error::wrapped;
use crate::storage::{Lent, Work, call};

fn view<'a>(operand: &Lent<'a>) -> Result<View<'a>> {
    let Storage::Cpu(storage) = operand.storage else { bail!("an operand of einsum is not on the CPU") };
    let (start, capacity) =
        with_elements!(storage, CpuStorage, |elements| (elements.as_ptr().cast::<u8>(), elements.len()));
    let origin = start.wrapping_add(operand.offset_in(capacity)?);
    // SAFETY: a tensor has its storage's dtype, its elements were found to lie in that storage, and that is locked.
    unsafe { View::from_raw(origin, operand.desc.clone()) }.map_err(wrapped)
}

/// Storage of no elements, with room for those of `desc`.
fn reserve(desc: &TensorDesc) -> Result<CpuStorage> {
    Ok(with_variant!(to_candle(desc.dtype())?, CpuStorage, |wrap| {
        let mut elements = Vec::new();
        elements
            .try_reserve_exact(desc.len())
            .map_err(|_| Error::msg(format!("no memory for einsum's result, {desc}")))?;
        wrap(elements)
    }))
}

pub(crate) fn run(operands: &[Lent<'_>], outputs: &[TensorDesc], work: Work<'_>) -> Result<Vec<Storage>> {
    let mut storages = outputs.iter().map(reserve).collect::<Result<Vec<_>>>()?;
    let view_mut = |(storage, desc): (&mut CpuStorage, &TensorDesc)| {
        let origin = with_elements!(storage, CpuStorage, |elements| elements.as_mut_ptr().cast::<u8>());
        // SAFETY: the storage is new, and has room for this row-major tensor.
        unsafe { ViewMut::from_raw(origin, desc.clone()) }.map_err(wrapped)
    };
    let mut views = storages.iter_mut().zip(outputs).map(view_mut).collect::<Result<Vec<_>>>()?;
    call(&operands.iter().map(view).collect::<Result<Vec<_>>>()?, &mut views, work)?;
    let finish = |(mut storage, desc): (CpuStorage, &TensorDesc)| {
        // SAFETY: the work has written every element, and on the CPU it is done when it returns.
        with_elements!(&mut storage, CpuStorage, |elements| unsafe { elements.set_len(desc.len()) });
        Ok(Storage::Cpu(storage))
    };
    storages.into_iter().zip(outputs).map(finish).collect()
}
