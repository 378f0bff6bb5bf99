//! What a GPU can do and how fast, as plain data.

use crate::types::DType;

/// The workgroup memory that the driver keeps for each block, in bytes.
pub(crate) const RESERVED_BYTES: usize = 1024;

/// The most terms that are added up one after another in f32, which bounds the rounding error of long sums.
pub(crate) const LONGEST_SINGLE_SUM: usize = 1 << 16;

/// All that the kernel families know of a device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Limits {
    /// The most workgroup memory that one block may use, in bytes.
    pub workgroup_memory: usize,
    /// The workgroup memory that the blocks on one multiprocessor share, in bytes.
    pub multiprocessor_memory: usize,
    /// The most threads in a block; at least 256.
    pub threads: usize,
    /// The width of a subgroup, if it is fixed and consecutive threads form one. Without it, no shuffles.
    pub subgroup: Option<usize>,
    pub matrices: Option<Matrices>,
    pub multiprocessors: usize,
    /// Bytes a second to and from device memory.
    pub bandwidth: f64,
    /// Operations a second on 32-bit numbers, a multiply-add being two.
    pub flops_32: f64,
    /// The same on 64-bit numbers.
    pub flops_64: f64,
    pub launch_seconds: f64,
    /// Whether indices may have 64 bits. If not, the backend cuts groups until 32 are enough.
    pub wide_indices: bool,
    /// The most buffers that one kernel may use.
    pub buffers: usize,
    /// Whether a store of one or two bytes is an instruction. If not, it costs two atomic operations in device
    /// memory, and such elements take a word each in workgroup memory.
    pub narrow_stores: bool,
    /// Whether a desktop may reset the device if one launch takes long.
    pub has_watchdog: bool,
    /// How much longer than on CUDA the patch family takes for each kibibyte of its patch, as a share of its time.
    pub patch_cost: f64,
}

/// Cooperative matrices whose f16 products are summed in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrices {
    /// Their rows, and their columns.
    pub side: usize,
    /// The consecutive threads that hold one: a subgroup. There are at least `side`, and at most its square.
    pub threads: usize,
}

impl Limits {
    /// An H100 under CUDA.
    #[cfg(all(test, feature = "wgpu"))]
    pub const H100: Limits = Limits {
        workgroup_memory: 227 << 10,
        multiprocessor_memory: 228 << 10,
        threads: 1024,
        subgroup: Some(32),
        matrices: None,
        multiprocessors: 132,
        bandwidth: 3.0e12,
        flops_32: 66e12,
        flops_64: 33e12,
        launch_seconds: 4e-6,
        wide_indices: true,
        buffers: 64,
        narrow_stores: true,
        has_watchdog: false,
        patch_cost: 0.0,
    };

    /// Real operations a second in this compute dtype.
    pub fn flops(&self, compute: DType) -> f64 {
        if compute.real().size() == 8 { self.flops_64 } else { self.flops_32 }
    }

    /// How many times their modelled time kernels in this compute dtype count against a watchdog. The model's 64-bit rate
    /// may be a guess, so such work counts at that of the slowest cards.
    pub fn caution(&self, compute: DType) -> f64 {
        const SLOWEST_64: f64 = 64.0;
        if compute.real().size() == 8 { (SLOWEST_64 * self.flops_64 / self.flops_32).max(1.0) } else { 1.0 }
    }

    /// The bytes that an element takes in workgroup memory.
    pub fn workgroup_size(&self, dtype: DType) -> usize {
        if self.narrow_stores { dtype.size() } else { dtype.size().max(4) }
    }
}
