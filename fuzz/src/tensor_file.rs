//! Any bytes are refused, or give a tensor no larger than they could hold.

use std::io::Cursor;

use crate::files::decode;

pub fn check(bytes: &[u8]) {
    for member in [None, Some("matrix"), Some("mask")] {
        match decode(Cursor::new(bytes), member) {
            Ok(tensor) => {
                let inflation = if bytes.starts_with(b"PK") { 1032 } else { 1 };
                assert!(tensor.to_bytes().unwrap().len() <= bytes.len() * inflation);
            }
            Err(failure) => assert_eq!(failure.status(), 2, "{failure}"),
        }
    }
}
