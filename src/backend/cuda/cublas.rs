//! Calls to cuBLASLt.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cublasStatus_t, cudaDataType_t,
};
use cudarc::driver::sys::CUstream;

use super::driver::{Context, Handle};
use super::gemm::{Gemm, Matrix};
use super::libraries;
use crate::backend::gpu::Parameter;
use crate::types::{DType, Scalar};

/// Proof that cuBLASLt is loaded. Its handle is slow to make, and waits for the first product.
pub(crate) struct Library {
    handle: OnceLock<Option<Handle<sys::cublasLtContext>>>,
}

impl Library {
    pub fn load(context: &Context) -> Option<Library> {
        let found = libraries::find("cublasLt", context.version / 1000, libraries::probes::CUBLASLT);
        // SAFETY: the library is present, and every version has this function.
        (found && unsafe { sys::cublasLtGetVersion() } >= 120_000).then(|| Library { handle: OnceLock::new() })
    }

    fn handle(&self) -> Option<sys::cublasLtHandle_t> {
        let create = || {
            let mut handle = ptr::null_mut();
            // SAFETY: the library is present.
            succeeded(unsafe { sys::cublasLtCreate(&mut handle) }).map(|()| Handle(handle))
        };
        self.handle.get_or_init(create).as_ref().map(|handle| handle.0)
    }
}

fn succeeded(status: cublasStatus_t) -> Option<()> {
    (status == cublasStatus_t::CUBLAS_STATUS_SUCCESS).then_some(())
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        DType::F32 => cudaDataType_t::CUDA_R_32F,
        DType::F64 => cudaDataType_t::CUDA_R_64F,
        DType::C64 => cudaDataType_t::CUDA_C_32F,
        _ => cudaDataType_t::CUDA_C_64F,
    }
}

/// One of the library's descriptors.
struct Descriptor<T> {
    handle: Handle<T>,
    destroy: unsafe fn(*mut T) -> cublasStatus_t,
}

type Setter<T, A> = unsafe fn(*mut T, A, *const c_void, usize) -> cublasStatus_t;

impl<T> Descriptor<T> {
    fn new(
        create: impl FnOnce(&mut *mut T) -> cublasStatus_t,
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
    ) -> Option<Self> {
        let mut handle = ptr::null_mut();
        succeeded(create(&mut handle)).map(|()| Descriptor { handle: Handle(handle), destroy })
    }

    fn set<A, V: Copy>(&self, setter: Setter<T, A>, attribute: A, value: V) -> Option<()> {
        // SAFETY: the descriptor is alive, and the library checks the size against the attribute.
        succeeded(unsafe { setter(self.handle.0, attribute, (&raw const value).cast(), size_of::<V>()) })
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is not used again.
        unsafe { (self.destroy)(self.handle.0) };
    }
}

