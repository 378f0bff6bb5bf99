//! The commands `run`, `bench` and `devices`: what they print, and how they exit.

use crate::devices::devices;
use crate::program::{Folder, counting, npy};

fn matrices() -> Folder {
    let folder = Folder::new();
    folder.write("a.npy", counting(&[2, 3]));
    folder.write("b.npy", counting(&[3, 2]));
    folder
}

#[test]
fn run_prints_or_writes_the_result_on_each_device() {
    let folder = matrices();
    for device in devices() {
        let printed = folder.succeeds(&["run", "--device", device.name(), "ij,jk->ik", "a.npy", "b.npy"]);
        assert_eq!(printed, "[[10. 13.]\n [28. 40.]]\n");
        assert_eq!(folder.succeeds(&["run", "--device", device.name(), "-o", "c.npy", "ij,jk", "a.npy", "b.npy"]), "");
        let written = folder.read("c.npy");
        assert!(
            String::from_utf8_lossy(&written).contains("{'descr': '<f4', 'fortran_order': False, 'shape': (2,2,), }")
        );
        assert_eq!(written[128..], *[10f32, 13.0, 28.0, 40.0].map(f32::to_le_bytes).as_flattened());
    }
}

#[test]
fn printing_follows_numpy() {
    let folder = Folder::new();
    let print = |file: Vec<u8>| {
        folder.write("x.npy", file);
        folder.succeeds(&["run", "--device", "cpu", "--", "...", "x.npy"])
    };
    assert_eq!(print(counting(&[])), "0.\n");
    assert_eq!(print(counting(&[2, 0])), "[]\n");
    assert_eq!(print(counting(&[2, 1, 2])), "[[[0. 1.]]\n\n [[2. 3.]]]\n");
    assert_eq!(print(counting(&[1001])), "[   0.    1.    2. ...  998.  999. 1000.]\n");
    assert_eq!(print(counting(&[1001, 1])), "[[   0.]\n [   1.]\n [   2.]\n ...\n [ 998.]\n [ 999.]\n [1000.]]\n");
    assert!(print(counting(&[1000])).lines().all(|line| line.len() <= 75));
    assert!(print(counting(&[2; 20])).len() < 1 << 20);
    assert_eq!(print(npy("|b1", "(2,)", &[7, 0])), "[ True False]\n");
    let specials = [f32::NAN, f32::NEG_INFINITY, 0.1, 2.5e-9].map(f32::to_le_bytes);
    assert_eq!(print(npy("<f4", "(4,)", specials.as_flattened())), "[    nan    -inf 1.0e-01 2.5e-09]\n");
    assert_eq!(print(npy("<c16", "()", [1.5f64, -2.0].map(f64::to_le_bytes).as_flattened())), "1.5-2.j\n");
}

#[test]
fn bad_input_exits_with_2_and_writes_nothing() {
    let folder = matrices();
    let fails =
        |rest: &[&str], phrases| assert_eq!(folder.fails(&[&["run", "-o", "c.npy"], rest].concat(), 2, phrases), "");
    fails(&["ij,jk", "a.npy", "a.npy"], &["label j", "3", "2"]);
    fails(&["ij,jk", "a.npy"], &["expected 2", "got 1"]);
    fails(&["ij→i", "a.npy"], &["position 2", "`->`"]);
    fails(&["ij", "missing.npy"], &["missing.npy"]);
    fails(&["--device", "tpu", "ij", "a.npy"], &["tpu", "cuda[:N]"]);
    fails(&["--no-such-flag", "ij", "a.npy"], &["--no-such-flag"]);
    folder.fails(&["run", "-o", "nowhere/c.npy", "ij", "a.npy"], 2, &["no directory nowhere"]);
    folder.fails(&["run", "-o", ".", "ij", "a.npy"], 2, &["is a directory"]);
}

#[test]
fn an_absent_device_exits_with_1() {
    matrices().fails(&["run", "--device", "cuda:9999", "ij", "a.npy"], 1, &["cuda backend is unavailable"]);
}

