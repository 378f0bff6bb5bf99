//! CUDA C to machine code, with no GPU involved.
//!
//! A machine may have several copies of NVRTC, of which only some suit its driver and its card. So this takes the functions
//! from the copy that it chooses, and not from whichever has the usual name.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr;

use libloading::Library;

use super::libraries;
use crate::backend::gpu::background;
use crate::error::{Error, Result};

type Handle = *mut c_void;
type Text = *const c_char;
type Callback = extern "C" fn(*mut c_void, *mut c_void) -> c_int;
/// The functions that tell the size of one of a program's outputs, and that copy it.
type Output = (unsafe extern "C" fn(Handle, *mut usize) -> c_int, unsafe extern "C" fn(Handle, *mut u8) -> c_int);

/// A copy of NVRTC, which stays loaded for good. Each of its functions returns 0 for success.
pub(crate) struct Compiler {
    pub version: (i32, i32),
    /// The architectures for which it makes machine code.
    archs: Vec<i32>,
    create: unsafe extern "C" fn(*mut Handle, Text, Text, c_int, *const Text, *const Text) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> Text,
    log: Output,
    cubin: Output,
    ptx: Output,
    /// From version 12.8 on, NVRTC can ask a callback whether to go on.
    set_callback: Option<unsafe extern "C" fn(Handle, Callback, *mut c_void) -> c_int>,
}

struct Program<'a>(Handle, &'a Compiler);

impl Program<'_> {
    fn output(&self, (size, copy): Output) -> Vec<u8> {
        let mut length = 0;
        // SAFETY: the program is alive, and the buffer has the length that NVRTC asked for.
        unsafe {
            size(self.0, &mut length);
            let mut output = vec![0u8; length];
            if length > 0 {
                copy(self.0, output.as_mut_ptr());
            }
            output
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is not used again.
        unsafe { (self.1.destroy)(&mut self.0) };
    }
}

/// Ends a background compilation when the process exits.
extern "C" fn should_cancel(_: *mut c_void, _: *mut c_void) -> c_int {
    // NVRTC registers destructors throughout its first compilation.
    background::guard_exit();
    background::is_exiting().into()
}

