//! Each column type has the same JSON form in the API, in a snapshot and in the binlog.

use serde_json::{Value, json};

use crate::conformance::values::assert_round_trips;
use crate::log::LOG_ALL;
use crate::support::Engine::Mysql;
use crate::support::Project;

#[tokio::test]
async fn every_type_is_exact() {
    let long = format!("\"{}\"", "é".repeat(200));
    let mut cases = vec![
        ("year", "2155", ""),
        ("tinyint", "-128", ""),
        ("year", "0", ""),
        ("tinyint unsigned", "255", ""),
        ("mediumint", "-8388608", ""),
        ("bit(64)", r#""1111111111111111111111111111111111111111111111111111111111111110""#, ""),
        ("int unsigned", "4294967295", ""),
        ("int(8) zerofill", "42", ""),
        ("bigint unsigned", "18446744073709551615", ""),
        ("bigint", "-1", ""),
        ("decimal(65,30)", "-12345678901234567890123456789012345.000000000000000000000000000001", ""),
        ("decimal(20,0)", "1000000000", ""),
        ("decimal(10,10)", "-0.05", "-0.0500000000"),
        ("decimal(8,2) zerofill", "1e1", "10.00"),
        ("float", "1.2345678", ""),
        ("float", "16777217", "16777216.0"),
        ("double", "-1e-300", ""),
        ("double(8,2)", "1.5", ""),
        ("bit(1)", "true", ""),
        ("bit(12)", r#""1011""#, r#""000000001011""#),
        ("enum('a','é''s') CHARACTER SET latin1", r#""é's""#, ""),
        ("set('a','b','c','d','e','f','g','h','🚀')", r#""🚀,a""#, r#""a,🚀""#),
        ("set('a')", r#""""#, ""),
        ("varchar(300) CHARACTER SET latin1", r#""Zoë € \u0081""#, "\"Zoë € \u{81}\""),
        ("point", r#""AAAAAAEBAAAAAAAAAAAA8D8AAAAAAAAAQA==""#, ""),
        ("char(200)", &long, ""),
        ("char(5) CHARACTER SET cp1251", r#""я ""#, r#""я""#),
        ("tinytext CHARACTER SET utf16", r#""🚀""#, ""),
        ("varchar(5) CHARACTER SET sjis", r#""日本""#, ""),
        ("mediumtext", r#""\u0000\\0""#, ""),
        ("binary(4)", r#""/wA=""#, r#""/wAAAA==""#),
        ("longblob", r#""AA==""#, ""),
        ("date", r#""0000-00-00""#, ""),
        ("date", r#""9999-12-31""#, ""),
        ("datetime", r#""0000-00-00T00:00:00""#, ""),
        ("datetime(1)", r#""1000-01-01T23:59:59.9""#, ""),
        ("TIMESTAMP(3) NULL", r#""0000-00-00T00:00:00Z""#, ""),
        ("TIMESTAMP(3) NULL", r#""2038-01-19T05:14:07.01+02:00""#, r#""2038-01-19T03:14:07.01Z""#),
        ("TIMESTAMP(0) NULL", r#""1970-01-01T00:00:01Z""#, ""),
        ("time", r#""-838:59:59""#, ""),
        ("time(1)", r#""-00:00:00.1""#, ""),
        ("time(4)", r#""-10:00:01.0001""#, ""),
        ("time(6)", r#""100:00:00""#, ""),
        (
            "json",
            r#"{"a":[true,null,-1,70000,-5000000000,18446744073709551615,0.5,1e100,1e-7],"bb":{},"é\n":"\"\\"}"#,
            "",
        ),
        ("json", "12", ""),
    ];
    if Project::binlogged("", "").await.db.is_mariadb().await {
        cases.extend([
            ("UUID", r#""123e4567-e89b-12d3-a456-426614174000""#, ""),
            ("inet6", r#""2001:db8::""#, ""),
            ("inet6", r#""::1.2.3.4""#, ""),
            ("inet6", r#""1::2:3:0:5:6:7""#, ""),
            ("inet4", r#""10.0.0.0""#, ""),
            ("varchar(5) COLLATE utf8mb4_uca1400_ai_ci", r#""é""#, ""),
        ]);
    } else {
        cases.retain(|(_, json, _)| !json.contains("1e-7"));
        cases.extend([("vector(1)", r#""AACAPw==""#, ""), ("varchar(5) CHARACTER SET latin2", r#""ő""#, "")]);
    }
    assert_round_trips(Mysql, "", &cases).await;
}

/// Values that only plain SQL can store look the same in the API, a snapshot and the binlog.
#[tokio::test]
async fn odd_values_are_the_same_from_each_source() {
    let document = r#"json_array(1.50, 1e15, 1e14, 123456.789e0, 1e-7, 1.5e-20, -70000, 18446744073709551615, date '2024-01-02',
        time '-01:02:03.4', cast('2024-01-02 03:04:05' AS datetime), json_object('b', repeat('é', 40000), 'a', 70000, 'c', NULL))"#;
    let schema = format!(
        "SET sql_mode = ''; CREATE TABLE odd (id integer PRIMARY KEY, a date, b boolean, c enum('x'), d json, e json) ENGINE = InnoDB;
         INSERT INTO odd VALUES (1, '2024-00-00', 7, 'y', {document}, '[1,\n2]')"
    );
    let project = Project::binlogged(&schema, LOG_ALL).await;
    let app = project.with("sinks.file = { type = 'file', path = 'events.jsonl' }").serve().await;
    app.await_log_read().await;
    let shown = app.query("{ odd { data { id a b c d e } } }").await.data()["odd"]["data"][0].take();
    assert_eq!(json!([shown["a"], shown["b"], shown["c"], shown["e"]]), json!(["2024-00-00", 7, "", [1, 2]]));
    app.db.run("DELETE FROM odd").await;
    assert!(app.logged_events().await.iter().map(|event| &event["data"]).eq([&shown; 2]));
    let lines = app.read("events.jsonl");
    let [read, deleted] = Vec::from_iter(lines.lines().map(|line| line.split_once(r#""data":"#).unwrap().1))[..] else {
        panic!("{lines:.2000}")
    };
    assert!(read == deleted, "{read:.400}\n{deleted:.400}");
}

/// The expected encodings are those that Debezium 3.6 produces on MySQL 9.6.
#[tokio::test]
async fn each_type_has_debeziums_encoding() {
    let cases = [
        ("bigint unsigned", "9007199254740993", json!(9_007_199_254_740_993_i64)),
        ("decimal(12,2)", "1234.56", json!("AeJA")),
        ("double", "1e100", json!(1e100)),
        ("tinyint(1)", "1", json!(1)),
        ("bit(1)", "b'1'", json!(true)),
        ("bit(12)", "b'101000000011'", json!("Awo=")),
        ("date", "'1969-12-31'", json!(-1)),
        ("date", "'0000-00-00'", Value::Null),
        ("datetime(6)", "'2024-02-29 13:45:30.123456'", json!(1_709_214_330_123_456_i64)),
        ("datetime", "'1969-12-31 23:59:59'", json!(-1000)),
        ("timestamp NULL", "'2024-02-29 13:45:30'", json!("2024-02-29T13:45:30Z")),
        ("timestamp(6) NULL", "'2024-02-29 13:45:30.1234'", json!("2024-02-29T13:45:30.123400Z")),
        ("time", "'-838:59:59'", json!(-3_020_399_000_000_i64)),
        ("year", "2024", json!(2024)),
        ("json", "('[]')", json!("[]")),
        ("blob", "(x'deadbeef00')", json!("3q2+7wA=")),
        ("enum('new','paid')", "'new'", json!("new")),
        ("set('gift','express','insured')", "'gift,insured'", json!("gift,insured")),
        // Debezium overflows this value to -1.
        ("bigint unsigned", "18446744073709551615", json!(u64::MAX)),
    ];
    let columns: String =
        cases.iter().enumerate().map(|(at, (kind, value, _))| format!(", c{at} {kind} DEFAULT {value}")).collect();
    let schema = format!(
        "CREATE TABLE logged (id integer PRIMARY KEY{columns}) ENGINE = InnoDB; CREATE TABLE written LIKE logged; INSERT INTO logged (id) VALUES (1)"
    );
    let project = Project::new(Mysql, &schema, "* { emit-events: insert } logged { capture: log }").await;
    let app = project.with("sinks.hook.format = 'debezium'\ndispatch.type-prefix = 'shop'").serve().await;
    app.await_log_read().await;
    app.mutate("logged(insert: {id: 2}) written(insert: {id: 3})").await.data();
    let mut events = app.receiver.await_accepted(3).await;
    events.sort_by_key(|event| event["after"]["id"].as_i64());
    for (event, (op, table)) in events.iter().zip([("r", "logged"), ("c", "logged"), ("c", "written")]) {
        for (at, (kind, value, expected)) in cases.iter().enumerate() {
            assert_eq!(event["after"][format!("c{at}")], *expected, "{kind} {value} in {table}");
        }
        let source = event["source"].as_object().unwrap();
        let names = "connector db file gtid name pos query row sequence server_id snapshot table thread ts_ms ts_ns ts_us version";
        assert!(source.keys().eq(names.split(' ')), "{source:?}");
        let found = json!([event["op"], source["connector"], source["name"], source["db"], source["table"]]);
        assert_eq!(found, json!([op, "mysql", "shop", app.db.name(), table]));
    }
    let streamed = &events[1]["source"];
    assert!(
        streamed["gtid"].is_string() && streamed["server_id"] == 1 && streamed["pos"].as_u64() > Some(4),
        "{streamed}"
    );
}

/// Each column contains every one- and two-byte code of its character set, and some longer codes.
#[tokio::test]
async fn every_character_set_gives_what_select_gives() {
    let project = Project::binlogged("", "* { capture: log; emit-events: insert }").await;
    let charsets = "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.CHARACTER_SETS \
        WHERE CHARACTER_SET_NAME NOT IN ('binary', 'filename') ORDER BY 1";
    let (mut columns, mut values) = (Vec::new(), Vec::new());
    for row in project.db.rows(charsets).await {
        let (charset, width) = row.split_once('|').unwrap();
        let codes = match charset {
            "ucs2" | "utf16" | "utf16le" => "SELECT UNHEX(LPAD(HEX(257 * n), 4, '0')) AS c FROM b",
            "utf32" => "SELECT UNHEX(LPAD(HEX(4001 * n), 8, '0')) AS c FROM b",
            _ if width == "1" => "SELECT CHAR(n) AS c FROM b",
            _ => {
                "SELECT CHAR(n) AS c FROM b UNION ALL SELECT CHAR(b.n, o.n) FROM b, b o WHERE b.n > 127 \
                 UNION ALL SELECT CHAR(143, n, 183) FROM b UNION ALL SELECT CHAR(n, 48, 129, 53) FROM b"
            }
        };
        let text = format!("CONVERT(c USING {charset})");
        let query = format!(
            "WITH RECURSIVE b(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM b WHERE n < 255) \
             SELECT HEX(c) FROM ({codes}) codes WHERE HEX({text}) = HEX(c) AND CHAR_LENGTH({text}) = 1"
        );
        let codes = project.db.rows(&query).await;
        assert!(codes.len() >= 100, "{charset}");
        columns.push(format!("in_{charset} mediumtext CHARACTER SET {charset}"));
        values.push(format!("x'{}'", codes.concat()));
    }
    let label = "label enum('〜') CHARACTER SET sjis DEFAULT '〜'";
    project.db.run(&format!("CREATE TABLE words (id integer PRIMARY KEY, {}, {label})", columns.join(", "))).await;
    // MySQL's conversion can produce bytes that it refuses to store, such as those above 127 in `ascii`.
    let insert = |id| format!("INSERT IGNORE INTO words VALUES ({id}, {}, DEFAULT)", values.join(", "));
    project.db.run(&insert(1)).await;
    let app = project.serve().await;
    app.await_log_read().await;
    app.db.run(&insert(2)).await;
    let events = app.logged_events().await;
    let [read, streamed] = [0, 1].map(|at| events[at]["data"].as_object().unwrap());
    assert!(streamed["in_sjis"].as_str().unwrap().contains('\u{301c}'));
    for (name, selected) in read.iter().filter(|(name, _)| *name != "id") {
        let [selected, streamed] = [selected, &streamed[name]].map(|text| text.as_str().unwrap());
        assert!(selected == streamed, "{name}: {:?}", selected.chars().zip(streamed.chars()).find(|(a, b)| a != b));
    }
}
