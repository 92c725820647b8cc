//! Queries the sort weight of each character in a collation. The binlog omits the changes made by foreign key actions
//! such as ON DELETE CASCADE, so Afterword works them out itself, and must compare string keys as the server does.

use crate::db::mysql::session::{RowFormat, Session};
use crate::error::Result;
use crate::source::log::protocol::CollationWeights;

/// `collation` must be a name from the catalog. Such a name starts with the name of its character set.
pub async fn weights(session: &mut Session, collation: &str) -> Result<CollationWeights> {
    let charset = collation.split('_').next().unwrap_or_default();
    let digits = Vec::from_iter((0..16).map(|digit| format!("SELECT {digit} AS n"))).join(" UNION ALL ");
    let character = format!("CONVERT(CHAR(n USING utf32) USING {charset}) COLLATE {collation}");
    let query = format!(
        "WITH digits AS ({digits}), bytes AS (SELECT 16 * a.n + b.n AS n FROM digits a, digits b), \
         codes AS (SELECT 256 * a.n + b.n AS n FROM bytes a, bytes b WHERE a.n NOT BETWEEN 216 AND 223) \
         SELECT HEX(n), HEX(WEIGHT_STRING({character})) FROM codes"
    );
    let rows = session.rows(query, RowFormat::TEXTS).await?;
    let weights = rows.iter().filter_map(|row| {
        let character = char::from_u32(u32::from_str_radix(&row[0].as_text()?, 16).ok()?)?;
        Some((character, row[1].as_text()?.into()))
    });
    Ok(weights.collect())
}