impl Compiler {
    /// `None` if `library` lacks one of the functions of NVRTC 12.
    fn of(library: Library) -> Option<Compiler> {
        let library = ManuallyDrop::new(library);
        macro_rules! function {
            ($name:literal) => {
                *library.get(concat!("nvrtc", $name).as_bytes()).ok()?
            };
        }
        let (mut version, mut count) = ((0, 0), 0);
        // SAFETY: each type is that of the function in NVRTC's header, and the library is never unloaded. The list has the
        // length that NVRTC asked for.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int = function!("Version");
            let [get_count, get_archs]: [unsafe extern "C" fn(*mut c_int) -> c_int; 2] =
                [function!("GetNumSupportedArchs"), function!("GetSupportedArchs")];
            get_version(&mut version.0, &mut version.1);
            get_count(&mut count);
            let mut archs = vec![0; count as usize];
            get_archs(archs.as_mut_ptr());
            Some(Compiler {
                version,
                archs,
                create: function!("CreateProgram"),
                compile: function!("CompileProgram"),
                destroy: function!("DestroyProgram"),
                describe: function!("GetErrorString"),
                log: (function!("GetProgramLogSize"), function!("GetProgramLog")),
                cubin: (function!("GetCUBINSize"), function!("GetCUBIN")),
                ptx: (function!("GetPTXSize"), function!("GetPTX")),
                set_callback: (|| Some(function!("SetFlowCallback")))(),
            })
        }
    }

    /// Loads the first NVRTC that compiles for a card of this architecture, under a driver of this major version.
    pub fn load_for(arch: u32, driver: u32) -> Result<Compiler> {
        Compiler::first_suitable(libraries::copies("nvrtc", driver), arch, driver)
    }

    /// The same for a card that every NVRTC knows.
    #[cfg(test)]
    pub fn load(driver: u32) -> Result<Compiler> {
        Compiler::load_for(80, driver)
    }

    fn first_suitable(
        copies: impl Iterator<Item = (Library, Option<PathBuf>)>,
        arch: u32,
        driver: u32,
    ) -> Result<Compiler> {
        let mut reason = "NVRTC, the compiler library, was not found".to_owned();
        for (compiler, folder) in copies.filter_map(|(library, folder)| Some((Compiler::of(library)?, folder))) {
            let (major, minor) = compiler.version;
            if (12..=driver as i32).contains(&major) && compiler.target(arch).is_some() {
                // NVRTC asks for its built-in functions by their bare name.
                let helpers = [format!("libnvrtc-builtins.so.{major}"), format!("nvrtc-builtins64_{major}")];
                folder.iter().for_each(|folder| libraries::preload(folder, &helpers));
                return Ok(compiler);
            }
            reason = format!("NVRTC {major}.{minor} cannot compile for sm_{arch} under CUDA {driver}");
        }
        let remedy = "Install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, and name its folder in EINFOLD_CUDA_PATH. \
                      Under CUDA 12, and for a card before sm_75, that must be version 12";
        Err(Error::BackendUnavailable { backend: "cuda", reason, remedy: remedy.into() })
    }

    /// What to compile for on this card: itself, or for a card newer than NVRTC, PTX that its driver finishes.
    /// `None` if the card is too old.
    pub fn target(&self, arch: u32) -> Option<String> {
        let known = self.archs.iter().map(|&known| known as u32).filter(|&known| known <= arch).max()?;
        Some(if known == arch { format!("sm_{arch}") } else { format!("compute_{known}") })
    }

    /// An image that the driver loads.
    pub fn compile(&self, name: &str, source: &str, target: &str) -> Result<Vec<u8>> {
        let failed = |log: String| Error::Compilation { kernel: name.into(), log };
        if background::is_worker() && background::is_exiting() {
            return Err(failed("the process is exiting".into()));
        }
        let text = |text: String| CString::new(text).map_err(|error| failed(error.to_string()));
        let (source, architecture) = (text(source.into())?, text(format!("--gpu-architecture={target}"))?);
        // Only the multiply-adds that a kernel spells out are fused, or its bits would depend on what the compiler finds.
        let options = [&architecture, c"--std=c++17", c"--disable-warnings", c"--fmad=false"].map(CStr::as_ptr);
        let mut program = Program(ptr::null_mut(), self);
        // SAFETY: the strings outlive the calls, there are no headers, and the callback calls nothing of NVRTC.
        let status = unsafe {
            match (self.create)(&mut program.0, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null()) {
                0 => {
                    if let Some(set) = self.set_callback.filter(|_| background::is_worker()) {
                        set(program.0, should_cancel, ptr::null_mut());
                    }
                    (self.compile)(program.0, options.len() as i32, options.as_ptr())
                }
                status => status,
            }
        };
        background::guard_exit();
        if status != 0 {
            // SAFETY: NVRTC has a static text for every status.
            let (status, log) =
                (unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy(), program.output(self.log));
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            return Err(failed(format!("{status} for {target}\n{log}")));
        }
        Ok(program.output(if target.starts_with("sm_") { self.cubin } else { self.ptx }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::tests::skip;

    #[test]
    #[cfg(unix)]
    fn an_unsuitable_copy_is_passed_over_or_else_named() {
        if let Err(error) = Compiler::load(13) {
            return skip("nvrtc", error);
        }
        // The test's own program stands for a library with the right name and none of the functions.
        let copies =
            || [(libloading::os::unix::Library::this().into(), None)].into_iter().chain(libraries::copies("nvrtc", 13));
        assert!(Compiler::first_suitable(copies(), 80, 13).unwrap().target(80).is_some());
        let reason =
            |arch: u32, driver: u32| Compiler::first_suitable(copies(), arch, driver).err().unwrap().to_string();
        assert!(reason(20, 13).contains("cannot compile for sm_20") && reason(80, 11).contains("under CUDA 11"));
    }
}
