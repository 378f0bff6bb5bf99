//! Calibration: timings of a GPU, and the profile that is fitted to them.

use std::any::Any;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Device;
use super::files::atomic;
use crate::backend;
use crate::backend::profile::timings;
use crate::error::{Error, Result};

/// Timings of kernels on one kind of GPU, from which a [`Profile`] is fitted. This is what `einfold calibrate` does:
///
/// ```no_run
/// use einfold::{Device, Timings};
/// let timings = Timings::measure(&Device::cuda(0)?, 0, std::time::Duration::from_secs(60))?;
/// let profile = timings.fit()?;
/// println!("{profile}\nstored in {}", profile.store()?.display());
/// # Ok::<(), einfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Timings(timings::Timings);

/// The weights of a cost model for one kind of GPU. It displays as a report of its fit.
#[derive(Clone, Debug)]
pub struct Profile(timings::Fitted);

fn write(path: &Path, text: &str) -> Result<()> {
    let written = atomic::write_whole(path, |file| file.write_all(text.as_bytes()));
    written.map_err(|error| Error::Io { file: path.into(), reason: error.to_string() })
}

/// `None` if the timings are of a backend that is not compiled in.
fn fit(timings: &timings::Timings) -> Option<Result<timings::Fitted, String>> {
    match timings.backend.as_str() {
        #[cfg(feature = "cuda")]
        "cuda" => Some(backend::cuda::calibrate::fit(timings)),
        #[cfg(feature = "wgpu")]
        "wgpu" => Some(backend::wgpu::calibrate::fit(timings)),
        _ => None,
    }
}

impl Timings {
    /// Times kernels on `device`, which nothing else should use meanwhile. CUDA takes products that follow from `seed`
    /// until `time` has passed, and finishes those in hand. wgpu has a few fixed steps, and needs only seconds.
    ///
    /// # Errors
    /// [`Error::Descriptor`] for the CPU, which has nothing to calibrate; and those of the device.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables, reason = "only CUDA draws its products"))]
    pub fn measure(device: &Device, seed: u64, time: Duration) -> Result<Timings> {
        let backend: &dyn Any = device.backend().as_ref();
        #[cfg(feature = "cuda")]
        if let Some(cuda) = backend.downcast_ref() {
            return backend::cuda::calibrate::measure(cuda, seed, time).map(Timings);
        }
        #[cfg(feature = "wgpu")]
        if let Some(wgpu) = backend.downcast_ref() {
            return backend::wgpu::calibrate::measure(wgpu, time).map(Timings);
        }
        Err(Error::descriptor("only a GPU is calibrated; the CPU's prices follow from the caches that it reports"))
    }

    /// Reads what [`Timings::save`] wrote.
    ///
    /// # Errors
    /// [`Error::Profile`] if the file cannot be read, is damaged, has another version, or has over 16 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Timings> {
        timings::Timings::load(path.as_ref()).map(Timings)
    }

    /// Writes the timings as JSON, whole or not at all.
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &self.0.to_string())
    }

    /// Adds the timings of another calibration. Where both timed the same problem, those of `later` count.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if they are of another kind of device.
    pub fn merge(&mut self, Timings(later): Timings) -> Result<()> {
        let [own, other] = [&self.0, &later].map(|timings| format!("{} on {}", timings.device, timings.backend));
        if own != other {
            return Err(Error::descriptor(format!("timings of {other} cannot join those of {own}")));
        }
        let repeated: std::collections::HashSet<&str> = later.cases.iter().map(|case| case.name.as_str()).collect();
        self.0.cases.retain(|case| !repeated.contains(case.name.as_str()));
        self.0.cases.extend(later.cases);
        Ok(())
    }

    /// Fits a profile. That needs no device, and the same timings give the same profile. On CUDA it has the built-in weights
    /// if those choose better than fitted ones do on products that were held out.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if there are too few timings, or this build does not know their backend or their features.
    pub fn fit(&self) -> Result<Profile> {
        let unknown = || Err(format!("the backend `{}` is not compiled in", self.0.backend));
        fit(&self.0).unwrap_or_else(unknown).map(Profile).map_err(Error::descriptor)
    }
}

impl Profile {
    /// Writes the profile as JSON, whole or not at all.
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let text =
            serde_json::to_string_pretty(&self.0.profile).map_err(|error| Error::descriptor(error.to_string()))?;
        write(path.as_ref(), &(text + "\n"))
    }

    /// Saves the profile where a device of its kind looks for it when it is opened, and gives that place. Devices that are
    /// open already keep their prices.
    ///
    /// # Errors
    /// [`Error::Descriptor`] if there is no such place, and [`Error::Io`] if it cannot be written.
    pub fn store(&self) -> Result<PathBuf> {
        let nowhere = || Error::descriptor("there is no folder for profiles; name one in EINFOLD_PROFILE_DIR");
        let path = self.0.profile.path().ok_or_else(nowhere)?;
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder)
                .map_err(|error| Error::Io { file: folder.into(), reason: error.to_string() })?;
        }
        self.save(&path).map(|()| path)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.report)
    }
}
