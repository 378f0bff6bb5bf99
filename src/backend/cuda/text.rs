//! What the writers of CUDA C share.

/// Appends a formatted line to a writer's `text`.
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $writer.text.extend([line.as_str(), "\n"]);
    }};
}

pub(super) use emit;

pub(super) fn joined(parts: impl IntoIterator<Item = String>, separator: &str, empty: &str) -> String {
    let parts: Vec<String> = parts.into_iter().collect();
    if parts.is_empty() { empty.into() } else { parts.join(separator) }
}

pub(super) fn list(items: impl IntoIterator<Item = String>) -> String {
    joined(items, ", ", "")
}
