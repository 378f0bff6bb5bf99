//! Finds NVIDIA's shared libraries. cudarc panics when one is missing, so those that it loads are probed here first.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::Library;

use super::lock;

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a folder to search, before the toolkit's usual places.
pub(crate) fn add_folder(folder: PathBuf) {
    let mut folders = lock(&FOLDERS);
    if !folders.contains(&folder) {
        folders.push(folder);
    }
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The folders that may hold a library, beside those that the system's loader knows.
fn folders() -> Vec<PathBuf> {
    let mut roots = lock(&FOLDERS).clone();
    roots.extend(env::var_os("EINFOLD_CUDA_PATH").iter().flat_map(env::split_paths));
    roots.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from));
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from) {
        roots.extend(children(&prefix.join("lib")).into_iter().map(|python| python.join("site-packages")));
        roots.extend([prefix.join("Lib/site-packages"), prefix]);
    }
    roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let packages = roots.into_iter().flat_map(|root| children(&root.join("nvidia")).into_iter().chain([root]));
    let inside = ["", "lib64", "lib", "bin", "bin/x64", "bin/x86_64"];
    packages.flat_map(|package| inside.map(|folder| package.join(folder))).filter(|folder| folder.is_dir()).collect()
}

fn open(path: &Path) -> Option<Library> {
    // SAFETY: NVIDIA's libraries have no initialiser that is unsound to run.
    unsafe { Library::new(path) }.ok()
}

/// The names of one major version of a library, on Linux and on Windows.
fn file_names(name: &str, major: u32) -> [String; 3] {
    [format!("lib{name}.so.{major}"), format!("{name}64_{major}.dll"), format!("{name}64_{major}0_0.dll")]
}

/// Each copy of the library `name` that opens, with its folder unless the system's loader found it. Versions after the
/// driver's `major` version are passed over, as it could not run their code.
pub(super) fn copies(name: &str, major: u32) -> impl Iterator<Item = (Library, Option<PathBuf>)> {
    let files: Vec<String> = (12..=major.min(13)).rev().flat_map(|major| file_names(name, major)).collect();
    let known = files.clone().into_iter().chain([format!("lib{name}.so")]);
    let others = std::iter::once_with(folders).flat_map(move |folders| {
        Vec::from_iter(
            files.iter().flat_map(|file| folders.iter().map(move |folder| (folder.join(file), folder.clone()))),
        )
    });
    let paths = known.map(|file| (file.into(), None)).chain(others.map(|(path, folder)| (path, Some(folder))));
    paths.filter_map(|(path, folder): (PathBuf, _)| Some((open(&path)?, folder)))
}

/// Loads for good each library in `folder` whose name starts with one of `starts`, so that a later request for its bare name
/// finds it.
pub(super) fn preload(folder: &Path, starts: &[String]) {
    let is_wanted = |path: &PathBuf| {
        path.file_name().is_some_and(|file| starts.iter().any(|start| file.to_string_lossy().starts_with(start)))
    };
    children(folder).into_iter().filter(is_wanted).for_each(|path| std::mem::forget(open(&path)));
}

/// cudarc's probes for the driver and for cuBLASLt. It has none if another crate, such as candle, makes it link the
/// libraries. Its glob imports then shadow nothing, and the libraries count as present.
#[allow(dead_code, unused_imports, reason = "which is used depends on features that other crates give cudarc")]
pub(super) mod probes {
    fn is_culib_present() -> bool {
        true
    }

    pub const DRIVER: unsafe fn() -> bool = {
        use cudarc::driver::sys::*;
        is_culib_present
    };

    pub const CUBLASLT: unsafe fn() -> bool = {
        use cudarc::cublaslt::sys::*;
        is_culib_present
    };
}

/// Whether cudarc can load the library `name`, if need be from one of the extra folders.
pub(crate) fn find(name: &str, major: u32, is_present: unsafe fn() -> bool) -> bool {
    // SAFETY: the probe only opens the library.
    let is_present = || unsafe { is_present() };
    is_present() || copies(name, major).map(std::mem::forget).any(|()| is_present())
}
