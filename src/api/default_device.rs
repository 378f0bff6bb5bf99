//! The device that a process uses when none is named.

use std::sync::{Mutex, PoisonError};

use super::Device;
use crate::error::{Error, Result};

const VARIABLE: &str = "EINFOLD_DEVICE";

static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);

impl Device {
    /// The process's default device: the last one given to [`Device::make_default`]; else the one that the environment
    /// variable `EINFOLD_DEVICE` names when this is first called; else [`Device::auto`].
    ///
    /// ```
    /// use einfold::Device;
    /// Device::cpu().make_default();
    /// assert_eq!(Device::get_default()?, Device::cpu());
    /// # Ok::<(), einfold::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Descriptor`] if the variable names no device, [`Error::BackendUnavailable`] if that one is missing, and
    /// [`Error::Profile`] if the device's stored profile is damaged.
    pub fn get_default() -> Result<Device> {
        let mut default = DEFAULT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = &*default {
            return Ok(device.clone());
        }
        let device = match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            None => Device::best()?,
            Some(name) => name.to_string_lossy().parse().map_err(|error| match error {
                Error::Descriptor { reason } => Error::descriptor(format!("in {VARIABLE}, {reason}")),
                other => other,
            })?,
        };
        Ok(default.insert(device).clone())
    }

    /// Makes this the process's default device. Tensors and plans stay where they are.
    pub fn make_default(&self) {
        *DEFAULT.lock().unwrap_or_else(PoisonError::into_inner) = Some(self.clone());
    }
}