#[test]
fn an_output_may_be_an_input() {
    let folder = matrices();
    folder.succeeds(&["run", "--device", "cpu", "-o", "a.npy", "ij,ij->ji", "a.npy", "a.npy"]);
    assert_eq!(folder.succeeds(&["run", "--device", "cpu", "ij", "a.npy"]), "[[ 0.  9.]\n [ 1. 16.]\n [ 4. 25.]]\n");
    assert_eq!(folder.names(), ["a.npy", "b.npy"]);
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Stdio;

    use super::*;

    fn with_old_output() -> Folder {
        let folder = Folder::new();
        folder.write("x.npy", counting(&[1000]));
        folder.write("out.npy", "precious");
        folder
    }

    /// A limit on the size of files stands for the full disk: the write fails halfway.
    #[test]
    fn a_full_disk_harms_no_file() {
        let folder = with_old_output();
        let output = folder.shell(r#"trap '' XFSZ; ulimit -f 64; "$0" run --device cpu -o out.npy i,j x.npy x.npy"#);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write out.npy"));
        assert_eq!((folder.read("out.npy"), folder.names().len()), (b"precious".to_vec(), 2));
    }

    /// The same limit, with its signal left fatal, kills the program in the middle of the write.
    #[test]
    fn a_kill_harms_no_file() {
        let folder = with_old_output();
        let output =
            folder.shell(r#"ulimit -c 0; ulimit -f 64; exec "$0" run --device cpu -o out.npy i,j x.npy x.npy"#);
        assert_eq!(output.status.code(), None);
        assert_eq!(folder.read("out.npy"), b"precious");
    }

    #[test]
    fn a_closed_pipe_is_a_failure_and_no_panic() {
        let folder = with_old_output();
        for args in [&["run", "--device", "cpu", "i", "x.npy"][..], &["devices"]] {
            let (reader, writer) = std::io::pipe().unwrap();
            drop(reader);
            // A process that another test forks may hold the read end for a moment.
            while std::io::Write::write(&mut &writer, b"?").is_ok() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let output = folder.command(args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && !message.contains("stdout"), "{message}");
        }
    }

    #[test]
    fn a_replaced_file_keeps_its_mode_and_its_links() {
        let folder = with_old_output();
        std::fs::set_permissions(folder.path("out.npy"), PermissionsExt::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink("out.npy", folder.path("link.npy")).unwrap();
        folder.succeeds(&["run", "--device", "cpu", "-o", "link.npy", "i->", "x.npy"]);
        assert_eq!(folder.succeeds(&["run", "--device", "cpu", "", "out.npy"]), "499500.\n");
        assert_eq!(folder.path("out.npy").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[test]
    fn an_output_never_replaces_a_link_or_the_file_behind_a_descriptor() {
        let folder = matrices();
        let script = r#"set -e; run() { "$0" run --device cpu 'ij->j' a.npy "$@"; }
            run -o sum.npy
            ln -s absent.npy link; run -o link; test -L link; cmp sum.npy absent.npy
            ln -s circle circle; run -o circle && exit 1; test -L circle
            ln -s /dev/fd/1 stdout; echo first > log; run -o stdout >> log; run -o /dev/fd/3 3>> log
            { echo first; cat sum.npy sum.npy; } | cmp - log
            { rm gone; run -o stdout; } > gone; test -L stdout
            run --rescale -o stdout > both; head -c 6 both | tail -c 5; tail -c 6 both"#;
        let output = folder.shell(script);
        assert_eq!(output.stdout, b"NUMPY* 2^2\n", "{}", String::from_utf8_lossy(&output.stderr));
    }

    #[test]
    fn tensors_pass_through_pipes() {
        let script = r#""$0" run --device cpu -o /dev/stdout 'ij->j' a.npy | "$0" run --device cpu j /dev/stdin"#;
        assert_eq!(String::from_utf8_lossy(&matrices().shell(script).stdout), "[3. 5. 7.]\n");
    }
}

const SUITE: &str = r#"[
    {"id": "pro\"duct", "group": "ignored", "expr": "ij,jk->ik", "shapes": [[40, 30], [30, 20]], "dtype": "f32"},
    {"id": "unfit", "expr": "ij,jk->ik", "shapes": [[4, 3], [5, 2]], "dtype": "f32"},
    {"id": "chain", "expr": "bi,ij,bj->b", "shapes": [[50, 8], [8, 8], [50, 8]], "dtype": "bf16"}
]"#;

fn ids(lines: &str) -> Vec<String> {
    let row = |line| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(row["seconds"].as_f64().unwrap() > 0.0);
        row["id"].as_str().unwrap().to_owned()
    };
    lines.lines().map(row).collect()
}

#[test]
fn bench_goes_on_after_a_failing_case() {
    let folder = Folder::new();
    folder.write("suite.json", SUITE);
    for device in devices() {
        let args = ["bench", "suite.json", "--json", "--device", device.name()];
        assert_eq!(ids(&folder.fails(&args, 2, &["FAILED unfit: label j", "1 of 3"])), ["pro\"duct", "chain"]);
    }
    let table = folder.succeeds(&["bench", "suite.json", "--device", "cpu", "--only", "cha", "--dtype", "c64"]);
    assert!(table.contains("kernel families") && table.contains("chain  c64") && !table.contains("duct"), "{table}");
    folder.fails(&["bench", "suite.json", "--only", "absent"], 2, &["absent"]);
    folder.write("huge.json", r#"[{"id": "huge", "expr": "i,j,k", "shapes": [[99999], [99999], [99999]]}]"#);
    folder.fails(&["bench", "huge.json", "--device", "cpu"], 1, &["FAILED huge: out of memory"]);
}

#[test]
fn json_reads_the_same_as_windows_saves_it() {
    let (folder, text) = (Folder::new(), format!("\u{FEFF}{}", SUITE.replace('\n', "\r\n")));
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        folder.write("suite.json", bytes);
        assert_eq!(
            ids(&folder.succeeds(&["bench", "suite.json", "--json", "--device", "cpu", "--only", "chain"])),
            ["chain"]
        );
    }
    folder.write("suite.json", "[{");
    folder.fails(&["bench", "suite.json"], 2, &["suite.json", "line 1"]);
}

#[test]
fn devices_lists_each_backend() {
    let listing = Folder::new().succeeds(&["devices"]);
    let names = devices().into_iter().map(|device| device.name().to_owned());
    for name in names.chain(["cuda", "wgpu", "auto"].map(String::from)) {
        assert!(listing.lines().any(|line| line.starts_with(&name)), "no {name} in\n{listing}");
    }
}

#[test]
fn run_takes_a_semiring() {
    let folder = matrices();
    for device in devices() {
        let run =
            |name| folder.succeeds(&["run", "--device", device.name(), "--semiring", name, "ij,ji", "a.npy", "b.npy"]);
        assert_eq!(["max-plus", "min-plus", "max-times"].map(run), ["10.\n", "0.\n", "25.\n"]);
        // The six sums are 0, 3, 6, 4, 7 and 10.
        assert!(run("log-sum-exp").starts_with("10.069"));
    }
    folder.fails(&["run", "--semiring", "tropical", "ij", "a.npy"], 2, &["max-plus"]);
}

#[test]
fn the_environment_names_the_default_device() {
    let folder = matrices();
    let run = |name: &str, flags: &[&str]| {
        let mut command = folder.command(&[&["run", "--show-plan"], flags, &["ij->", "a.npy"]].concat());
        let output = command.env("EINFOLD_DEVICE", name).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    for device in devices() {
        let (status, plan) = run(device.name(), &[]);
        assert!(status == Some(0) && plan.contains(&format!("on {device}")), "{plan}");
    }
    let (status, message) = run("abacus", &[]);
    assert!(status == Some(2) && message.contains("EINFOLD_DEVICE"), "{message}");
    assert_eq!(run("abacus", &["--device", "cpu"]).0, Some(0));
}

#[test]
fn bench_takes_an_expression() {
    let folder = matrices();
    for (rest, bytes) in [(&["i=2", "j=3", "k=4", "--dtype", "float64"][..], 208), (&["a.npy", "b.npy"], 64)] {
        let row = folder.succeeds(&[&["bench", "ij,jk", "--json", "--device", "cpu"], rest].concat());
        assert!(row.contains(r#""id":"ij,jk""#) && row.contains(&format!(r#""bytes":{bytes},"#)), "{row}");
    }
    folder.fails(&["bench", "ij,jk"], 2, &["i=2 j=3"]);
    folder.fails(&["bench", "suite.json", "i=2"], 2, &["its own shapes"]);
}

/// The dynamic loader tells which libraries a run looks for, whether or not the machine has them.
#[cfg(all(target_os = "linux", target_env = "gnu", feature = "cuda"))]
#[test]
fn auto_looks_for_no_gpu_for_a_small_job() {
    let folder = matrices();
    let looks = |args: &[&str]| {
        let output = folder.command(args).env("LD_DEBUG", "libs").env_remove("EINFOLD_DEVICE").output().unwrap();
        assert!(output.status.success(), "{args:?}");
        ["libcuda.so", "libvulkan.so"].iter().any(|name| String::from_utf8_lossy(&output.stderr).contains(name))
    };
    assert!(!looks(&["run", "ij,jk", "a.npy", "b.npy"]) && !looks(&["plan", "ij,jk", "i=9", "j=9", "k=9"]));
    assert!(looks(&["plan", "ij,jk", "i=4096", "j=4096", "k=4096"]));
}
