//! Tests the generated T-SQL against golden files, without a server. `UPDATE_EXPECT=1 cargo test --lib` rewrites them.

use expect_test::expect_file;

use super::input::Param;
use super::listing::Listing;
use super::write::Writer;
use super::{SqlServer, catalog};
use crate::db::sql::{Dialect, Query, select};
use crate::db::{Comparison, Filter, Lock, Matching, Page, RowSource, Select, Sort, Write};
use crate::event::Op;
use crate::model::catalog::{Catalog, Column, RowOrigin, Table};
use crate::value::{Kind, Row, Value};

/// Parses rows separated by semicolons or line breaks, with cells separated by `|`.
fn rows(text: &str) -> Vec<Row> {
    let cell = |cell: &str| match cell.parse() {
        Ok(number) => Value::Int(number),
        Err(_) if cell.is_empty() => Value::Null,
        Err(_) => Value::text(cell),
    };
    text.split([';', '\n']).map(|row| row.trim().split('|').map(cell).collect()).collect()
}

/// Returns a sample catalog, built from rows as Microsoft's catalog views would list them.
pub fn shop() -> Catalog {
    catalog::build(&Listing {
        database: rows("shop|dbo|1|0"),
        schemas: rows("dbo"),
        tables: rows("1|dbo|Orders|0|1|1|1|1; 2|dbo|Lines|0|1|1|1|1; 3|dbo|__outbox|0|1|1|1|1"),
        types: rows(
            "36|uniqueidentifier|36|0; 42|datetime2|42|0; 56|int|56|0; 61|datetime|61|0; 104|bit|104|0; 106|decimal|106|0
             127|bigint|127|0; 165|varbinary|165|0; 167|varchar|167|0; 189|timestamp|189|0; 231|nvarchar|231|0; 257|Code|167|1",
        ),
        columns: rows(
            "1|1|Id|56|4|0||0|1|0|0|0|0|; 1|2|Code|257|9|0|SQL_Latin1_General_CP1_CI_AS|1|0|0|0|0|0|
             1|3|Total|106|17|2||1|0|0|0|0|0|; 1|4|Placed|61|8|3||1|0|0|0|0|0|; 1|5|Stamp|189|8|0||0|0|0|0|0|0|
             1|6|Card|231|40|0|Latin1_General_CI_AS|1|0|0|0|0|1|; 1|7|Extra|231|-1|0|Latin1_General_CI_AS|1|0|0|0|0|0|
             2|1|Id|36|16|0||0|0|0|0|7|0|; 2|2|OrderId|56|4|0||0|0|0|0|0|0|; 2|3|Raw|165|9|0||1|0|0|0|0|0|
             2|4|Place|127|8|0||0|0|0|0|8|0|
             3|1|id|127|8|0||0|1|0|0|0|0|; 3|2|aggregate|231|512|0|Latin1_General_BIN2|0|0|0|0|0|0|
             3|3|op|231|32|0|Latin1_General_BIN2|0|0|0|0|0|0|; 3|4|payload|231|-1|0|Latin1_General_BIN2|0|0|0|0|0|0|
             3|5|tenant|231|256|0|Latin1_General_BIN2|1|0|0|0|0|0|; 3|6|created_at|42|8|6||0|0|0|0|9|0|
             3|7|dispatched_at|42|8|6||1|0|0|0|0|0|; 3|8|attempts|56|4|0||0|0|0|0|10|0|; 3|9|dead|104|1|0||0|0|0|0|11|0|
             3|10|afterword_details|231|-1|0|Latin1_General_BIN2|1|0|0|0|0|0|",
        ),
        defaults: rows("2|1|(newid()); 2|4|(NEXT VALUE FOR [dbo].[places])"),
        checks: rows("1|7|(isjson([Extra])=(1))"),
        indexes: rows("1|1|PK_Orders|1|1||0; 2|1|PK_Lines|1|1||0; 3|1|PK_outbox|1|1||0; 3|2|pending|0|0|([dispatched_at] IS NULL)|0"),
        index_columns: rows("1|1|1|1; 2|1|1|1; 3|1|1|1; 3|2|9|0; 3|2|1|1"),
        foreign_keys: rows("2|20|1|1|0"),
        key_columns: rows("20|2|1"),
        triggers: rows("2|INSERT|0"),
        ..Listing::default()
    })
}

pub fn script(queries: impl IntoIterator<Item = Query<SqlServer>>) -> String {
    let bound = |(param, number): (&Param, usize)| format!("-- @P{number}: {:.300}\n", format!("{param:?}"));
    let shown =
        |query: Query<_>| format!("{}\n{}\n", query.text, String::from_iter(query.params.iter().zip(1..).map(bound)));
    queries.into_iter().map(shown).collect()
}

#[test]
fn the_catalog_is_read_in_microsofts_terms() {
    let Catalog { tables, .. } = shop();
    let [id, code, _, _, stamp, card, extra] = &tables[0].columns[..] else { panic!("not seven columns") };
    assert!(id.is_serial && !id.is_writable && !id.is_computed);
    assert!(stamp.kind == Kind::Bytes && stamp.changes_on_write && !stamp.is_writable);
    assert!(code.sql_type == "varchar" && !card.is_readable && extra.kind == Kind::Json);
    assert_eq!(Vec::from_iter(tables[1].columns.iter().map(|it| it.is_serial)), [false, false, false, true]);
    assert!(
        tables[1].foreign_keys[0].columns == [1] && tables[1].has_trigger(Op::Insert) && !tables[1].intercepts_inserts
    );
    assert!(tables[2].key == [0] && tables[2].indexes[0].predicate.contains("dispatched_at"));
}

