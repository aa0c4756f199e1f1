//! Splits a line into headers, key and value, by the properties of Kafka's line reader.

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use regex::bytes::Regex;

use crate::cli::properties::Properties;
use crate::record::Header;

pub struct Reader {
    parse_key: bool,
    parse_headers: bool,
    /// Whether a missing separator means a missing field, and not an error.
    ignore_error: bool,
    key_separator: Vec<u8>,
    headers_delimiter: Vec<u8>,
    headers_separator: Regex,
    headers_key_separator: Vec<u8>,
    null_marker: Option<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
pub struct Fields<'a> {
    pub headers: Vec<Header<'a>>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

impl Reader {
    pub fn new(mut given: Properties) -> Result<Reader> {
        let headers_separator = given.take_text("headers.separator").unwrap_or(",".into());
        let reader = Reader {
            parse_key: given.take_switch("parse.key")?.unwrap_or(false),
            parse_headers: given.take_switch("parse.headers")?.unwrap_or(false),
            ignore_error: given.take_switch("ignore.error")?.unwrap_or(false),
            key_separator: given.take_bytes("key.separator", "\t"),
            headers_delimiter: given.take_bytes("headers.delimiter", "\t"),
            headers_separator: Regex::new(&headers_separator)
                .context("headers.separator is not a regular expression")?,
            headers_key_separator: given.take_bytes("headers.key.separator", ":"),
            null_marker: given.take_text("null.marker").map(String::into_bytes),
        };
        given.finish();

        let marker = ("null.marker", reader.null_marker.as_deref());
        let delimiter = ("headers.delimiter", Some(&reader.headers_delimiter[..]));
        let separator = ("headers.separator", Some(headers_separator.as_bytes()));
        let colon = ("headers.key.separator", Some(&reader.headers_key_separator[..]));
        let key_separator = ("key.separator", Some(&reader.key_separator[..]));
        let of_headers = [(delimiter, separator), (delimiter, colon), (separator, colon)];
        let of_marker = [key_separator, delimiter, separator, colon].map(|other| (marker, other));
        for (one, other) in of_headers.into_iter().chain(of_marker) {
            ensure!(one.1 != other.1, "{} and {} must differ", one.0, other.0);
        }
        Ok(reader)
    }

    pub fn parse<'a>(&self, mut line: &'a [u8]) -> Result<Fields<'a>> {
        let mut headers = Vec::new();
        if self.parse_headers {
            let list = self.cut(&mut line, &self.headers_delimiter, "headers delimiter")?;
            if let Some(list) = self.unless_null(list) {
                let mut pairs: Vec<_> = self.headers_separator.split(list).collect();
                while pairs.pop_if(|pair| pair.is_empty()).is_some() {}
                headers = pairs.into_iter().map(|pair| self.header(pair)).collect::<Result<_>>()?;
            }
        }
        let key = match self.parse_key {
            true => self.cut(&mut line, &self.key_separator, "key separator")?,
            false => None,
        };
        Ok(Fields { headers, key: self.unless_null(key), value: self.unless_null(Some(line)) })
    }

    fn header<'a>(&self, mut pair: &'a [u8]) -> Result<Header<'a>> {
        let Some(key) = self.cut(&mut pair, &self.headers_key_separator, "header key separator")?
        else {
            return Ok(Header { key: pair, value: None });
        };
        let key = self.unless_null(Some(key)).context("a header's key is the null marker")?;
        Ok(Header { key, value: self.unless_null(Some(pair)) })
    }

    /// Takes from `text` what comes before `separator`, and the separator.
    fn cut<'a>(
        &self,
        text: &mut &'a [u8],
        separator: &[u8],
        name: &str,
    ) -> Result<Option<&'a [u8]>> {
        match memmem::find(text, separator) {
            Some(at) => Ok(text.split_off(..at + separator.len()).map(|field| &field[..at])),
            None if self.ignore_error => Ok(None),
            None => bail!("no {name} \"{}\" found", separator.escape_ascii()),
        }
    }

    fn unless_null<'a>(&self, field: Option<&'a [u8]>) -> Option<&'a [u8]> {
        field.filter(|field| self.null_marker.as_deref() != Some(field))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::flags::key_value;

    fn reader(properties: &str) -> Result<Reader> {
        let pairs: Vec<_> = properties.split(' ').map(|pair| key_value(pair).unwrap()).collect();
        Reader::new(Properties::load(None, &pairs)?)
    }

    #[test]
    fn a_line_has_headers_then_a_key_then_a_value_that_may_hold_separators() {
        let reader = reader("parse.key=true parse.headers=true null.marker=~").unwrap();
        let headers =
            vec![Header { key: b"a", value: Some(b"1:2") }, Header { key: b"b", value: None }];
        let expected = Fields { headers, key: Some(b"k"), value: Some(b"v\tw") };
        assert_eq!(reader.parse(b"a:1:2,b:~,\tk\tv\tw").unwrap(), expected);
        assert_eq!(
            reader.parse(b"~\t~\t~").unwrap(),
            Fields { headers: vec![], key: None, value: None }
        );
        assert!(reader.parse(b"~:1\tk\tv").is_err());
    }

    #[test]
    fn a_missing_separator_is_an_error_unless_errors_are_ignored() {
        let error = reader("parse.key=true").unwrap().parse(b"v").unwrap_err();
        assert_eq!(error.to_string(), "no key separator \"\\t\" found");
        let fields = reader("parse.key=true ignore.error=true").unwrap().parse(b"v").unwrap();
        assert_eq!((fields.key, fields.value), (None, Some(&b"v"[..])));
    }

    #[test]
    fn separators_that_cannot_be_told_apart_are_refused() {
        assert!(reader("headers.separator=:").is_err());
        assert!(reader("key.separator=| null.marker=|").is_err());
    }
}
