//! A digest that tells data apart which differ by accident. It is no defence against forgery.

use std::{fmt, io};

use crate::api::View;
use crate::api::contract::copy_of;
use crate::backend::Memory;
use crate::error::Result;

/// FNV-1a of 128 bits, on the words of one field after another. A field may be written in any pieces.
pub(super) struct Digest {
    hash: u128,
    /// The bytes of the present field, and those of them that fill no word yet.
    length: u64,
    tail: Vec<u8>,
}

fn mix(hash: u128, word: u64) -> u128 {
    (hash ^ u128::from(word)).wrapping_mul(1 << 88 | 0x13B).rotate_left(29)
}

impl Digest {
    pub fn new() -> Digest {
        Digest { hash: 1, length: 0, tail: Vec::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(8 - self.tail.len()));
        self.tail.extend(head);
        if let Ok(first) = <[u8; 8]>::try_from(&self.tail[..]) {
            let (words, tail) = rest.as_chunks();
            self.hash = [first].iter().chain(words).fold(self.hash, |hash, &word| mix(hash, u64::from_le_bytes(word)));
            self.tail.clear();
            self.tail.extend(tail);
        }
    }

    pub fn end_field(&mut self) {
        let length = std::mem::take(&mut self.length);
        self.hash = self.tail.drain(..).map(u64::from).chain([length]).fold(self.hash, mix);
    }

    /// Adds the elements in row-major order. Where they must be copied, that is done `strip` bytes at a time.
    pub fn add_elements(&mut self, view: &View<'_>, strip: usize) -> Result<()> {
        let (desc, size) = (&view.window.desc, view.dtype().size());
        let bytes = desc.len().saturating_mul(size);
        match (view.memory, view.shape().iter().position(|&extent| extent > 1)) {
            _ if desc.is_empty() => {}
            (Memory::Host(base), _) if desc.is_row_major() && !desc.is_conjugated() => {
                // SAFETY: the view borrows these elements, which have no gaps.
                self.add(unsafe { std::slice::from_raw_parts(base.add(view.window.offset * size), bytes) });
            }
            (_, Some(axis)) if bytes > strip => {
                let extent = view.shape()[axis];
                let rows = (strip / (bytes / extent)).max(1);
                for start in (0..extent).step_by(rows) {
                    self.add_elements(&view.slice(axis, start..extent.min(start + rows))?, strip)?;
                }
            }
            _ => self.add(&copy_of(view)?.to_bytes()?),
        }
        Ok(())
    }
}

impl io::Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_the_layout_nor_the_strips_change_a_digest() {
        let digest = |view: &View<'_>, strip| {
            let mut digest = Digest::new();
            digest.add_elements(view, strip).unwrap();
            digest.end_field();
            digest.to_string()
        };
        let data: Vec<u8> = (0..105).collect();
        let turned = View::new(&data, &[3, 5, 7]).unwrap().permute(&[2, 0, 1]).unwrap();
        let want = digest(&copy_of(&turned).unwrap().view(), 1);
        assert!([1, 4, 11, 40, 200].into_iter().all(|strip| digest(&turned, strip) == want));
        assert_ne!(digest(&View::new(&data, &[105]).unwrap(), 1), want);
    }
}
