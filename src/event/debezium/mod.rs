//! Debezium's format. Changes follow its JSON converter without schemas, and relayed events follow its outbox router.

mod values;

use std::fmt::Write;

use jiff::Timestamp;

use super::{Event, EventOp, EventSchema, LogDetails, PayloadKind, SchemaField};
use crate::value::json::{self, ObjectWriter, write_string};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Debezium {
    pub string_decimals: bool,
    pub expands_payload: bool,
}

/// Returns Debezium's `op`. A compensation is reported as the change that the undo made, such as `d` for an insert.
fn op_code(event: &Event) -> &'static str {
    match (&event.op, event.undone_op()) {
        (EventOp::Insert, _) | (_, Some("delete")) => "c",
        (EventOp::Delete, _) | (_, Some("insert")) => "d",
        (EventOp::Read, _) => "r",
        (EventOp::Truncate, _) => "t",
        _ => "u",
    }
}

impl Debezium {
    pub(super) fn write(self, event: &Event, out: &mut String) {
        match event.relayed.as_ref().map(|relayed| relayed.content) {
            Some(PayloadKind::Json) if !self.expands_payload => write_string(out, &event.payload),
            Some(_) => out.push_str(&event.payload),
            None => self.write_change(event, out),
        }
    }

    fn write_change(self, event: &Event, out: &mut String) {
        let op = op_code(event);
        let mut object = ObjectWriter::open(out);
        let (before, missing, [nulls, nulls_before]) = match event.extras() {
            Some(it) => (it.before.as_deref(), &it.missing[..], it.json_nulls.each_ref().map(|nulls| &nulls[..])),
            None => (None, &[][..], [&[][..]; 2]),
        };
        let row = RowImage { json: &event.payload, missing, json_nulls: nulls, is_deleted: op == "d" };
        let before = before.map(|json| RowImage { json, missing: &[], json_nulls: nulls_before, is_deleted: false });
        let rows = if row.is_deleted { [Some(row), None] } else { [before, Some(row)] };
        for (name, row) in ["before", "after"].into_iter().zip(rows) {
            match row {
                Some(row) => self.write_row(event.schema.as_deref(), &row, object.member(name)),
                None => object.member(name).push_str("null"),
            }
        }
        write_source(event, object.member("source"));
        object.member("transaction").push_str("null");
        object.string("op", op);
        write_times(&mut object, Timestamp::now());
        object.close();
    }

    fn write_row(self, schema: Option<&EventSchema>, row: &RowImage, out: &mut String) {
        let (Some(schema), Ok(members)) = (schema, json::members(row.json)) else { return out.push_str(row.json) };
        let mut members: std::collections::BTreeMap<_, _> = members.into_iter().collect();
        let mut object = ObjectWriter::open(out);
        for SchemaField(name, encoding) in &schema.fields {
            match members.remove(&**name) {
                Some(_) if row.json_nulls.contains(name) => object.string(name, "null"),
                Some(raw) => self.write_value(encoding, raw.get(), object.member(name)),
                None if !row.missing.contains(name) => {}
                None if row.is_deleted => object.member(name).push_str("null"),
                None => values::write_placeholder(encoding, object.member(name)),
            }
        }
        for (name, raw) in members {
            object.member(&name).push_str(raw.get());
        }
        object.close();
    }

    /// Returns the message key, from which Kafka chooses the partition. `None` for a truncate or a null relay key.
    pub fn key(self, event: &Event) -> Option<String> {
        match &event.relayed {
            Some(relayed) => Some(escape_like_java(&relayed.key)).filter(|key| key != "null"),
            None if op_code(event) == "t" => None,
            None => self
                .key_from_row(event, &event.payload)
                .or_else(|| Some(serde_json::Value::from(&*event.aggregate).to_string())),
        }
    }

    fn key_from_row(self, event: &Event, row: &str) -> Option<String> {
        let schema = event.schema.as_ref()?;
        let members = json::members(row).ok()?;
        let mut key = String::new();
        let mut object = ObjectWriter::open(&mut key);
        for &position in &schema.key {
            let SchemaField(name, encoding) = schema.fields.get(position)?;
            let (_, raw) = members.iter().find(|(member, _)| member == name)?;
            self.write_value(encoding, raw.get(), object.member(name));
        }
        object.close();
        Some(escape_like_java(&key))
    }

