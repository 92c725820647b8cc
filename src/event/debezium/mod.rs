//! Events as Debezium's JSON converter writes them without schemas, and as its outbox router does.

mod values;

use std::fmt::Write;

use jiff::Timestamp;

use super::{Content, Event, EventSchema, Logged, READ, SchemaField, TRUNCATE};
use crate::value::json::{self, ObjectWriter, write_string};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Debezium {
    pub spells_decimals: bool,
    pub expands_payload: bool,
}

/// A compensation is the change that its undo made, which for a row that is gone is that of undoing an insert.
fn op(event: &Event) -> &'static str {
    match (&*event.op, event.compensates.as_ref().map(|it| if it.is_gone { "insert" } else { &*it.op })) {
        ("insert", _) | (_, Some("delete")) => "c",
        ("delete", _) | (_, Some("insert")) => "d",
        (READ, _) => "r",
        (TRUNCATE, _) => "t",
        _ => "u",
    }
}

impl Debezium {
    pub(super) fn write(self, event: &Event, out: &mut String) {
        match event.relayed.as_ref().map(|relayed| relayed.content) {
            Some(Content::Json) if !self.expands_payload => write_string(out, &event.payload),
            Some(_) => out.push_str(&event.payload),
            None => self.write_change(event, out),
        }
    }

    fn write_change(self, event: &Event, out: &mut String) {
        let op = op(event);
        let mut object = ObjectWriter::open(out);
        let (before, missing, [nulls, nulls_before]) = match event.extras() {
            Some(it) => (it.before.as_deref(), &it.missing[..], it.json_nulls.each_ref().map(|nulls| &nulls[..])),
            None => (None, &[][..], [&[][..]; 2]),
        };
        let row = Row { json: &event.payload, missing, json_nulls: nulls, is_deleted: op == "d" };
        let before = before.map(|json| Row { json, missing: &[], json_nulls: nulls_before, is_deleted: false });
        let rows = if row.is_deleted { [Some(row), None] } else { [before, Some(row)] };
        for (name, row) in ["before", "after"].into_iter().zip(rows) {
            match row {
                Some(row) => self.write_row(event.shape.as_deref(), &row, object.member(name)),
                None => object.member(name).push_str("null"),
            }
        }
        write_source(event, object.member("source"));
        object.member("transaction").push_str("null");
        object.string("op", op);
        write_times(&mut object, Timestamp::now());
        object.close();
    }

    fn write_row(self, shape: Option<&EventSchema>, row: &Row, out: &mut String) {
        let (Some(shape), Ok(members)) = (shape, json::members(row.json)) else { return out.push_str(row.json) };
        let mut members: std::collections::BTreeMap<_, _> = members.into_iter().collect();
        let mut object = ObjectWriter::open(out);
        for SchemaField(name, encoding) in &shape.fields {
            match members.remove(&**name) {
                Some(_) if row.json_nulls.contains(name) => object.string(name, "null"),
                Some(raw) => self.write_value(encoding, raw.get(), object.member(name)),
                None if !row.missing.contains(name) => {}
                None if row.is_deleted => object.member(name).push_str("null"),
                None => values::write_placeholder(encoding, object.member(name)),
            }
        }
        members.into_iter().for_each(|(name, raw)| object.member(&name).push_str(raw.get()));
        object.close();
    }

    /// The bytes by which Kafka picks the partition.
    pub fn key(self, event: &Event) -> Option<String> {
        match &event.relayed {
            Some(relayed) => Some(as_java_writes(&relayed.key)).filter(|key| key != "null"),
            None if op(event) == "t" => None,
            None => self
                .key_in(event, &event.payload)
                .or_else(|| Some(serde_json::Value::from(&*event.aggregate).to_string())),
        }
    }

    fn key_in(self, event: &Event, row: &str) -> Option<String> {
        let shape = event.shape.as_ref()?;
        let members = json::members(row).ok()?;
        let mut key = String::new();
        let mut object = ObjectWriter::open(&mut key);
        for &position in &shape.key {
            let SchemaField(name, encoding) = shape.fields.get(position)?;
            let (_, raw) = members.iter().find(|(member, _)| member == name)?;
            self.write_value(encoding, raw.get(), object.member(name));
        }
        object.close();
        Some(as_java_writes(&key))
    }

    pub fn header(self, event: &Event) -> Option<(&'static str, String)> {
        if let Some(relayed) = &event.relayed {
            return Some(("id", relayed.id.clone()));
        }
        let other = self.key_in(event, event.extras()?.other_key.as_ref()?)?;
        Some((if op(event) == "d" { "__debezium.newkey" } else { "__debezium.oldkey" }, other))
    }

    pub fn needs_tombstone(event: &Event) -> bool {
        event.relayed.is_none() && op(event) == "d"
    }
}

struct Row<'a> {
    json: &'a str,
    missing: &'a [String],
    json_nulls: &'a [String],
    is_deleted: bool,
}

