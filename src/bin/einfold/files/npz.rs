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

/// A source that, while it has a ration, fails once so many bytes have been read or too many members are claimed.
struct Rationed<'a, R> {
    source: R,
    length: u64,
    ration: &'a Cell<Option<u64>>,
}

impl<R: Read + Seek> Rationed<'_, R> {
    /// Whether a record among the bytes just read counts too many members. The zip reader sets memory aside for them
    /// all before it reads any, and takes such a record from anywhere in the file.
    fn claims_a_crowd(&mut self, bytes: &[u8]) -> io::Result<bool> {
        let end = self.source.stream_position()?;
        let mut crowded = false;
        for (at, _) in bytes.windows(4).enumerate().filter(|(_, signature)| signature == b"PK\x06\x06") {
            let mut record = [0; 40];
            self.source.seek(SeekFrom::Start(end - (bytes.len() - at) as u64))?;
            let is_whole = self.source.read_exact(&mut record).is_ok();
            let [size, members] =
                [4, 32].map(|at| u64::from_le_bytes(bytemuck::pod_read_unaligned(&record[at..][..8])));
            crowded |= is_whole && size < self.length && members > DIRECTORY_BYTES / ENTRY_BYTES;
            self.source.seek(SeekFrom::Start(end))?;
        }
        Ok(crowded)
    }
}

impl<R: Read + Seek> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let Some(ration) = self.ration.get() else { return Ok(count) };
        let left = if self.claims_a_crowd(&buffer[..count])? { 0 } else { ration.saturating_sub(count as u64) };
        self.ration.set(Some(left));
        if left == 0 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(count) }
    }
}

impl<R: Seek> Seek for Rationed<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.source.seek(position)
    }
}

/// Reads arrays of the archive in `source`, which has `length` bytes.
pub fn read(source: impl Read + Seek, length: u64, wanted: Wanted) -> Outcome<Vec<Tensor>> {
    let damaged = |error: ZipError| Failure::bad_input(format!("the .npz archive is truncated or damaged: {error}"));
    let ration = Cell::new(Some(DIRECTORY_BYTES));
    let archive = ZipArchive::new(Rationed { source, length, ration: &ration });
    if ration.take() == Some(0) {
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
