//! Stored profiles and timings: those of version 1 stay readable, and a damaged one is refused with its cause.

use super::*;

const STORED: &str = include_str!("../../../tests/fixtures/profile-v1.json");

fn own() -> Profile {
    Profile::new("cuda", "Example Card 9", [("cache.read_lines", 1.0), ("start_seconds", 3e-6), ("tail", 0.004)])
}

fn overlaid(text: &str) -> Result<Profile, String> {
    own().overlaid(Profile::parse(text)?)
}

#[test]
fn stored_weights_replace_the_devices_own_and_change_the_digest() {
    let profile = overlaid(STORED).unwrap();
    assert_eq!(Vec::from_iter(profile.weights.values().copied()), [2.5, 4e-6, 0.004]);
    assert_ne!(profile.digest(), own().digest());
    assert_eq!(overlaid(&format!("\u{feff}{}", STORED.replace('\n', "\r\n"))).unwrap().digest(), profile.digest());
}

#[test]
fn a_damaged_profile_is_refused_with_its_cause() {
    for (old, new, cause) in [
        ("\"version\": 1", "\"version\": 2, \"more\": []", "version 2"),
        ("einfold-profile", "einfold-order", "its format is `einfold-order`"),
        ("Card 9", "Card 8", r#"for "Example Card 8" on cuda, not for "Example Card 9""#),
        ("cuda", "wgpu", "on wgpu"),
        ("read_lines", "red_lines", "no weight `cache.red_lines`"),
        ("weights", "weight", "unknown field `weight`"),
        ("2.5", "-2.5", "`cache.read_lines` is -2.5e0"),
        ("2.5", "0", "must be from 1.0e-4 to 1.0e4"),
        ("4e-6", "4", "`start_seconds` is 4e0"),
        ("2.5", "\"2.5\"", "line 7"),
        ("2.5", "1e999", "line 7"),
    ] {
        let reason = overlaid(&STORED.replace(old, new)).unwrap_err();
        assert!(reason.contains(cause), "{new}: {reason}");
    }
    assert!((0..STORED.trim_end().len()).all(|length| overlaid(&STORED[..length]).is_err()));
}

#[test]
fn a_file_is_text_within_a_limit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    let refusal = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        let error = read_text(&path, 8).unwrap_err();
        assert!(matches!(&error, Error::Profile { file, .. } if *file == path) && error.is_bad_input());
        error.to_string()
    };
    assert!(refusal(b"123456789").contains("more than 8 bytes") && refusal(b"\xff\xfe{\0").contains("UTF-8"));
}

#[test]
#[cfg(feature = "files")]
fn timings_are_read_as_they_were_written_or_refused() {
    use timings::{Case, Timings};
    let row = |values: &[(&str, f64)]| values.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
    let rows = [row(&[("seconds", 1.23456e-5), ("reads", 70.0)]), row(&[("seconds", 0.5), ("writes", 123456.0)])];
    let timings = Timings::new("cuda", "a \"card\"", vec![Case::new("ij,jk".into(), &rows)]);
    assert_eq!(timings.cases[0].rows, [[1.235e-5, 70.0, 0.0], [0.5, 0.0, 123500.0]]);
    let text = timings.to_string();
    assert_eq!(Timings::parse(&text).unwrap(), timings);
    for (old, new, cause) in [
        (",70,", ",", "rows of 3 numbers"),
        (",70,", ",-70,", "the number -7e1"),
        ("[0.5,", "[0,", "a 0 in the column `seconds`"),
        ("seconds", "time", "no column `seconds`"),
        ("\"version\":1", "\"version\":3", "version 3"),
    ] {
        let reason = Timings::parse(&text.replace(old, new)).unwrap_err();
        assert!(reason.contains(cause), "{new}: {reason}");
    }
}
