//! One tensor with a copy on each device that uses it.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::contract::copy_of;
use super::{Device, Tensor, ViewMut};
use crate::error::{Error, Result};
use crate::spec::TensorDesc;
use crate::types::DType;

/// A row-major tensor that keeps a copy on each device that uses it, and copies only when a stale one is read.
///
/// ```
/// use einfold::{contract_into, DType, Device, Error, Mirrored, Tensor};
/// let (first, second) = (Device::cpu(), Device::cpu_with_threads(1)?);
/// let mut total = Mirrored::new(&[2], DType::F64)?;
/// assert_eq!(total.read(&first).unwrap_err(), Error::NeverWritten);
///
/// let x = Tensor::from_vec(vec![1.0, 2.0], &[2])?;
/// total.write(&first, |out| contract_into("i", &[&x], 1, 0, out))?;
/// total.update(&second, |out| contract_into("i", &[&x], 1, 1, out))?;
/// assert!(!total.is_current(&first));
/// assert_eq!(total.read(&first)?.to_vec::<f64>()?, [2.0, 4.0]);
/// assert_eq!(total.transfers(), 2);
/// # Ok::<(), einfold::Error>(())
/// ```
pub struct Mirrored {
    desc: TensorDesc,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Vec<Tensor>,
    /// Kept for their memory, which the next `write` on their device uses again.
    stale: Vec<Tensor>,
    transfers: usize,
}

fn take(copies: &mut Vec<Tensor>, device: &Device) -> Option<Tensor> {
    copies.iter().position(|copy| copy.device() == device).map(|at| copies.swap_remove(at))
}

impl Mirrored {
    /// A tensor that has not been written, and has no memory yet.
    ///
    /// # Errors
    /// As for [`TensorDesc::new`].
    pub fn new(shape: &[usize], dtype: DType) -> Result<Mirrored> {
        Ok(Mirrored { desc: TensorDesc::new(shape, dtype)?, state: Mutex::default() })
    }

    /// A tensor whose one current copy is `tensor`, made row-major if it is not.
    ///
    /// # Errors
    /// As for [`Tensor::contiguous`].
    pub fn from_tensor(tensor: &Tensor) -> Result<Mirrored> {
        let state = State { current: vec![tensor.contiguous()?], ..State::default() };
        Ok(Mirrored { desc: TensorDesc::new(tensor.shape(), tensor.dtype())?, state: Mutex::new(state) })
    }

    /// The shape, strides and dtype of every copy.
    pub fn desc(&self) -> TensorDesc {
        self.desc.clone()
    }

    /// Whether reading on `device` would copy nothing.
    pub fn is_current(&self, device: &Device) -> bool {
        self.state().current.iter().any(|copy| copy.device() == device)
    }

    /// How many times the elements have gone from one device to another.
    pub fn transfers(&self) -> usize {
        self.state().transfers
    }

    /// The copy on `device`, brought up to date if need be. Later writes do not change the tensor that is returned.
    ///
    /// # Errors
    /// [`Error::NeverWritten`], and those of [`Tensor::to`].
    pub fn read(&self, device: &Device) -> Result<Tensor> {
        let mut state = self.state();
        if let Some(copy) = state.current.iter().find(|copy| copy.device() == device) {
            return Ok(copy.clone());
        }
        take(&mut state.stale, device);
        // A copy between two GPUs goes through the host, so one that is there already is nearer.
        let source = state.current.iter().max_by_key(|copy| copy.device().is_cpu()).ok_or(Error::NeverWritten)?;
        let copy = source.to(device)?;
        state.current.push(copy.clone());
        state.transfers += 1;
        Ok(copy)
    }

    /// Lets `fill` write every element on `device`, with no transfer; the elements that it finds are unspecified. The
    /// other copies become stale. If `fill` fails, they stay as they were; only a sole current copy keeps
    /// what it wrote.
    ///
    /// # Errors
    /// Those of `fill` and of [`Tensor::zeros`].
    pub fn write<T>(&mut self, device: &Device, fill: impl FnOnce(&mut ViewMut<'_>) -> Result<T>) -> Result<T> {
        if self.is_current(device) && self.state().current.len() == 1 {
            return self.update(device, fill);
        }
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        state.stale.extend(take(&mut state.current, device));
        let mut copy = match take(&mut state.stale, device).filter(|copy| !copy.is_shared()) {
            Some(copy) => copy,
            None => Tensor::zeros(self.desc.shape(), self.desc.dtype(), device)?,
        };
        let outcome = fill(&mut copy.view_mut()?)?;
        state.stale.append(&mut state.current);
        state.current.push(copy);
        Ok(outcome)
    }

    /// Lets `change` read and write the elements on `device`, which are brought up to date first. The other copies
    /// become stale, even if `change` fails.
    ///
    /// # Errors
    /// Those of `change` and of [`Mirrored::read`].
    pub fn update<T>(&mut self, device: &Device, change: impl FnOnce(&mut ViewMut<'_>) -> Result<T>) -> Result<T> {
        self.read(device)?;
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        state.stale.extend(state.current.extract_if(.., |copy| copy.device() != device));
        let copy = state.current.first_mut().ok_or(Error::NeverWritten)?;
        if copy.is_shared() {
            *copy = copy_of(copy)?;
        }
        change(&mut copy.view_mut()?)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Mirrored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<String> = self.state().current.iter().map(|copy| copy.device().to_string()).collect();
        write!(f, "Mirrored({}, current on [{}])", self.desc, devices.join(", "))
    }
}
