//! Stands for `cuda.rs` in a build without CUDA, where no card can be opened.

use std::path::PathBuf;

use einfold::{Device, Result, TensorDesc, View, ViewMut};

pub fn add_library_folder(_folder: PathBuf) {}

pub fn on_stream(ordinal: usize, _stream: usize) -> Result<Device> {
    Device::cuda(ordinal)
}

pub unsafe fn view(_device: &Device, _origin: u64, _desc: TensorDesc) -> Result<View<'_>> {
    unreachable!("no device is a CUDA card")
}

pub unsafe fn view_mut(_device: &Device, _origin: u64, _desc: TensorDesc) -> Result<ViewMut<'_>> {
    unreachable!("no device is a CUDA card")
}
