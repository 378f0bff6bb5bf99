//! NumPy's `.npz` format: a zip archive of `.npy` files, stored or deflated.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

use einfold::Tensor;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::{Wanted, npy, unreadable};
use crate::failure::{Failure, Outcome};

/// Deflate cannot make more bytes than this of one.
const MOST_INFLATION: u64 = 1032;

/// The most bytes that are read to list the members, each of which takes more memory than its entry.
const DIRECTORY_BYTES: u64 = 8 << 20;
/// The shortest entry of that list.
const ENTRY_BYTES: u64 = 46;

/// A source that fails once so many bytes have been read.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.set(self.1.get().saturating_sub(count as u64));
        if self.1.get() == 0 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(count) }
    }
}

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}

/// The number of members, if the archive ends as one with more than 65,535 does. The zip reader sets memory aside for
/// them all before it reads any.
fn claimed_members(source: &mut (impl Read + Seek)) -> Option<u64> {
    let mut records = [0; 98];
    source.seek(SeekFrom::End(-(records.len() as i64))).and_then(|_| source.read_exact(&mut records)).ok()?;
    let is_long = records.starts_with(b"PK\x06\x06") && records[56..].starts_with(b"PK\x06\x07");
    is_long.then(|| u64::from_le_bytes(bytemuck::pod_read_unaligned(&records[32..40])))
}

/// Reads arrays of the archive in `source`, which has `length` bytes.
pub fn read(mut source: impl Read + Seek, length: u64, wanted: Wanted) -> Outcome<Vec<Tensor>> {
    let damaged = |error: ZipError| Failure::bad_input(format!("the .npz archive is truncated or damaged: {error}"));
    let is_crowded = claimed_members(&mut source).is_some_and(|members| members > DIRECTORY_BYTES / ENTRY_BYTES);
    let ration = Cell::new(if is_crowded { 0 } else { DIRECTORY_BYTES });
    let archive = ZipArchive::new(Rationed(source, &ration));
    if ration.replace(u64::MAX) == 0 {
        let fault = format!("is truncated, or its list of members passes the limit of {DIRECTORY_BYTES} bytes");
        return Err(Failure::bad_input(format!("the .npz archive {fault}")));
    }
    let mut archive = archive.map_err(damaged)?;
    let files: Vec<String> =
        archive.file_names().map(|name| name.map(String::from)).collect::<Result<_, _>>().map_err(damaged)?;
    if files.iter().any(|file| file.ends_with("/data.pkl")) {
        return Err(Failure::bad_input("it is a PyTorch pickle; save the tensor as .safetensors or .npy"));
    }
    let stem = |file: &str| file.strip_suffix(".npy").unwrap_or(file).to_owned();
    let names: Vec<String> = files.iter().map(|file| stem(file)).collect();
    let wanted = match wanted {
        Wanted::One(Some(name)) if !names.iter().any(|known| known == name) => {
            Wanted::One(name.strip_suffix(".npy").or(Some(name)))
        }
        _ => wanted,
    };
    let mut read = |chosen: usize| {
        let mut file = archive.by_index(chosen).map_err(damaged)?;
        let inflation = if file.compression() == CompressionMethod::Stored { 1 } else { MOST_INFLATION };
        let available = file.size().min(file.compressed_size().min(length).saturating_mul(inflation));
        let tensor = npy::read(&mut file, available)?;
        // The checksum is compared at the end of the member.
        io::copy(&mut file, &mut io::sink()).map_err(unreadable)?;
        Ok(tensor)
    };
    wanted.read_each(&names, &mut read)
}
