//! NumPy's `.npz` format: a zip archive of `.npy` files, stored or deflated.

use std::io::{self, Read, Seek};

use einfold::Tensor;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::{Wanted, npy, unreadable};
use crate::failure::{Failure, Outcome};

/// Deflate cannot make more bytes than this of one.
const MOST_INFLATION: u64 = 1032;

/// Reads arrays of the archive in `source`, which has `length` bytes.
pub fn read(source: impl Read + Seek, length: u64, wanted: Wanted) -> Outcome<Vec<Tensor>> {
    let damaged = |error: ZipError| Failure::bad_input(format!("the .npz archive is truncated or damaged: {error}"));
    let mut archive = ZipArchive::new(source).map_err(damaged)?;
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