    pub fn header(self, event: &Event) -> Option<(&'static str, String)> {
        if let Some(relayed) = &event.relayed {
            return Some(("id", relayed.id.clone()));
        }
        let other_key = self.key_from_row(event, event.extras()?.other_key.as_ref()?)?;
        Some((if op_code(event) == "d" { "__debezium.newkey" } else { "__debezium.oldkey" }, other_key))
    }

    pub fn needs_tombstone(event: &Event) -> bool {
        event.relayed.is_none() && op_code(event) == "d"
    }
}

struct RowImage<'a> {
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
    let (schema_name, table) = event.aggregate.split_once('.').unwrap_or(("", &event.aggregate));
    let fallback = EventSchema { schema: schema_name.into(), table: table.into(), ..EventSchema::default() };
    let schema = event.schema.as_deref().unwrap_or(&fallback);
    let logged = event.logged.as_ref();
    let mut object = ObjectWriter::open(out);
    object.string("version", env!("CARGO_PKG_VERSION"));
    object.string("connector", &schema.engine);
    object.string("name", &schema.prefix);
    write_times(&mut object, event.time.as_ref().and_then(|time| time.parse().ok()).unwrap_or_default());
    object.string("snapshot", if event.op == EventOp::Read { "true" } else { "false" });
    if schema.engine == "mysql" {
        write_binlog_source(schema, logged, &mut object)
    } else {
        write_wal_source(schema, logged, &mut object)
    }
    object.close();
}

fn write_binlog_source(schema: &EventSchema, logged: Option<&LogDetails>, object: &mut ObjectWriter) {
    let start = logged.and_then(|it| it.coordinates.as_deref());
    object.string("db", &schema.schema);
    object.string("table", &schema.table);
    _ = write!(object.member("server_id"), "{}", start.map_or(0, |it| it.server_id));
    object.member("gtid").push_str(&serde_json::Value::from(start.and_then(|it| it.gtid.as_deref())).to_string());
    object.string("file", start.map_or("", |it| &it.file));
    _ = write!(object.member("pos"), "{}", start.map_or(0, |it| it.offset));
    // `row` increases within the transaction. Each change takes two ordinals, because a key change emits two events.
    _ = write!(object.member("row"), "{}", logged.filter(|it| !it.is_snapshot).map_or(0, |it| it.position.ordinal / 2));
    for name in ["sequence", "thread", "query"] {
        object.member(name).push_str("null");
    }
}

fn write_wal_source(schema: &EventSchema, logged: Option<&LogDetails>, object: &mut ObjectWriter) {
    object.string("db", &schema.database);
    object.string("schema", &schema.schema);
    object.string("table", &schema.table);
    let sequence = logged.map(|it| format!(r#""[\"{}\",\"{}\"]""#, it.position.lsn.0, it.written_at.0));
    let txid = logged.and_then(|it| it.txid).map(|txid| txid.to_string());
    let lsn = logged.map(|it| it.written_at.0.to_string());
    let values = [sequence, txid, lsn, None, None, None];
    for (name, value) in ["sequence", "txId", "lsn", "xmin", "origin", "origin_lsn"].into_iter().zip(values) {
        object.member(name).push_str(value.as_deref().unwrap_or("null"));
    }
}

/// Escapes JSON as Debezium's Java does: characters above U+FFFF become surrogate pairs, and hex is in upper case.
fn escape_like_java(json: &str) -> String {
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
                for unit in character.encode_utf16(&mut [0; 2]) {
                    _ = write!(out, "\\u{unit:04X}");
                }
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
        assert_eq!(escape_like_java(r#"{"k":"é🚀\u001f\\uabcd\n"}"#), r#"{"k":"é\uD83D\uDE80\u001F\\uabcd\n"}"#);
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
            Debezium { string_decimals: false, expands_payload: false }.write_value(&encoding, json, &mut out);
            assert_eq!(out, expected, "{json}");
        }
    }
}