#[test]
fn a_ledgers_history_and_view_are_left_out_and_views_have_their_sources() {
    let listing = |sees_all: u8| Listing {
        database: rows(&format!("shop|dbo|{sees_all}|0")),
        schemas: rows("dbo"),
        tables: rows(
            "1|dbo|Past|0|0|0|0|0; 2|dbo|Pay|0|1|1|1|1; 3|dbo|Pay_Ledger|1|1|1|1|1
             4|dbo|v4|1|1|1|1|1; 5|dbo|v5|1|1|1|1|1; 6|dbo|v6|1|1|1|1|1; 7|dbo|v7|1|1|1|1|1; 8|dbo|v8|1|1|1|1|1",
        ),
        types: rows("56|int|56|0"),
        columns: rows("1|1|Id|56|4|0||0|0|0|0|0|0|; 2|1|Id|56|4|0||0|0|0|0|0|0|"),
        ledger_copies: rows("1; 3"),
        views: rows(
            "4|SELECT dbo.Pay.Id FROM [dbo].[pay]; 5|SELECT * FROM Past; 6|SELECT dbo.Best()
             7|SELECT * FROM [other] . dbo.t; 8|",
        ),
        readable_objects: rows("1|Past; 2|Pay; 3|Pay_Ledger; 9|Best"),
        ..Listing::default()
    };
    let Catalog { tables, .. } = catalog::build(&listing(1));
    assert_eq!(Vec::from_iter(tables.iter().map(|table| &*table.name)), ["Pay", "v4", "v5", "v6", "v7", "v8"]);
    assert!(tables[0].columns[0].is_readable && tables[1].row_origin == RowOrigin::Tables(vec![0]));
    assert!(tables[2..].iter().all(|view| view.row_origin == RowOrigin::Unknown));
    assert!(catalog::build(&listing(0)).tables[1].row_origin == RowOrigin::Unknown);
}

#[test]
fn reads_match_golden_file() {
    let tables = shop().tables;
    let keys = rows("1; 2");
    let filter = &Filter::All(vec![
        Filter::Compare(1, Comparison::Identical, Value::text("a'b")),
        Filter::Compare(1, Comparison::Equal, Value::text("é")),
        Filter::Compare(2, Comparison::Less, Value::Number("1.005".into())),
        Filter::In(3, vec![Value::text("2024-01-01T10:00:00.003"), Value::text("2024-01-02")]),
        Filter::Like(1, r"[a]\%_".into()),
        Filter::JsonMember(6, "owner".into(), Value::Int(7)),
    ]);
    let sort = &[1, 1, 0].map(|column| Sort { column, is_descending: true });
    let page = Some(Page { limit: 5, offset: 10 });
    let by_key =
        |count| Select::matching(&tables[0], Matching::on(&[0], &keys[..count]), Filter::EVERYTHING, &[0, 1, 2, 5]);
    let children = || Select::matching(&tables[1], Matching::on(&[1], &keys), Filter::EVERYTHING, &[0]);
    let selects = [
        Select { source: RowSource { table: &tables[0], matching: None, filter }, sort, page, ..by_key(1) },
        Select { lock: Some(Lock::Row), ..by_key(1) },
        Select { lock: Some(Lock::Key), ..by_key(2) },
        Select { lock: Some(Lock::RowAndKey), max_rows: Some(9), ..children() },
        Select { page, ..children() },
    ];
    expect_file!["golden/reads.sql"].assert_eq(&script(selects.iter().map(select::rows)));
}

#[test]
fn writes_match_golden_file() {
    let tables = shop().tables;
    let mut queries = Vec::new();
    for (table, op, columns, cells) in [
        (0, Op::Insert, &[1, 2][..], "a|1.5"),
        (2, Op::Insert, &[1], "dbo.Orders"),
        (0, Op::Insert, &[1, 6], "a|[\"~\"]; é|"),
        (0, Op::Insert, &[0, 1], "7|a; 8|b"),
        (1, Op::Insert, &[1], "1; 2"),
        (0, Op::Update, &[6], &format!("1|[{}]; 2|[]", "1".repeat(2000))),
        (0, Op::Update, &[3], "1|2024-01-01T10:00:00"),
        (1, Op::Update, &[2], "00112233-4455-6677-8899-aabbccddeeff|AA==; 00112233-4455-6677-8899-aabbccddee00|"),
        (0, Op::Delete, &[], "1; 2"),
        // Decoding these adds a COLLATE, which must not be in one expression with the column's own.
        (0, Op::Update, &[1], "1|a~; 2|\"b\""),
    ] {
        let write = Write {
            table: &tables[table],
            op,
            columns,
            rows: &rows(cells),
            scope: Filter::EVERYTHING,
            returning: &[0, 1],
        };
        let writer = Writer::new(&write);
        queries.extend(writer.character_checks().into_iter().map(|(_, check)| check));
        queries.extend(match op {
            Op::Insert => writer.insert_statements(),
            Op::Update => vec![writer.update()],
            Op::Delete => writer.delete().into(),
        });
    }
    expect_file!["golden/writes.sql"].assert_eq(&script(queries));
}

#[test]
fn values_past_the_limit_on_parameters_are_written_in() {
    let table = Table { columns: vec![Column::new("a", Kind::Text, "nvarchar")], ..Table::default() };
    let is = |text: &str| Filter::Compare(0, Comparison::Equal, Value::text(text));
    let filter = Filter::Any([vec![is("a"); 2200], vec![is("'\\\n")]].concat());
    let mut params = Vec::new();
    let text = select::condition::<SqlServer>(&mut params, &table, &filter);
    assert_eq!((params.len(), text.matches("N'a'").count()), (2000, 200));
    assert!(text.contains("N'''\\' + N'\n'") && SqlServer::integer(&mut params, -1) == "CAST(-1 AS bigint)");
}
