//! `einfold calibrate`, and the life of the profile that it stores.

use std::process::Output;

use crate::devices::devices;
use crate::program::{Folder, counting};

/// Runs the program with its profiles in the folder's `profiles`. Gives its status and all that it printed.
fn run(folder: &Folder, args: &[&str]) -> (i32, String) {
    let Output { status, stdout, stderr } =
        folder.command(args).env("EINFOLD_PROFILE_DIR", "profiles").output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
fn succeeds(folder: &Folder, args: &[&str]) -> String {
    let (status, text) = run(folder, args);
    assert_eq!(status, 0, "{args:?}: {text}");
    text
}

#[test]
fn a_profile_is_made_on_request_then_used_and_refused_if_damaged() {
    for device in devices().iter().filter(|device| !device.is_cpu()) {
        let (folder, name) = (Folder::new(), device.name());
        folder.write("a.npy", counting(&[2, 2]));
        let square = ["run", "--device", name, "-o", "b.npy", "ij,jk", "a.npy", "a.npy"];
        succeeds(&folder, &square);
        let before = folder.read("b.npy");
        assert!(!succeeds(&folder, &["devices"]).contains("stored profile") && !folder.path("profiles").exists());

        let report = succeeds(&folder, &["calibrate", "--device", name, "--seconds", "0", "--save-timings", "t.json"]);
        let path = report.lines().find_map(|line| line.strip_prefix("Wrote ")).unwrap();
        let stored = String::from_utf8(folder.read(path)).unwrap();
        let listed = succeeds(&folder, &["devices"]);
        assert!(listed.lines().any(|line| line.starts_with(name) && line.contains("stored profile")), "{listed}");
        succeeds(&folder, &square);
        assert_eq!(folder.read("b.npy"), before);

        // The saved timings give the same profile again, also if they are named twice.
        succeeds(&folder, &["calibrate", "--timings", "t.json", "t.json", "-o", "again.json"]);
        assert_eq!(folder.read("again.json"), stored.as_bytes());

        // Other weights show in the device's description. wgpu's also show in a plan's time, which CUDA's do not set.
        let mut slower: serde_json::Value = serde_json::from_str(&stored).unwrap();
        slower["weights"]
            .as_object_mut()
            .unwrap()
            .values_mut()
            .for_each(|it| *it = (it.as_f64().unwrap() / 10.0).into());
        let plan = ["plan", "--device", name, "ij,jk", "i=512", "j=512", "k=512"];
        let priced = succeeds(&folder, &plan);
        folder.write(path, slower.to_string());
        assert_ne!(succeeds(&folder, &["devices"]), listed);
        assert!(name.starts_with("cuda") || succeeds(&folder, &plan) != priced, "{priced}");

        for (text, cause) in [(&stored[..stored.len() / 2], "EOF"), (&stored.replace(": 1,", ": 7,"), "version 7")] {
            folder.write(path, text);
            let (status, message) = run(&folder, &square);
            assert!(status == 2 && message.contains(path) && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn bad_requests_are_refused_before_any_work() {
    let folder = Folder::new();
    let timings = |device: &str| {
        let case = r#"{"name": "bandwidth", "columns": ["seconds", "work"], "rows": [[2, 6e9]]}"#;
        format!(
            r#"{{"format": "einfold-timings", "version": 1, "backend": "tpu", "device": "{device}", "cases": [{case}]}}"#
        )
    };
    folder.write("a.json", timings("A"));
    folder.write("b.json", timings("B"));
    folder.write("cut.json", &timings("A")[..100]);
    let fails = |rest: &[&str], phrases| folder.fails(&[&["calibrate", "-o", "p.json"], rest].concat(), 2, phrases);
    fails(&["--device", "cpu"], &["only a GPU"]);
    fails(&["--seconds", "1e9"], &["0 to 1800"]);
    fails(&["--save-timings", "nowhere/t.json"], &["no directory nowhere"]);
    fails(&["--timings", "missing.json"], &["missing.json"]);
    fails(&["--timings", "cut.json"], &["cut.json", "EOF"]);
    fails(&["--timings", "a.json", "b.json"], &["b.json", "B on tpu cannot join those of A"]);
    fails(&["--timings", "a.json"], &["`tpu` is not compiled in"]);
}
