//! Reading the JSON of a stored format, at a bounded cost.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::types::limits;

/// What every version of every format has.
#[derive(Deserialize)]
struct Stamp {
    format: Option<String>,
    version: Option<u64>,
}

/// Reads `text`, which must be of this format and version. The error completes a sentence about the text.
pub(crate) fn read<T: DeserializeOwned>(text: &[u8], format: &str, version: u64) -> Result<T, String> {
    check_size(text)?;
    let stamp: Stamp = serde_json::from_slice(text).map_err(|error| format!("is not an {format} in JSON: {error}"))?;
    if stamp.format.as_deref() != Some(format) {
        return Err(format!("lacks \"format\": \"{format}\""));
    }
    if stamp.version != Some(version) {
        let found = stamp.version.map_or("no version".into(), |found| format!("version {found}"));
        return Err(format!("has {found}, and this einfold reads version {version}"));
    }
    serde_json::from_slice(text).map_err(|error| format!("is damaged: {error}"))
}

/// A value takes far more memory than its text, so they are counted before any is built.
pub(crate) fn check_size(text: &[u8]) -> Result<(), String> {
    let within = |count: usize, limit: usize, what: &str| {
        if count > limit { Err(format!("has more than the limit of {limit} {what}")) } else { Ok(()) }
    };
    within(text.len(), limits::JSON_BYTES, "bytes")?;
    let (mut commas, mut lists, mut longest, mut bytes) = (0, 0, 0, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b',' => commas += 1,
            b'[' | b'{' => lists += 1,
            b'"' => {
                let (before, mut escaped) = (bytes.len(), false);
                bytes.find(|&&byte| {
                    let closes = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    closes
                });
                longest = longest.max(before - bytes.len());
            }
            _ => {}
        }
    }
    within(commas + lists, limits::JSON_VALUES, "values")?;
    within(lists, limits::JSON_LISTS, "lists")?;
    within(longest, limits::JSON_STRING_BYTES, "bytes in a string")
}
