//! The descriptors through which Hopper's tensor memory accelerator (TMA) reads a tensor.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUresult, CUtensorMap, CUtensorMapSwizzle::*};

use crate::program::Place;

pub(crate) const MOST_DIMENSIONS: usize = 5;

/// A tensor of 16-bit elements, and the box that one copy takes. The first dimension is contiguous.
#[derive(Clone, Debug)]
pub(crate) struct TensorMap {
    pub place: Place,
    pub rank: usize,
    pub extents: [u64; MOST_DIMENSIONS],
    /// In bytes. All but the first are multiples of 16.
    pub strides: [u64; MOST_DIMENSIONS],
    /// The first is 32 or 64: the elements that the swizzle permutes.
    pub lengths: [u32; MOST_DIMENSIONS],
    /// Of each length, a box takes one element in so many. The first is 1.
    pub steps: [u32; MOST_DIMENSIONS],
}

impl TensorMap {
    /// Writes the descriptor for the tensor at `address`, a multiple of 16.
    pub fn encode(&self, address: u64, into: &mut CUtensorMap) -> CUresult {
        // SAFETY: the driver is loaded. It reads at most `rank` numbers of each array, and does not follow the address.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                into,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                self.rank as u32,
                address as *mut c_void,
                self.extents.as_ptr(),
                self.strides[1..].as_ptr(),
                self.lengths.as_ptr(),
                self.steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                if self.lengths[0] == 32 { CU_TENSOR_MAP_SWIZZLE_64B } else { CU_TENSOR_MAP_SWIZZLE_128B },
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
    }
}
