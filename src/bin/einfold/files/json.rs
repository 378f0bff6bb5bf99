//! The text of JSON files, within limits that keep a refusal cheap.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::unreadable;
use crate::failure::{Failure, Outcome};

const MOST_BYTES: usize = 32 << 20;
pub const MOST_VALUES: usize = 500_000;
/// A list costs the memory of four values, and an object that of twenty.
const MOST_LISTS: usize = 200_000;
const MOST_OBJECTS: usize = 20_000;
/// As long as an expression may be.
const MOST_STRING_BYTES: usize = 2 << 20;

/// The text of a file in UTF-8 or, as Windows PowerShell redirects it, UTF-16; less any byte-order mark.
pub fn read_text(path: &Path) -> Outcome<String> {
    let read = || {
        let (file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
        let claimed = usize::try_from(file.metadata().map_err(unreadable)?.len()).unwrap_or(usize::MAX);
        within(claimed, MOST_BYTES, "bytes")?;
        bytes.reserve_exact(claimed);
        within(file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?, MOST_BYTES, "bytes")?;
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            let characters = || char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit));
            let mut text = String::with_capacity(characters().flatten().map(char::len_utf8).sum());
            characters().try_for_each(|character| character.map(|character| text.push(character))).ok().map(|()| text)
        };
        let text = match bytes.as_slice() {
            [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
            start => {
                bytes.drain(..if start.starts_with(b"\xEF\xBB\xBF") { 3 } else { 0 });
                String::from_utf8(bytes).ok()
            }
        };
        text.ok_or_else(|| Failure::bad_input("it is not text in UTF-8 or UTF-16"))
    };
    read().map_err(|failure| failure.about(path.display()))
}

/// As [`read_text`], for a text that the program itself parses.
pub fn read_json(path: &Path) -> Outcome<String> {
    let text = read_text(path)?;
    check_size(text.as_bytes()).map_err(|failure| failure.about(path.display()))?;
    Ok(text)
}

/// A value takes far more memory than its text, so they are counted before any is built.
fn check_size(text: &[u8]) -> Outcome {
    let (mut commas, mut lists, mut objects, mut string) = (0, 0, 0, None);
    let mut bytes = text.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (byte, string) {
            (b'"', None) => string = Some(at),
            (b'"', Some(start)) => {
                string = within(at - start, MOST_STRING_BYTES, "bytes in a string").map(|()| None)?
            }
            (b'\\', Some(_)) => _ = bytes.next(),
            (b',', None) => commas += 1,
            (b'[', None) => lists += 1,
            (b'{', None) => objects += 1,
            _ => {}
        }
    }
    within(commas + lists + objects, MOST_VALUES, "values")?;
    within(lists, MOST_LISTS, "lists")?;
    within(objects, MOST_OBJECTS, "objects")
}

fn within(count: usize, limit: usize, what: &str) -> Outcome {
    if count > limit {
        Err(Failure::bad_input(format!("it has more than the limit of {limit} {what}")))
    } else {
        Ok(())
    }
}
