//! The devices that tests run on.

use std::io::Write;

use einfold::Device;

/// One device of each backend that is present, less those that `EINFOLD_TEST_DEVICES` leaves out.
pub fn devices() -> Vec<Device> {
    ["cpu", "cuda", "wgpu"].into_iter().filter_map(device).collect()
}

/// The first device of `backend`, unless it is absent or `EINFOLD_TEST_DEVICES` leaves it out.
pub fn device(backend: &str) -> Option<Device> {
    if listed("EINFOLD_TEST_DEVICES", backend) == Some(false) {
        return None;
    }
    backend.parse().inspect_err(|error| skip(backend, error)).ok()
}

/// Says that the running test skips `what` (cuda, wgpu or nvrtc), or fails it if `EINFOLD_REQUIRE` demands that.
pub fn skip(what: &str, reason: impl std::fmt::Display) {
    assert!(listed("EINFOLD_REQUIRE", what) != Some(true), "EINFOLD_REQUIRE demands {what}, but {reason}");
    report(format_args!("skipped {what}: {reason}"));
}

/// Prints a line after the running test's name. Unlike `eprintln!`, it shows when the test passes too.
pub fn report(line: impl std::fmt::Display) {
    let line = format!("{}: {line}\n", std::thread::current().name().unwrap_or("test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether this process runs one test only. If not, this runs the test on `device` in a process of its own.
pub fn is_alone(device: &Device) -> bool {
    const CHILD: &str = "EINFOLD_TEST_ALONE";
    if std::env::var_os(CHILD).is_some() {
        return true;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, "1");
    // With an arena for each thread, a cache's memory swings by a third as it happens to be divided among them.
    child.env("MALLOC_ARENA_MAX", "1");
    let output = child.env("EINFOLD_TEST_DEVICES", device.name().split(':').next().unwrap()).output().unwrap();
    std::io::stderr().write_all(&output.stderr).unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && log.contains("1 passed"), "{log}");
    false
}

/// The number in an environment variable, if it is set.
pub fn setting(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

/// Whether the comma-separated list in `variable` has `item`, if it is set.
fn listed(variable: &str, item: &str) -> Option<bool> {
    let list = std::env::var(variable).ok().filter(|list| !list.is_empty())?;
    Some(list.split(',').any(|entry| entry.trim() == item))
}