fn layout(matrix: &Matrix, batch: usize) -> Option<Descriptor<sys::cublasLtMatrixLayoutOpaque_t>> {
    let (dtype, rows, columns) = (data_type(matrix.dtype), matrix.rows as u64, matrix.columns as u64);
    // SAFETY: the library is present.
    let create =
        |handle: &mut _| unsafe { sys::cublasLtMatrixLayoutCreate(handle, dtype, rows, columns, matrix.pitch as i64) };
    let layout = Descriptor::new(create, sys::cublasLtMatrixLayoutDestroy)?;
    let setter = sys::cublasLtMatrixLayoutSetAttribute;
    layout.set(setter, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
    layout.set(setter, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride as i64)?;
    Some(layout)
}

/// A product with its algorithm chosen.
pub(crate) struct Matmul {
    pub gemm: Gemm,
    library: Handle<sys::cublasLtContext>,
    operation: Descriptor<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Descriptor<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Matmul {
    /// `None` if the library has no algorithm for it. The context is current.
    pub fn new(library: &Library, gemm: Gemm) -> Option<Matmul> {
        let handle = library.handle()?;
        let compute = match gemm.compute.real() {
            DType::F64 => CUBLAS_COMPUTE_64F,
            _ if gemm.tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        // SAFETY: the library is present.
        let create =
            |handle: &mut _| unsafe { sys::cublasLtMatmulDescCreate(handle, compute, data_type(gemm.compute)) };
        let operation = Descriptor::new(create, sys::cublasLtMatmulDescDestroy)?;
        for (attribute, matrix) in [(CUBLASLT_MATMUL_DESC_TRANSA, &gemm.a), (CUBLASLT_MATMUL_DESC_TRANSB, &gemm.b)] {
            // `cublasOperation_t` counts: as it is, transposed, and conjugated too.
            let form = i32::from(matrix.transposed) + i32::from(matrix.conjugate);
            operation.set(sys::cublasLtMatmulDescSetAttribute, attribute, form)?;
        }
        let layouts = [layout(&gemm.a, gemm.batch)?, layout(&gemm.b, gemm.batch)?, layout(&gemm.d, gemm.batch)?];

        // SAFETY: the library is present.
        let create = |handle: &mut _| unsafe { sys::cublasLtMatmulPreferenceCreate(handle) };
        let preference = Descriptor::new(create, sys::cublasLtMatmulPreferenceDestroy)?;
        let setter = sys::cublasLtMatmulPreferenceSetAttribute;
        preference.set(setter, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gemm.workspace as u64)?;
        // The other ways to add the parts of a split sum round them to the result's dtype first. Where that loses nothing
        // they must stay open: the library picks its tiles for a split, and keeps them if it then finds no way to add.
        if gemm.d.dtype != gemm.compute {
            let exact = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            preference.set(setter, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, exact)?;
        }
        for (attribute, matrix) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &gemm.a),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &gemm.b),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &gemm.d),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &gemm.d),
        ] {
            preference.set(setter, attribute, matrix.alignment as u32)?;
        }
        let [a, b, d] = layouts.each_ref().map(|layout| layout.handle.0);
        // SAFETY: the descriptors are alive, zero is a valid result, and there is room for the one asked for.
        let algorithm = unsafe {
            let (mut best, mut count) = (std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(), 0);
            let (operation, preference) = (operation.handle.0, preference.handle.0);
            succeeded(sys::cublasLtMatmulAlgoGetHeuristic(
                handle, operation, a, b, d, d, preference, 1, &mut best, &mut count,
            ))?;
            (count > 0).then_some(best.algo)?
        };
        Some(Matmul { gemm, library: Handle(handle), operation, layouts, algorithm })
    }

    /// Queues the product. `addresses` are those of `a`, `b`, the addend, `d` and the workspace.
    ///
    /// # Safety
    /// The context is current, and the memory is as the `Gemm` describes it.
    pub unsafe fn queue(&self, addresses: [u64; 5], scalars: &[Scalar], stream: CUstream) -> Result<(), String> {
        let dtype = self.gemm.compute;
        let factor = |scalar: Scalar| {
            let [re, im] =
                [false, true].map(|imaginary| Parameter::Scalar { index: 0, dtype, imaginary }.bits(&[scalar]));
            Factor(if dtype.real() == DType::F64 { [re, im] } else { [re | im << 32, 0] })
        };
        let alpha = factor(self.gemm.alpha.map_or(1.into(), |index| scalars[index]));
        let beta = factor(self.gemm.beta.map_or(self.gemm.addend.is_some().into(), |index| scalars[index]));
        let [a, b, c, d, workspace] = addresses.map(|address| address as *mut c_void);
        let [a_layout, b_layout, d_layout] = self.layouts.each_ref().map(|layout| layout.handle.0);
        // SAFETY: the descriptors are alive, the factors are read during the call, and the caller vouches for the rest.
        let status = unsafe {
            sys::cublasLtMatmul(
                self.library.0,
                self.operation.handle.0,
                (&raw const alpha).cast(),
                a,
                a_layout,
                b,
                b_layout,
                (&raw const beta).cast(),
                c,
                d_layout,
                d,
                d_layout,
                &self.algorithm,
                workspace,
                self.gemm.workspace,
                stream.cast(),
            )
        };
        succeeded(status).ok_or_else(|| format!("{status:?}"))
    }
}

/// A scalar in the compute dtype.
#[repr(C, align(16))]
struct Factor([u64; 2]);
