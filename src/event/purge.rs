//! Which rows a `purge` event removes, judged from its payload as a consumer would.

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
    /// Bounds that cannot be read exclude no row.
    pub fn of(payload: &str) -> Self {
        serde_json::from_str(payload).unwrap_or_default()
    }

    /// Whether the row with this payload is known to lie outside them.
    pub fn excludes(&self, payload: &str) -> bool {
        let members = json::members(payload).unwrap_or_default();
        let cell = |column: &String| members.iter().find(|(name, _)| name == column).map(|(_, raw)| raw.get());
        let excludes = |bound: &Bound| {
            let Some(row) = bound.columns.iter().map(cell).collect::<Option<Vec<_>>>() else { return false };
            let against = |end: &Option<Cells>| compare_rows(&row, end.as_ref()?);
            let is_other = |listed: &Cells| row.iter().zip(listed).any(|(one, other)| differ(one, other.get()));
            against(&bound.from).is_some_and(Ordering::is_lt)
                || against(&bound.to).is_some_and(Ordering::is_ge)
                || bound.list.as_ref().is_some_and(|list| list.iter().all(is_other))
        };
        self.bounds.iter().any(excludes)
    }
}

/// By as many cells as `end` has.
fn compare_rows(row: &[&str], end: &Cells) -> Option<Ordering> {
    let mut orders = row.iter().zip(end).map(|(one, other)| compare(one, other.get()));
    orders.find(|order| *order != Some(Ordering::Equal)).unwrap_or(Some(Ordering::Equal))
}

fn differ(one: &str, other: &str) -> bool {
    if one.starts_with('"') {
        json::scalar_text(one) != json::scalar_text(other)
    } else {
        compare(one, other).map_or([one, other].iter().all(|it| it.parse::<bool>().is_ok()), Ordering::is_ne)
            && one != other
    }
}

/// Of two numbers, dates or timestamps. `None` for others, and for decimals that a float cannot tell apart.
fn compare(one: &str, other: &str) -> Option<Ordering> {
    if one == other {
        return Some(Ordering::Equal);
    }
    let exact = |cell: &str| cell.parse::<i128>().ok().or_else(|| temporal::micros(&json::scalar_text(cell)?));
    if let Some((one, other)) = exact(one).zip(exact(other)) {
        return Some(one.cmp(&other));
    }
    one.parse::<f64>().ok()?.partial_cmp(&other.parse().ok()?).filter(|order| order.is_ne())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_excluded_only_where_that_is_certain() {
        let bounds = PurgeBounds::of(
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
        assert!(!excludes("infinity", "0", "a") && !bounds.excludes("{}") && !PurgeBounds::of("null").excludes("{}"));
    }
}
