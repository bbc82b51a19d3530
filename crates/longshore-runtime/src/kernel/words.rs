//! The names in a source, found without parsing it.

/// Each name outside comments and strings, and whether it stands in a branch of an `#if`.
pub(super) fn words(text: &str) -> impl Iterator<Item = (&str, bool)> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let (mut rest, mut depth, mut after_hash) = (text, 0u32, false);
    std::iter::from_fn(move || {
        loop {
            let first = rest.chars().next()?;
            let through =
                |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
            let len = match first {
                '/' if rest.starts_with("//") => through("\n", 2),
                '/' if rest.starts_with("/*") => through("*/", 2),
                // Ending with the line, a quote that is misread hides little.
                '"' => rest[1..].find(['"', '\n']).map_or(rest.len(), |at| at + 2),
                _ if is_in_word(first) => rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()),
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
            if is_in_word(first) && !first.is_numeric() {
                return Some((token, depth > 0));
            }
        }
    })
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
}
