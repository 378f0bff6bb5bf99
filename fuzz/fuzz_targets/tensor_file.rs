//! Any bytes are refused, or give a tensor no larger than they could hold.
#![no_main]

use std::io::Cursor;

use einfold_fuzz::files::decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for member in [None, Some("matrix"), Some("mask")] {
        match decode(Cursor::new(bytes), member) {
            Ok(tensor) => {
                let inflation = if bytes.starts_with(b"PK") { 1032 } else { 1 };
                assert!(tensor.to_bytes().unwrap().len() <= bytes.len() * inflation);
            }
            Err(failure) => assert_eq!(failure.status(), 2, "{failure}"),
        }
    }
});
