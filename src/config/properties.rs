//! Reads Java properties files: the broker's, and those of the client commands.

use std::fs;
use std::path::Path;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};

use super::ConfigError;

/// Returns the keys and values of a UTF-8 file in their order, repeated keys included.
pub fn read(path: &Path) -> Result<Vec<(String, String)>, ConfigError> {
    let failed = |problem| ConfigError(format!("{}: {problem}", path.display()));
    let bytes = fs::read(path).map_err(|error| failed(format!("cannot be read: {error}")))?;
    parse(&UTF_8.decode(&bytes).0).map_err(failed)
}

fn parse(text: &str) -> Result<Vec<(String, String)>, String> {
    // Java skips comments, but the parser would stumble over a `C:\users` in one.
    let is_comment = |number: usize| {
        let line = text.lines().nth(number.saturating_sub(1));
        line.is_some_and(|line| line.trim_start().starts_with(['#', '!']))
    };
    let mut pairs = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        let line = match line {
            Ok(line) => line,
            Err(error) if error.line_number().is_some_and(is_comment) => continue,
            Err(error) => return Err(format!("{error}; write a backslash as \\\\")),
        };
        let number = line.line_number();
        if let LineContent::KVPair(key, value) = line.consume_content() {
            if [&key, &value].iter().any(|text| text.contains([char::REPLACEMENT_CHARACTER, '\0']))
            {
                return Err(format!("line {number} is not UTF-8 text; save the file as UTF-8"));
            }
            pairs.push((key, value));
        }
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separators_continuations_and_escapes_follow_java() {
        let pairs = parse("# C:\\users\n! note\na = 1\r\nb:x,\\\n  y\nc \\u00e9数\nd\n").unwrap();
        let expected = [("a", "1"), ("b", "x,y"), ("c", "é数"), ("d", "")];
        assert_eq!(pairs, expected.map(|(key, value)| (key.to_owned(), value.to_owned())));
    }

    #[test]
    fn another_encoding_matters_only_outside_comment_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"\xef\xbb\xbfa=1\n# caf\xe9\n").unwrap();
        assert_eq!(read(file.path()).unwrap(), [("a".to_owned(), "1".to_owned())]);
        fs::write(&file, b"a=1\nlog.dirs=caf\xe9\n").unwrap();
        assert!(read(file.path()).unwrap_err().to_string().contains("line 2 is not UTF-8"));
    }
}
