//! A profile: the weights of one device's cost model, as data.
//!
//! A backend makes a profile from what its device reports, and lays the stored one over that, if there is one. Only a
//! calibration that the user asked for ever stores one, so a device's prices are the same in every process.

#[cfg(all(feature = "files", feature = "cuda"))]
pub(crate) mod least_squares;
#[cfg(feature = "cuda")]
pub(crate) mod terms;
#[cfg(test)]
mod tests;
#[cfg(feature = "files")]
pub(crate) mod timings;

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const FORMAT: &str = "einfold-profile";
const VERSION: u64 = 1;

/// A profile takes a few kibibytes.
const MOST_BYTES: u64 = 1 << 20;

/// A stored weight is within this factor of the device's own. One beyond it is in another unit, or mistyped.
const MOST_FACTOR: f64 = 1e4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Profile {
    pub format: String,
    pub version: u64,
    pub backend: String,
    /// The product's name, as its driver reports it.
    pub device: String,
    pub weights: BTreeMap<String, f64>,
}

/// The text of a file of at most `most` bytes.
fn read_text(path: &Path, most: u64) -> Result<String> {
    let (mut bytes, refuse) = (Vec::new(), |reason: String| Error::Profile { file: path.into(), reason });
    let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    if read.map_err(|error| refuse(error.to_string()))? as u64 > most {
        return Err(refuse(format!("it has more than {most} bytes")));
    }
    String::from_utf8(bytes).map_err(|_| refuse("it is not text in UTF-8".into()))
}

/// Parses JSON of this format. The version is checked first, since another one may have other fields.
fn parse_versioned<T: DeserializeOwned>(text: &str, format: &str) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        format: String,
        version: u64,
    }
    let text = text.trim_start_matches('\u{feff}');
    let header: Header = serde_json::from_str(text).map_err(|error| format!("it is no whole `{format}`: {error}"))?;
    if header.format != format {
        return Err(format!("its format is `{}`, not `{format}`", header.format));
    }
    if header.version != VERSION {
        return Err(format!("it has version {}, and this einfold reads version {VERSION}", header.version));
    }
    serde_json::from_str(text).map_err(|error| error.to_string())
}

/// The folder of stored profiles. `None` if they are switched off, or there is no place for them.
fn folder() -> Option<PathBuf> {
    let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    match std::env::var_os("EINFOLD_PROFILE_DIR") {
        Some(folder) => Some(folder).filter(|folder| !folder.is_empty() && folder != "off").map(PathBuf::from),
        None => {
            let home = || Some(variable("HOME")?.join(".config"));
            Some(variable("XDG_CONFIG_HOME").or_else(|| variable("APPDATA")).or_else(home)?.join("einfold"))
        }
    }
}

impl Profile {
    #[cfg_attr(not(feature = "wgpu"), allow(dead_code, reason = "CUDA's built-in profile is parsed"))]
    pub fn new<'a>(backend: &str, device: &str, weights: impl IntoIterator<Item = (&'a str, f64)>) -> Profile {
        let weights = weights.into_iter().map(|(name, weight)| (name.to_owned(), weight)).collect();
        Profile { format: FORMAT.into(), version: VERSION, backend: backend.into(), device: device.into(), weights }
    }

    pub fn parse(text: &str) -> Result<Profile, String> {
        parse_versioned(text, FORMAT)
    }

    /// Where the device's stored profile is looked for.
    pub fn path(&self) -> Option<PathBuf> {
        let words = self.device.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let name: Vec<&str> = [self.backend.as_str()].into_iter().chain(words).collect();
        Some(folder()?.join(name.join("-").to_ascii_lowercase() + ".json"))
    }

    /// This profile with the device's stored weights in place of its own. `None` if none are stored.
    pub fn stored(self) -> Result<Option<Profile>> {
        let Some(file) = self.path().filter(|path| path.exists()) else { return Ok(None) };
        let text = read_text(&file, MOST_BYTES)?;
        let overlaid = Profile::parse(&text).and_then(|stored| self.overlaid(stored));
        overlaid
            .map(Some)
            .map_err(|reason| Error::Profile { file, reason: format!("{reason}. Correct it or delete it") })
    }

    /// A weight that `stored` lacks stays, so a profile outlives the addition of a feature.
    fn overlaid(mut self, stored: Profile) -> Result<Profile, String> {
        if (&stored.backend, &stored.device) != (&self.backend, &self.device) {
            let Profile { backend, device, .. } = stored;
            return Err(format!("it is for {device:?} on {backend}, not for {:?} on {}", self.device, self.backend));
        }
        for (name, weight) in stored.weights {
            let own = self.weights.get_mut(&name).ok_or_else(|| format!("{} has no weight `{name}`", self.backend))?;
            let (least, most) = (*own / MOST_FACTOR, *own * MOST_FACTOR);
            if !(least..=most).contains(&weight) {
                return Err(format!("`{name}` is {weight:e}, but must be from {least:.1e} to {most:.1e}"));
            }
            *own = weight;
        }
        Ok(self)
    }

    /// The end of the description of a device with this stored profile. Descriptions are keys of caches too.
    pub fn mention(&self) -> String {
        format!(", stored profile {:016x}", self.digest())
    }

    /// Stands for the weights in the key of whatever is cached and depends on them.
    pub fn digest(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        hasher.write_u64(self.version);
        for (name, weight) in &self.weights {
            hasher.write(name.as_bytes());
            hasher.write_u64(weight.to_bits());
        }
        hasher.finish()
    }
}
