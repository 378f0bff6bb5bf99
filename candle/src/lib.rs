#![doc = include_str!("../README.md")]
#![cfg(feature = "candle-0-11")]

mod autograd;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dtype;
mod error;
mod plans;
mod storage;

use std::sync::{Arc, LazyLock};

use candle_core::{Result, Tensor};
pub use einfold;
use einfold::{Einsum, ResultLayout};
pub use error::cause;
use plans::Plans;

/// Contracts `operands` as `numpy.einsum` would. The result is contiguous, is on their device, and takes part in
/// candle's autograd.
///
/// The operands are read where they lie, with any strides. Plans are cached, and a GPU starts on generic kernels.
///
/// ```
/// use candle_core::{Device, Tensor};
/// let a = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
/// assert_eq!(einfold_candle::einsum("ij,jk,ki", &[&a, &a, &a])?.to_scalar::<f32>()?, 155.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// candle's own for operands on two devices, or of a dtype that einfold lacks. Those of [`Einsum::parse`],
/// [`Einsum::plan`] and a run come wrapped, and [`cause`] finds them. Metal is refused, as is CUDA without the feature
/// `cuda`.
pub fn einsum(expression: &str, operands: &[&Tensor]) -> Result<Tensor> {
    static PLANS: LazyLock<Plans> = LazyLock::new(Plans::default);
    autograd::apply(PLANS.get(expression, operands, || Ok(Einsum::parse(expression)?.specialize(false)))?, operands)
}

/// An expression with einfold's options, such as a memory limit, an order or TF32. Clones share their plans.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use einfold_candle::{Contraction, einfold::Einsum};
/// let ring = Contraction::new(Einsum::parse("abc,cfd,dbe,efa->")?.memory_limit(1 << 20));
/// let x = Tensor::ones((40, 40, 40), DType::F64, &Device::Cpu)?;
/// assert_eq!(ring.apply(&[&x; 4])?.to_scalar::<f64>()?, 40f64.powi(6));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Contraction {
    einsum: Einsum,
    plans: Arc<Plans>,
}

impl Contraction {
    /// Any layout that `einsum` asks for its result is ignored, since a new tensor of candle's is row-major.
    pub fn new(einsum: Einsum) -> Contraction {
        Contraction { einsum: einsum.result_layout(ResultLayout::RowMajor), plans: Arc::default() }
    }

    /// As [`einsum`]. The first call with each set of shapes waits for its plan, and on a GPU for its kernels unless
    /// [`Einsum::specialize`] is off.
    ///
    /// # Errors
    /// As for [`einsum`].
    pub fn apply(&self, operands: &[&Tensor]) -> Result<Tensor> {
        autograd::apply(self.plans.get("", operands, || Ok(self.einsum.clone()))?, operands)
    }
}

impl std::fmt::Debug for Contraction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Contraction({})", self.einsum)
    }
}
