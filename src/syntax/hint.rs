//! What to tell a user whose expression has a character that does not belong.

/// Why `found` cannot stand where it does, and what to type if that can be guessed.
pub(super) fn unexpected(found: char, in_output: bool, rest: &str) -> String {
    let advice = match found {
        '-' if rest.starts_with("->") => "there is at most one arrow",
        '-' | '>' | '=' | '→' => "type the arrow as `->`, with nothing between the two",
        '−' | '\u{2010}'..='\u{2015}' => "type the arrow as `->`, with a plain hyphen",
        '.' if rest.starts_with("...") => "a term has at most one ellipsis",
        '.' | '…' => "type an ellipsis as three dots, `...`",
        '"' | '\'' | '`' | '\u{2018}'..='\u{201F}' | '«' | '»' => "type the expression without quotes",
        '0'..='9' => "digits are not labels; use letters",
        ',' | '(' | ')' if in_output => "the output is a single term",
        ')' => "no parenthesis is open",
        '(' => "parentheses enclose whole operands; put a comma before it",
        '\u{FEFF}' | '\u{200B}'..='\u{200F}' | '\u{2060}'..='\u{206F}' => "delete this invisible character",
        _ if super::parser::is_label(found) => "put a comma after a closing parenthesis",
        _ => "a label is an ASCII letter or a character from `À` up",
    };
    format!("unexpected `{}`: {advice}", found.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\""))
}
