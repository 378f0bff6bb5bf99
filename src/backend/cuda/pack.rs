//! Copies that put a product's tensors into the order that its kernel likes best, and apply the functions that it
//! cannot.

use smallvec::{SmallVec, smallvec};

use super::tile::{self, Math};
use crate::backend::gpu::{self, Limits};
use crate::program::{ALIGNMENT, Access, Epilogue, Input, Place, Role, Step};
use crate::types::{DType, Strides};

/// The index of the result, after the two inputs.
const RESULT: usize = 2;

type Axes = SmallVec<[usize; 8]>;

/// A product with some of its tensors in the workspace.
pub(crate) struct Packed {
    /// The copies of inputs.
    pub before: SmallVec<[Step; 2]>,
    pub product: Step,
    /// The copy of the result, with the epilogue.
    pub after: Option<Step>,
    /// The bytes of workspace, a multiple of 256.
    pub bytes: usize,
}

impl Packed {
    /// The rough time of each copy.
    pub fn copying_seconds(&self, limits: &Limits) -> impl Iterator<Item = f64> {
        self.before.iter().chain(&self.after).map(|copy| gpu::quote::streaming_seconds(copy, limits))
    }
}

/// Every choice of the tensors to copy, starting with none.
pub(crate) fn all_copies() -> impl Iterator<Item = [bool; 3]> + Clone {
    (0..8).map(|mask| [1, 2, 4].map(|bit| mask & bit != 0))
}

fn access(step: &Step, tensor: usize) -> &Access {
    if tensor == RESULT { &step.output } else { &step.inputs[tensor].access }
}

fn owners(role: Role) -> &'static [usize] {
    match role {
        Role::Batch => &[RESULT, 0, 1],
        Role::Left => &[0, RESULT],
        Role::Right => &[1, RESULT],
        Role::Summed => &[0, 1],
    }
}

/// The axis along which a tensor's elements lie closest.
pub(crate) fn fastest_axis(access: &Access) -> Option<usize> {
    let moving = (0..access.strides.len()).filter(|&axis| access.strides[axis] != 0);
    moving.min_by_key(|&axis| access.strides[axis].unsigned_abs())
}

/// The axes of a role, fastest first: as a tensor that stays has them, or else as spares a copy a transposition.
fn order(step: &Step, packed: [bool; 3], role: Role) -> Axes {
    let say = |&&tensor: &&usize| {
        let leads = fastest_axis(access(step, tensor)).is_some_and(|axis| step.role(axis) == role);
        (!packed[tensor], leads, step.elements(access(step, tensor)))
    };
    let strides = &access(step, *owners(role).iter().max_by_key(say).unwrap_or(&0)).strides;
    let mut axes: Axes = step.axes(role).collect();
    axes.sort_by_key(|&axis| strides[axis].unsigned_abs());
    axes
}

/// The bytes of a line and of a sector of the cache.
const CACHE_UNITS: [usize; 2] = [128, 32];

/// A row is padded to a unit only if it is this many units long, which bounds the waste.
const UNITS_PER_PADDING: usize = 8;

/// The bound on a copy's elements or bytes. No card has that much memory, and sums of such sizes do not overflow.
const SIZE_LIMIT: usize = 1 << 48;

/// The elements from one row of a copy to the next. Each row starts on a vector; longer ones start on a sector of the
/// cache, or on a line, where that adds at most an eighth.
pub(crate) fn pitch(row: usize, dtype: DType) -> usize {
    let unit = CACHE_UNITS.into_iter().find(|unit| row >= UNITS_PER_PADDING * unit / dtype.size()).unwrap_or(ALIGNMENT);
    row.next_multiple_of(unit / dtype.size())
}

/// The strides of a packed tensor, and its elements with padding. `None` on overflow. Bytes stay bytes only for the 8-bit
/// instructions, which need the terms of a sum side by side.
fn layout(step: &Step, packed: [bool; 3], tensor: usize, dtype: DType) -> Option<(Strides, usize)> {
    let old = access(step, tensor);
    let mut roles = [[Role::Summed, Role::Left], [Role::Summed, Role::Right], [Role::Right, Role::Left]][tensor];
    let has_choice = tensor == RESULT || !dtype.is_byte() || !tile::bytes::has_pairs(step);
    if has_choice && fastest_axis(old).is_some_and(|axis| order(step, packed, roles[1]).first() == Some(&axis)) {
        roles.swap(0, 1);
    }
    let axes = roles.into_iter().chain([Role::Batch]).flat_map(|role| order(step, packed, role));
    let (mut strides, mut next, mut last, mut padded) = (smallvec![0; step.extents.len()], 1usize, None, false);
    let strides_mut: &mut Strides = &mut strides;
    for axis in axes.filter(|&axis| old.strides[axis] != 0) {
        // The first run that no other tensor breaks is padded.
        let continues = last.is_none_or(|last: usize| {
            let mut staying =
                owners(step.role(axis)).iter().filter(|&&t| !packed[t]).map(|&t| &access(step, t).strides);
            step.role(last) == step.role(axis) && staying.all(|s| s[axis] == s[last] * step.extents[last] as isize)
        });
        if !continues && !std::mem::replace(&mut padded, true) && next >= 8 {
            next = pitch(next, dtype);
        }
        strides_mut[axis] = next as isize;
        next = next.checked_mul(step.extents[axis]).filter(|&elements| elements < SIZE_LIMIT)?;
        last = Some(axis);
    }
    Some((strides, next))
}

