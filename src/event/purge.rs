//! Decides which rows a `purge` event removes. Like a consumer, it uses only the event's payload.

use std::cmp::Ordering;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::value::{json, temporal};

type Cells = Vec<Box<RawValue>>;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct PurgeBounds {
    bounds: Vec<Bound>,
}

#[derive(Clone, Debug, Deserialize)]
struct Bound {
    columns: Vec<String>,
    from: Option<Cells>,
    to: Option<Cells>,
    #[serde(rename = "in")]
    list: Option<Vec<Cells>>,
}

impl PurgeBounds {
    /// Parses the payload of a `purge`. An invalid payload yields no bounds, so that no row is excluded.
    pub fn from_payload(payload: &str) -> Self {
        serde_json::from_str(payload).unwrap_or_default()
    }

    /// Returns whether the row with this payload is certain to lie outside the bounds.
    pub fn excludes(&self, payload: &str) -> bool {
        let members = json::members(payload).unwrap_or_default();
        let cell = |column: &String| members.iter().find(|(name, _)| name == column).map(|(_, raw)| raw.get());
        let excludes = |bound: &Bound| {
            let Some(row) = bound.columns.iter().map(cell).collect::<Option<Vec<_>>>() else { return false };
            let compare_to = |limit: &Option<Cells>| compare_rows(&row, limit.as_ref()?);
            let differs_from = |listed: &Cells| row.iter().zip(listed).any(|(a, b)| certainly_differ(a, b.get()));
            compare_to(&bound.from).is_some_and(Ordering::is_lt)
                || compare_to(&bound.to).is_some_and(Ordering::is_ge)
                || bound.list.as_ref().is_some_and(|list| list.iter().all(differs_from))
        };
        self.bounds.iter().any(excludes)
    }
}

/// Compares lexicographically, over only as many columns as `limit` has. Returns `None` if the order is unknown.
fn compare_rows(row: &[&str], limit: &Cells) -> Option<Ordering> {
    let mut orderings = row.iter().zip(limit).map(|(a, b)| compare(a, b.get()));
    orderings.find(|ordering| *ordering != Some(Ordering::Equal)).unwrap_or(Some(Ordering::Equal))
}

fn certainly_differ(a: &str, b: &str) -> bool {
    if a.starts_with('"') {
        json::scalar_text(a) != json::scalar_text(b)
    } else {
        compare(a, b).map_or([a, b].iter().all(|it| it.parse::<bool>().is_ok()), Ordering::is_ne) && a != b
    }
}

/// Compares numbers, dates or timestamps. Returns `None` for other types, and for decimals that are equal as floats.
fn compare(a: &str, b: &str) -> Option<Ordering> {
    if a == b {
        return Some(Ordering::Equal);
    }
    let exact = |cell: &str| cell.parse::<i128>().ok().or_else(|| temporal::unix_micros(&json::scalar_text(cell)?));
    if let Some((a, b)) = exact(a).zip(exact(b)) {
        return Some(a.cmp(&b));
    }
    a.parse::<f64>().ok()?.partial_cmp(&b.parse().ok()?).filter(|ordering| ordering.is_ne())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_excluded_only_where_that_is_certain() {
        let bounds = PurgeBounds::from_payload(
            r#"{"partition": "p", "bounds": [{"columns": ["day", "n"], "from": ["2024-01-01", 9], "to": ["2025-01-01"]},
                {"columns": ["org"], "in": [["a"], ["b"]]}]}"#,
        );
        let excludes = |day, n, org| bounds.excludes(&format!(r#"{{"day": "{day}", "n": {n}, "org": "{org}"}}"#));
        assert!(
            excludes("2024-01-01", "8.5", "a") && excludes("2025-01-01", "0", "a") && excludes("2024-06-01", "0", "c")
        );
        assert!(
            !excludes("2024-01-01", "9", "b")
                && !excludes("2024-01-01", "10", "a")
                && !excludes("2024-12-31", "0", "a")
        );
        assert!(
            !excludes("infinity", "0", "a")
                && !bounds.excludes("{}")
                && !PurgeBounds::from_payload("null").excludes("{}")
        );
    }
}