fn write_times(object: &mut ObjectWriter, time: Timestamp) {
    _ = write!(object.member("ts_ms"), "{}", time.as_millisecond());
    _ = write!(object.member("ts_us"), "{}", time.as_microsecond());
    _ = write!(object.member("ts_ns"), "{}", time.as_nanosecond());
}

fn write_source(event: &Event, out: &mut String) {
    let (schema, table) = event.aggregate.split_once('.').unwrap_or(("", &event.aggregate));
    let unknown = EventSchema { schema: schema.into(), table: table.into(), ..EventSchema::default() };
    let shape = event.shape.as_deref().unwrap_or(&unknown);
    let logged = event.logged.as_ref();
    let mut object = ObjectWriter::open(out);
    object.string("version", env!("CARGO_PKG_VERSION"));
    object.string("connector", &shape.engine);
    object.string("name", &shape.prefix);
    write_times(&mut object, event.time.as_ref().and_then(|time| time.parse().ok()).unwrap_or_default());
    object.string("snapshot", if *event.op == *READ { "true" } else { "false" });
    if shape.engine == "mysql" {
        write_place_in_binlog(shape, logged, &mut object)
    } else {
        write_place_in_wal(shape, logged, &mut object)
    }
    object.close();
}

fn write_place_in_binlog(shape: &EventSchema, logged: Option<&Logged>, object: &mut ObjectWriter) {
    let at = logged.and_then(|it| it.coordinates.as_deref());
    object.string("db", &shape.schema);
    object.string("table", &shape.table);
    _ = write!(object.member("server_id"), "{}", at.map_or(0, |at| at.server_id));
    object.member("gtid").push_str(&serde_json::Value::from(at.and_then(|at| at.gtid.as_deref())).to_string());
    object.string("file", at.map_or("", |at| &at.file));
    _ = write!(object.member("pos"), "{}", at.map_or(0, |at| at.offset));
    // It rises within the transaction. Each change has two places, for the two events of a change of key.
    _ = write!(object.member("row"), "{}", logged.filter(|it| !it.is_snapshot).map_or(0, |it| it.position.place / 2));
    ["sequence", "thread", "query"].into_iter().for_each(|name| object.member(name).push_str("null"));
}

fn write_place_in_wal(shape: &EventSchema, logged: Option<&Logged>, object: &mut ObjectWriter) {
    object.string("db", &shape.database);
    object.string("schema", &shape.schema);
    object.string("table", &shape.table);
    let sequence = logged.map(|it| format!(r#""[\"{}\",\"{}\"]""#, it.position.lsn.0, it.written_at.0));
    let numbers =
        [logged.and_then(|it| it.txid), logged.map(|it| it.written_at.0)].map(|it| it.map(|it| it.to_string()));
    let values = [sequence].into_iter().chain(numbers).chain(std::iter::repeat(None));
    for (name, value) in ["sequence", "txId", "lsn", "xmin", "origin", "origin_lsn"].into_iter().zip(values) {
        object.member(name).push_str(value.as_deref().unwrap_or("null"));
    }
}

/// Java's JSON escapes what lies beyond 16 bits, and writes every escape in capitals.
fn as_java_writes(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    let mut characters = json.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                out.extend(['\\'].into_iter().chain(characters.next()));
                if out.ends_with('u') {
                    out.extend(characters.by_ref().take(4).map(|digit| digit.to_ascii_uppercase()));
                }
            }
            '\u{10000}'.. => {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04X}"))
            }
            _ => out.push(character),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Encoding;

    #[test]
    fn keys_are_escaped_as_java_does() {
        assert_eq!(as_java_writes(r#"{"k":"é🚀\u001f\\uabcd\n"}"#), r#"{"k":"é\uD83D\uDE80\u001F\\uabcd\n"}"#);
    }

    #[test]
    fn values_at_the_edges_are_encoded_or_left_true() {
        for (encoding, json, expected) in [
            (Encoding::Decimal(Some(2)), "1.28", r#""AIA=""#),
            (Encoding::Decimal(Some(-2)), "1200", r#""DA==""#),
            (Encoding::Decimal(Some(1)), "1.25", "1.25"),
            (Encoding::Decimal(None), "1e2", r#"{"scale":0,"value":"ZA=="}"#),
            (Encoding::Decimal(None), r#""NaN""#, r#""NaN""#),
            (Encoding::Date, r#""0001-12-31 BC""#, "-719163"),
            (Encoding::Date, r#""10000-01-01""#, "2932897"),
            (Encoding::Time(1000), r#""00:00:01.5""#, "1500"),
            (Encoding::Interval, r#""-1 days +02:00:00""#, "-79200000000"),
            (Encoding::Interval, r#""P1D""#, r#""P1D""#),
            (Encoding::Bits, r#""101000000011""#, r#""Awo=""#),
            (Encoding::Array(Box::new(Encoding::Date)), r#"[["1970-01-02",null]]"#, "[[1,null]]"),
        ] {
            let mut out = String::new();
            Debezium { spells_decimals: false, expands_payload: false }.write_value(&encoding, json, &mut out);
            assert_eq!(out, expected, "{json}");
        }
    }
}
