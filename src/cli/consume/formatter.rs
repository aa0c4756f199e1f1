//! Prints a record, by the properties of Kafka's default message formatter.

use std::io::Write;

use anyhow::{Result, ensure};

use crate::cli::properties::{NO_JAVA, Properties};
use crate::record::{BatchHeader, NO_TIMESTAMP, Record};

#[derive(Clone, Copy)]
enum Column {
    Timestamp,
    Partition,
    Offset,
    Headers,
    Key,
    Value,
}

/// In the order in which they are printed, each with its property and that property's default.
const COLUMNS: [(Column, &str, bool); 6] = [
    (Column::Timestamp, "print.timestamp", false),
    (Column::Partition, "print.partition", false),
    (Column::Offset, "print.offset", false),
    (Column::Headers, "print.headers", false),
    (Column::Key, "print.key", false),
    (Column::Value, "print.value", true),
];

/// What stands in for one of Kafka's deserializer classes.
#[derive(Clone, Copy)]
enum Decoder {
    Raw,
    Integer { bytes: usize },
}

impl Decoder {
    fn for_class(class: &str) -> Result<Decoder, String> {
        match class.strip_prefix("org.apache.kafka.common.serialization.").unwrap_or(class) {
            "" | "StringDeserializer" | "ByteArrayDeserializer" => Ok(Decoder::Raw),
            "ShortDeserializer" => Ok(Decoder::Integer { bytes: 2 }),
            "IntegerDeserializer" => Ok(Decoder::Integer { bytes: 4 }),
            "LongDeserializer" => Ok(Decoder::Integer { bytes: 8 }),
            _ => Err(format!("{NO_JAVA}, and knows String, ByteArray, Short, Integer and Long")),
        }
    }
}

pub struct Formatter {
    columns: Vec<Column>,
    column_separator: Vec<u8>,
    line_separator: Vec<u8>,
    headers_separator: Vec<u8>,
    null_literal: Vec<u8>,
    key: Decoder,
    value: Decoder,
    headers: Decoder,
}

impl Formatter {
    /// `class` is the name of one of Kafka's formatters, in the package of any release.
    pub fn new(class: Option<&str>, mut given: Properties) -> Result<Formatter> {
        let mut columns = Vec::new();
        for (column, name, default) in COLUMNS {
            columns.extend(given.take_switch(name)?.unwrap_or(default).then_some(column));
        }
        if let Some(class) = class {
            let packages = ["kafka.tools.", "org.apache.kafka.tools.consumer."];
            match packages.iter().find_map(|package| class.strip_prefix(package)) {
                Some("DefaultMessageFormatter") => {}
                Some("NoOpMessageFormatter") => columns.clear(),
                _ => anyhow::bail!("--formatter is {class:?}, but {NO_JAVA}"),
            }
        }
        let mut decoder = |name| -> Result<Decoder> {
            Ok(given.take_with(name, Decoder::for_class)?.unwrap_or(Decoder::Raw))
        };
        let formatter = Formatter {
            columns,
            key: decoder("key.deserializer")?,
            value: decoder("value.deserializer")?,
            headers: decoder("headers.deserializer")?,
            column_separator: given.take_bytes("key.separator", "\t"),
            line_separator: given.take_bytes("line.separator", "\n"),
            headers_separator: given.take_bytes("headers.separator", ","),
            null_literal: given.take_bytes("null.literal", "null"),
        };
        given.finish();
        Ok(formatter)
    }

    /// Appends a line to `out`, or on an error the start of one.
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        partition: i32,
        batch: &BatchHeader,
        record: &Record<'_>,
    ) -> Result<()> {
        for (place, column) in self.columns.iter().enumerate() {
            match column {
                Column::Timestamp if record.timestamp == NO_TIMESTAMP => {
                    write!(out, "NO_TIMESTAMP")?
                }
                Column::Timestamp => {
                    write!(out, "{}:{}", batch.timestamp_type(), record.timestamp)?
                }
                Column::Partition => write!(out, "Partition:{partition}")?,
                Column::Offset => write!(out, "Offset:{}", record.offset)?,
                Column::Headers => self.write_headers(out, record)?,
                Column::Key => self.write_field(out, self.key, record.key)?,
                Column::Value => self.write_field(out, self.value, record.value)?,
            }
            let is_last = place + 1 == self.columns.len();
            out.extend_from_slice(if is_last {
                &self.line_separator
            } else {
                &self.column_separator
            });
        }
        Ok(())
    }

    fn write_headers(&self, out: &mut Vec<u8>, record: &Record<'_>) -> Result<()> {
        let mut headers = record.headers().peekable();
        if headers.peek().is_none() {
            out.extend_from_slice(b"NO_HEADERS");
        }
        while let Some(header) = headers.next() {
            out.extend_from_slice(header.key);
            out.push(b':');
            self.write_field(out, self.headers, header.value)?;
            if headers.peek().is_some() {
                out.extend_from_slice(&self.headers_separator);
            }
        }
        Ok(())
    }

    fn write_field(&self, out: &mut Vec<u8>, decoder: Decoder, field: Option<&[u8]>) -> Result<()> {
        match (field, decoder) {
            (None, _) => out.extend_from_slice(&self.null_literal),
            (Some(field), Decoder::Raw) => out.extend_from_slice(field),
            (Some(mut field), Decoder::Integer { bytes }) => {
                ensure!(
                    field.len() == bytes,
                    "expected a number of {bytes} bytes, not {}",
                    field.len()
                );
                write!(out, "{}", bytes::Buf::get_int(&mut field, bytes))?;
            }
        }
        Ok(())
    }
}
