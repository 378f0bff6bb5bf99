//! Runs the manual's `console` samples, and reads its `json` ones.

use crate::program::Folder;

/// A sample shows all that it prints, or its start and then a line of `...`.
#[test]
fn console_samples_print_what_they_show() {
    let folder = Folder::new();
    let files: [(&str, &[u8]); 4] = [
        ("examples/data/network.json", include_bytes!("../../examples/data/network.json")),
        ("examples/data/a.npy", include_bytes!("../../examples/data/a.npy")),
        ("examples/data/b.npy", include_bytes!("../../examples/data/b.npy")),
        ("benches/suites/apps-small.json", include_bytes!("../../benches/suites/apps-small.json")),
    ];
    for (name, bytes) in files {
        std::fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
        folder.write(name, bytes);
    }
    let pages = [
        include_str!("../../README.md"),
        include_str!("../../docs/command-line.md"),
        include_str!("../../docs/planner.md"),
    ];
    for page in pages {
        let blocks = page.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        let samples: Vec<&str> = blocks.flat_map(|block| block.split("$ ").skip(1)).collect();
        assert!(!samples.is_empty());
        for (command, shown) in samples.into_iter().map(|sample| sample.split_once('\n').unwrap()) {
            let arguments = command.strip_prefix("einfold").or(command.strip_prefix("cargo run --release --")).unwrap();
            let output = folder.shell(&format!("\"$0\"{arguments}"));
            assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
            let printed = String::from_utf8(output.stdout).unwrap();
            let matches = shown.strip_suffix("...\n").map_or(printed == shown, |start| printed.starts_with(start));
            assert!(matches, "{command} printed\n{printed}");
        }
    }
}

#[test]
fn json_samples_are_files_that_the_program_takes() {
    let (folder, sample) = (Folder::new(), |page: &'static str| page.split("```json\n").nth(1)?.split("```").next());
    folder.write("network.json", sample(include_str!("../../docs/command-line.md")).unwrap());
    assert!(folder.succeeds(&["plan", "network.json", "--json"]).contains(r#""path":[[0,1]]"#));
    folder.write("order.json", sample(include_str!("../../docs/planner.md")).unwrap());
    let plan = "plan ij,jk,kl --shapes 2x5 5x3 3x4 --device cpu --order order.json --json";
    assert!(folder.succeeds(&plan.split(' ').collect::<Vec<_>>()).contains(r#""sliced":["j"]"#));
}
