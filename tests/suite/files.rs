//! Tensor files as people save them, and as they should not. `tests/fixtures/tensors/make.py` wrote the fixtures.

use crate::program::{Folder, npy};

macro_rules! fixtures {
    ($($name:literal),*) => {{
        let folder = Folder::new();
        $(folder.write($name, include_bytes!(concat!("../fixtures/tensors/", $name)));)*
        folder
    }};
}

const MATRIX: &str = "[[0. 1. 2.]\n [3. 4. 5.]]\n";

fn print(folder: &Folder, file: &str) -> String {
    folder.succeeds(&["run", "--device", "cpu", "--", "...", file])
}

#[track_caller]
fn refused(folder: &Folder, file: &str, cause: &str) {
    let name = file.split(':').next().unwrap();
    folder.fails(&["run", "--device", "cpu", "-o", "out.npy", "--", "...", file], 2, &[name, cause]);
}

#[test]
fn npy_in_every_version_and_order() {
    let folder = fixtures!("v1.npy", "v2.npy", "v3.npy", "fortran.npy", "big-endian.npy", "scalar.npy", "empty.npy");
    for file in ["v1.npy", "v2.npy", "v3.npy", "fortran.npy"] {
        assert_eq!(print(&folder, file), MATRIX);
    }
    assert_eq!(print(&folder, "big-endian.npy"), "[[ 0.+0.j  1.+2.j  2.+4.j]\n [ 3.+6.j  4.+8.j 5.+10.j]]\n");
    assert_eq!(print(&folder, "scalar.npy"), "-7\n");
    assert_eq!(folder.succeeds(&["run", "--device", "cpu", "ij->j", "empty.npy"]), "[0. 0. 0.]\n");
    folder.write("python2", npy("|u1", "(1L, 2L)", &[8, 9]));
    assert_eq!(print(&folder, "python2"), "[[8 9]]\n");
}

#[test]
fn members_of_archives() {
    let folder = fixtures!("stored.npz", "deflated.npz", "model.safetensors", "v1.npy");
    std::fs::copy(folder.path("deflated.npz"), folder.path("12:30.npz")).unwrap();
    let archives =
        ["stored.npz", "stored.npz:arr_0", "deflated.npz:matrix", "deflated.npz:matrix.npy", "12:30.npz:matrix"];
    for file in archives.into_iter().chain(["model.safetensors:layer.0:weight"]) {
        assert_eq!(print(&folder, file), MATRIX);
    }
    assert_eq!(print(&folder, "model.safetensors:mask"), "[ True False  True]\n");
    refused(&folder, "deflated.npz", r#"choose one as FILE:NAME. Its members are "matrix", "ones""#);
    refused(&folder, "model.safetensors:bias", r#"no member "bias""#);
    refused(&folder, "v1.npy:x", "no members");
}

#[test]
fn bf16_is_written_as_safetensors() {
    let (folder, weight) = (fixtures!("model.safetensors"), "model.safetensors:layer.0:weight");
    folder.fails(&["run", "--device", "cpu", "-o", "out.npy", "ij", weight], 2, &["bf16", "OUT.safetensors"]);
    folder.succeeds(&["run", "--device", "cpu", "-o", "out.safetensors", "ij", weight]);
    assert!(String::from_utf8_lossy(&folder.read("out.safetensors")).contains(r#""dtype":"BF16""#));
    assert_eq!(print(&folder, "out.safetensors:result"), MATRIX);
}

#[test]
fn other_kinds_of_file_are_named() {
    let folder = fixtures!("objects.npy", "strings.npy", "records.npy");
    refused(&folder, "objects.npy", "Python objects");
    refused(&folder, "strings.npy", "strings");
    refused(&folder, "records.npy", "structured");
    let others: [(&[u8], &str); 5] = [
        (b"", "empty"),
        (b"1.0,2.0\n3.0,4.0\n", "text"),
        (b"\x80\x04\x95\x00\x00", "pickle"),
        (b"version https://", "Git LFS"),
        (b"\x93NUMPY\x09\x00\x00\x00", "version 9.0"),
    ];
    for (bytes, cause) in others {
        folder.write("other.npy", bytes);
        refused(&folder, "other.npy", cause);
    }
}

#[test]
fn truncated_and_damaged_files_are_refused() {
    let folder = fixtures!("v2.npy", "stored.npz", "model.safetensors");
    for (name, argument) in [("v2.npy", "cut"), ("stored.npz", "cut"), ("model.safetensors", "cut:mask")] {
        let bytes = folder.read(name);
        for length in [10, 40, bytes.len() / 2, bytes.len() - 1] {
            folder.write("cut", &bytes[..length]);
            refused(&folder, argument, "truncated");
        }
    }
    let mut archive = folder.read("stored.npz");
    let five = archive.windows(4).position(|bytes| bytes == 5f32.to_le_bytes()).unwrap();
    archive[five] ^= 1;
    folder.write("flipped.npz", archive);
    refused(&folder, "flipped.npz", "checksum");
}

/// The program may take 100 MB in all, so these refusals allocate nothing like what the headers claim.
#[cfg(target_os = "linux")]
#[test]
fn hostile_headers_cost_little() {
    let safetensors = |header: &str| [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let member = |shape: &str, end: u64| {
        safetensors(&format!(r#"{{"x":{{"dtype":"U8","shape":[{shape}],"data_offsets":[0,{end}]}}}}"#))
    };
    let table = [
        (npy("<f8", "(1000000, 1000000)", &[0; 64]), "truncated"),
        (npy("<f8", "(4294967296, 4294967296)", &[]), "too large"),
        (npy("<f8", "(99999999999999999999999,)", &[]), "damaged"),
        (npy("<f8", "(-1,)", &[]), "damaged"),
        (npy("<f8", &"(".repeat(60_000), &[]), "damaged"),
        (npy("<f8", &format!("({})", "1,".repeat(2000)), &[0; 8]), "limit is 1024"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".to_vec(), "limit"),
        (b"\xff\xff\xff\xff\xff\0\0\0{}".to_vec(), "limit"),
        (member("4000000000000", 4_000_000_000_000), "truncated"),
        (member("4", 5), "does not fill"),
        (member(&format!("{}1", "1,".repeat(4_000_000)), 1), "limit is 1024"),
        (safetensors(&format!(r#"{{"x":{}"#, "[".repeat(1_000_000))), "damaged"),
    ];
    let folder = Folder::new();
    for (bytes, cause) in table {
        folder.write("hostile", bytes);
        let output = folder.shell(r#"ulimit -d 100000; "$0" run --device cpu -- ... hostile"#);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains("hostile") && message.contains(cause), "{message}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn hostile_json_costs_little() {
    let network = |inputs: String| format!(r#"{{"inputs":[{inputs}[]],"output":[],"sizes":{{"0":1}}}}"#);
    let table = [
        (network("[],".repeat(5_000_000)), "500000 values"),
        (network("[0],".repeat(100_000)), "100000 operands"),
        (network(format!("[{}0],", "0,".repeat(400_000))), "limit is 1024"),
        ("[".repeat(400_000), "recursion limit"),
        (" ".repeat(33 << 20), "limit of 33554432 bytes"),
    ];
    let folder = Folder::new();
    for (text, cause) in table {
        folder.write("hostile.json", text);
        let output = folder.shell(r#"ulimit -d 100000; "$0" plan hostile.json"#);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{cause}: {message}");
    }
}
