//! Finds NVIDIA's shared libraries. cudarc panics when one is missing, so each is probed here first.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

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

/// Loads the library for good, so that a later request for its bare name finds it.
fn preload(path: &Path) -> bool {
    // SAFETY: NVIDIA's libraries have no initialiser that is unsound to run.
    unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok()
}

/// Whether cudarc can load the library `name`, if need be from one of the extra folders. Versions after the driver's
/// `major` version are passed over, as it could not run their code.
pub(crate) fn find(name: &str, major: u32, is_present: unsafe fn() -> bool) -> bool {
    // SAFETY: the probe only opens the library.
    let is_present = || unsafe { is_present() };
    if is_present() {
        return true;
    }
    let folders = folders();
    (12..=major.min(13)).rev().any(|major| {
        let files =
            [format!("lib{name}.so.{major}"), format!("{name}64_{major}.dll"), format!("{name}64_{major}0_0.dll")];
        let Some(folder) = folders.iter().find(|folder| files.iter().any(|file| preload(&folder.join(file)))) else {
            return false;
        };
        // NVRTC asks for its built-in functions by their bare name too.
        let helpers = [format!("lib{name}-builtins.so.{major}"), format!("{name}-builtins64_{major}")];
        for path in children(folder) {
            if path.file_name().is_some_and(|file| helpers.iter().any(|h| file.to_string_lossy().starts_with(h))) {
                preload(&path);
            }
        }
        is_present()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_of_nvidias_wheels_are_searched() {
        let site = tempfile::tempdir().unwrap();
        let wheels = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"].map(|folder| site.path().join(folder));
        wheels.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        add_folder(site.path().into());
        assert!(wheels.iter().all(|folder| folders().contains(folder)));
    }
}
