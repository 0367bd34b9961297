//! Users' text inside Markdown.

use super::printable;

/// Text that stays text: no markup, no link, no end of a table's cell.
pub(super) fn escaped(text: &str) -> String {
    let (chars, mut out): (Vec<char>, _) = (printable(text).chars().take(1000).collect(), String::new());
    for (at, &c) in chars.iter().enumerate() {
        let inside_a_word =
            at > 0 && chars[at - 1].is_alphanumeric() && chars.get(at + 1).is_some_and(|next| next.is_alphanumeric());
        match c {
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '&' => out.push_str("&amp;"),
            '\n' => out.push(' '),
            '_' if inside_a_word => out.push(c),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' | '!' | '@' => out.extend(['\\', c]),
            _ => out.push(c),
        }
    }
    out
}