/// The step that copies `input` to `output` over the axes of `step` that `output` has.
fn copy(step: &Step, input: Input, epilogue: Epilogue, output: Access, compute: DType) -> Step {
    let extents =
        step.extents.iter().zip(&output.strides).map(|(&extent, &stride)| if stride == 0 { 1 } else { extent });
    let copy = Step::new(extents.collect(), step.extents.len(), [input], output);
    Step { compute, precision: step.precision, epilogue, ..copy }.canonical(0)
}

/// `step` with the chosen inputs, and perhaps the result, packed. A copy takes over its tensor's prologue or epilogue.
/// It widens bytes.
pub(crate) fn pack(step: &Step, packed: [bool; 3]) -> Option<Packed> {
    pack_for(step, packed, Math::Half)
}

/// The same for a product by `math`. For [`Math::Bytes`], the copies of inputs keep their bytes.
pub(crate) fn pack_for(step: &Step, packed: [bool; 3], math: Math) -> Option<Packed> {
    let mut all = Packed { before: SmallVec::new(), product: step.clone(), after: None, bytes: 0 };
    for tensor in (0..3).filter(|&tensor| packed[tensor]) {
        let old = access(step, tensor).clone();
        // A copy keeps its tensor's dtype only where that rounds nothing, so that a result is rounded once.
        let keeps_dtype = match step.inputs.get(tensor) {
            Some(input) => {
                math == Math::Bytes
                    || (old.dtype.real().is_float() && !old.dtype.is_fp8() && tile::holds_prologue(input, step.compute))
            }
            None => step.epilogue.is_identity() && !old.dtype.is_fp8() && old.dtype.accumulator() == step.compute,
        };
        let is_exact = |input: &Input| old.dtype.is_byte() && tile::holds_prologue(input, step.compute);
        let half = step.inputs.get(tensor).filter(|input| is_exact(input)).and_then(|_| tile::bytes::half_dtype(step));
        let dtype = if keeps_dtype { old.dtype } else { half.unwrap_or(step.compute) };
        let (strides, elements) = layout(step, packed, tensor, dtype)?;
        let new = Access { place: Place::Workspace(all.bytes), dtype, strides, aligned: true };
        all.bytes += (elements * dtype.size()).next_multiple_of(256);
        if tensor == RESULT {
            let epilogue = std::mem::take(&mut all.product.epilogue);
            all.after = Some(copy(step, Input::plain(new.clone()), epilogue, old, step.compute));
            all.product.output = new;
        } else {
            let input = std::mem::replace(&mut all.product.inputs[tensor], Input::plain(new.clone()));
            let mut moved = copy(step, input, Epilogue::default(), new, dtype.accumulator());
            if math == Math::Bytes {
                moved.compute = DType::U8;
                moved.accesses_mut().for_each(|access| access.dtype = DType::U8);
            }
            all.before.push(moved);
        }
    }
    all.product = all.product.canonical(0);
    if math == Math::Bytes && packed[0] && packed[1] {
        complete_pairs(&mut all);
    }
    Some(all)
}

/// Gives a sum of an odd number of bytes one more term, which is a zero in the padding of both copies.
fn complete_pairs(packed: &mut Packed) {
    let (axis, product) = (packed.product.kept, &mut packed.product);
    let [terms] = product.extents[axis..] else { return };
    let has_room = |input: &Input| {
        let strides = &input.access.strides;
        strides[axis] == 1 && strides[..axis].iter().all(|&stride| stride == 0 || stride > terms as isize)
    };
    if terms.is_multiple_of(2) || !product.inputs.iter().all(has_room) {
        return;
    }
    for access in product.inputs.iter().map(|input| &input.access) {
        let Place::Workspace(start) = access.place else { continue };
        let strides = Strides::from_slice(&access.strides[..axis]);
        let extents =
            product.extents.iter().zip(&strides).map(|(&extent, &stride)| if stride == 0 { 1 } else { extent });
        let extents = extents.collect();
        let last = Access { place: Place::Workspace(start + terms), dtype: DType::U8, strides, aligned: false };
        packed.before.push(Step::new(extents, axis, [], last).canonical(0));
    }
    product.extents[axis] += 1;
}

/// `step` as a product that writes `parts` dense partial sums from byte `offset` of the workspace on, and the step
/// that adds them in a fixed order; with one part, only `step` itself. Last comes the end of the workspace.
pub(crate) fn split(step: &Step, parts: usize, offset: usize) -> Option<(Step, Option<Step>, usize)> {
    if parts == 1 {
        return Some((step.clone(), None, offset));
    }
    let bytes = step.outputs().checked_mul(parts * step.compute.size()).filter(|&bytes| bytes < SIZE_LIMIT)?;
    let total = gpu::parts::merge(step, Place::Workspace(offset), parts, step.outputs()).canonical(0);
    Some((gpu::parts::one(step, Place::Workspace(offset)), Some(total), offset + bytes.next_multiple_of(256)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longer_rows_get_a_coarser_pitch() {
        assert_eq!([9, 113, 129, 481, 513, 1024].map(|row| pitch(row, DType::BF16)), [16, 120, 144, 496, 576, 1024]);
        assert_eq!([9, 17, 65].map(|row| pitch(row, DType::C128)), [9, 18, 72]);
    }
}
