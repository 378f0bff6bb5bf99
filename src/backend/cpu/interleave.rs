//! Packs a block of 8-bit or 16-bit numbers as 32-bit words, where the numbers of a word lie apart in the tensor.

use smallvec::SmallVec;

use super::isa::{Isa, Routine};
use super::pack::PackedLayout;
use crate::program::Access;

/// An extent, with its strides in bytes in the tensor and in the buffer.
type Axis = (usize, isize, isize);

/// The packing of one variant of a block.
pub(super) struct Interleaving {
    /// The first is the one along which the tensor's numbers lie closest.
    axes: SmallVec<[Axis; 6]>,
    /// The bytes from one number of a word to the next.
    apart: isize,
    line: unsafe fn(*mut u8, *const u8, Axis, isize),
}

/// Packs the words along one axis, each of `COUNT` numbers of type `T`.
struct Line<T, const COUNT: usize>(T);

impl<T: Copy + Into<u32>, const COUNT: usize> Routine<*mut u8, *const u8, Axis, isize> for Line<T, COUNT> {
    #[inline(always)]
    unsafe fn run(to: *mut u8, from: *const u8, (extent, far, near): Axis, apart: isize) {
        let pack = |far: isize, near: isize| {
            for at in 0..extent as isize {
                // SAFETY: the axis lies in the block, and its words in the buffer.
                unsafe {
                    let number =
                        |place: usize| from.offset(at * far + place as isize * apart).cast::<T>().read().into();
                    let word = (0..COUNT).fold(0u32, |word, place| word | number(place) << (32 / COUNT * place));
                    to.offset(at * near).cast::<u32>().write(word);
                }
            }
        };
        // With constant strides, the loop vectorises.
        let dense = (size_of::<T>() as isize, size_of::<u32>() as isize);
        if (far, near) == dense { pack(dense.0, dense.1) } else { pack(far, near) }
    }
}

impl Interleaving {
    /// The strides of `access` lead from the first number of one word to that of another.
    pub fn new(isa: Isa, access: &Access, apart: isize, layout: &PackedLayout) -> Interleaving {
        let (size, axes) = (access.dtype.size() as isize, layout.axes.iter().filter(|axis| axis.1 > 1));
        let mut axes: SmallVec<[Axis; 6]> =
            axes.map(|&(axis, extent, stride)| (extent, access.strides[axis] * size, 4 * stride as isize)).collect();
        axes.sort_by_key(|&(_, far, _)| far.unsigned_abs());
        let line = match size {
            1 => isa.compiled::<Line<u8, 4>, _, _, _, _>(),
            _ => isa.compiled::<Line<u16, 2>, _, _, _, _>(),
        };
        Interleaving { axes, apart, line }
    }

    /// # Safety
    /// `from` is the origin of such a block, and `to` is an aligned buffer for its layout.
    pub unsafe fn run(&self, to: *mut u8, from: *const u8) {
        // SAFETY: as the caller vouches.
        unsafe { self.walk(&self.axes, to, from) }
    }

    unsafe fn walk(&self, axes: &[Axis], to: *mut u8, from: *const u8) {
        // SAFETY: each coordinate lies in the block.
        unsafe {
            match *axes {
                [] => (self.line)(to, from, (1, 0, 0), self.apart),
                [axis] => (self.line)(to, from, axis, self.apart),
                [ref inner @ .., (extent, far, near)] => {
                    (0..extent as isize).for_each(|at| self.walk(inner, to.offset(at * near), from.offset(at * far)));
                }
            }
        }
    }
}
