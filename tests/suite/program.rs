//! Runs the `einfold` program in a scratch folder.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

/// A folder that the program runs in, which is removed when it is dropped.
pub struct Folder(TempDir);

/// The program that Cargo built or, where the tests were copied to another machine, the one beside them.
pub fn executable() -> PathBuf {
    let built = PathBuf::from(env!("CARGO_BIN_EXE_einfold"));
    if built.exists() { built } else { std::env::current_exe().unwrap().with_file_name("einfold") }
}

impl Folder {
    pub fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The names of its files, sorted.
    pub fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(executable());
        command.args(args).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// Runs a POSIX shell script, in which `"$0"` is the program.
    #[cfg(unix)]
    pub fn shell(&self, script: &str) -> Output {
        Command::new("sh").args(["-c", script]).arg(executable()).current_dir(self.0.path()).output().unwrap()
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn succeeds(&self, args: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        assert!(status.success(), "{args:?}: {status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Checks that a command exits with `status`, says all of `phrases` on stderr, and makes no file. Gives its stdout.
    #[track_caller]
    pub fn fails(&self, args: &[&str], status: i32, phrases: &[&str]) -> String {
        let before = self.names();
        let output = self.command(args).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{args:?}: {message}");
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{args:?}: {message} lacks one of {phrases:?}");
        assert_eq!(self.names(), before);
        String::from_utf8(output.stdout).unwrap()
    }
}

/// A version 1 `.npy` file.
pub fn npy(descr: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), elements].concat()
}

/// A `.npy` file of f32 that count from 0.
pub fn counting(shape: &[usize]) -> Vec<u8> {
    let elements: Vec<u8> = (0..shape.iter().product()).flat_map(|at: usize| (at as f32).to_le_bytes()).collect();
    npy("<f4", &format!("({})", shape.iter().map(|extent| format!("{extent},")).collect::<String>()), &elements)
}
