//! The names in a source, found without parsing it.

/// Each name outside comments and strings, and whether it stands in a branch of an `#if`.
pub(super) fn words(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
    let (mut rest, mut depth, mut after_hash) = (text, 0u32, false);
    std::iter::from_fn(move || {
        loop {
            let first = rest.chars().next()?;
            let through =
                |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
            let len = match first {
                '/' if rest.starts_with("//") => unescaped(rest, b'\n'),
                '/' if rest.starts_with("/*") => through("*/", 2),
                '"' | '\'' => unescaped(rest, first as u8),
                // A quote in a number parts its digits.
                '0'..='9' => rest.find(|c| !is_in_word(c) && c != '\'').unwrap_or(rest.len()),
                _ if is_in_word(first) => match raw_string(rest) {
                    Some(delimiter) => through(&format!("){delimiter}\""), 1),
                    None => rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()),
                },
                _ => first.len_utf8(),
            };
            let token;
            (token, rest) = rest.split_at(len);
            match token {
                "if" | "ifdef" | "ifndef" if after_hash => depth += 1,
                "endif" if after_hash => depth = depth.saturating_sub(1),
                _ => {}
            }
            after_hash = first == '#' || after_hash && first.is_whitespace();
            if is_in_word(first) && !first.is_numeric() && !token.contains('"') {
                return Some((token, depth > 0));
            }
        }
    })
}

/// The length of what `text` opens, through `end` or its line's end, past those that follow a backslash.
fn unescaped(text: &str, end: u8) -> usize {
    let (bytes, mut at) = (text.as_bytes(), 1);
    loop {
        at += match &bytes[at..] {
            [] => return at,
            [b'\\', b'\r', b'\n', ..] => 3,
            [b'\\', _, ..] => 2,
            [byte, ..] if *byte == end || *byte == b'\n' => return at + 1,
            _ => 1,
        };
    }
}

/// The delimiter of the raw string that `text` opens, if it opens one.
fn raw_string(text: &str) -> Option<&str> {
    let rest = ["R\"", "LR\"", "uR\"", "UR\"", "u8R\""].iter().find_map(|start| text.strip_prefix(start))?;
    rest.bytes().take(17).position(|byte| byte == b'(').map(|len| &rest[..len])
}

#[cfg(test)]
mod tests {
    #[test]
    fn comments_strings_and_numbers_hold_no_words() {
        let text = "a_1/*b*/+0x1f \"c//\" d // e\n#  if f\ng\n#endif\nif é /* h";
        let found =
            Vec::from_iter(super::words(text).map(|(word, is_in_branch)| format!("{word}{}", is_in_branch as u8)));
        assert_eq!(found.join(" "), "a_10 d0 if1 f1 g1 endif0 if0 é0");
    }

    #[test]
    fn no_literal_hides_what_follows_it() {
        let literals =
            [r#"'"'"#, r"'\''", r#""\"/*""#, r#""\é\\""#, "1'000", "R\"x(\n)\" b /*)x\"", "// \\\r\n /*\n", "'\n"];
        for literal in literals {
            let text = format!("{literal} a '\\");
            assert_eq!(Vec::from_iter(super::words(&text)), [("a", false)], "{literal}");
        }
    }
}
