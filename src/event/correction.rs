//! Corrects the payload of an unsent event that shows a change which has been undone since.

use serde_json::value::RawValue;

use crate::value::cipher::is_ciphertext;
use crate::value::json::{self, ObjectWriter};

/// Gives those of the `fields` that the JSON object `row` has their values in the object `restored`. A value stays if
/// the `undone` payloads all have another one, since a later change must then have written it.
pub fn replace_members(row: &mut String, fields: &[String], restored: &str, undone: &[&str]) {
    let (Ok(members), Ok(restored)) = (json::members(row), json::members(restored)) else { return };
    let undone = Vec::from_iter(undone.iter().filter_map(|payload| json::members(payload).ok()).flatten());
    let mut text = String::with_capacity(row.len());
    let mut object = ObjectWriter::open(&mut text);
    for (name, value) in members {
        let mut replacement = restored.iter().find(|(field, _)| *field == name && fields.iter().any(|it| *it == name));
        let mut written = undone.iter().filter(|(field, _)| replacement.is_some() && *field == name).peekable();
        if written.peek().is_some() && written.all(|(_, undone)| differs(undone, value)) {
            replacement = None;
        }
        object.member(&name).push_str(replacement.map_or(value, |(_, value)| value).get());
    }
    object.close();
    *row = text;
}

/// One value can have several spellings, and several ciphertexts.
fn differs(a: &RawValue, b: &RawValue) -> bool {
    let [a, b] = [a, b].map(|raw| serde_json::from_str::<serde_json::Value>(raw.get()).ok());
    a.zip(b).is_some_and(|(a, b)| a != b && !a.as_str().is_some_and(is_ciphertext))
}
