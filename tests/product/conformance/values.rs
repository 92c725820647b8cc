//! Values of each column type survive a round trip through writes, reads and events.

use serde_json::value::RawValue;

use crate::support::{App, EMIT_ALL, Engine, assert_contains};

on_every_database!(
    every_digit_is_kept,
    common_types_have_one_json,
    timestamps_compare_as_instants,
    any_type_can_be_a_key
);

async fn every_digit_is_kept(engine: Engine) {
    // SQLite itself stores a decimal as a float, so it keeps fifteen digits.
    let (big, exact) = (
        "9007199254740993",
        if engine == Engine::Sqlite { "12345.0123456789" } else { "1234567890123456789012345678.0123456789" },
    );
    let app = App::start(engine, "CREATE TABLE sums (big bigint, exact numeric(38, 10), id {key})", EMIT_ALL).await;
    let with_variables =
        "mutation($big: BigInt, $exact: Decimal) { sums_returning(insert: {big: $big, exact: $exact}) { big exact } }";
    let replies = [
        app.mutate(&format!("sums_returning(insert: {{big: {big}, exact: {exact}}}) {{ big exact }}")).await,
        app.mutate(&format!(r#"sums_returning(sync: {{big: "{big}", exact: "{exact}"}}) {{ big exact }}"#)).await,
        app.with_variables(with_variables, &format!(r#"{{"big": {big}, "exact": {exact}}}"#)).await,
        app.with_variables(with_variables, &format!(r#"{{"big": "{big}", "exact": "{exact}"}}"#)).await,
        app.query(&format!(
            "{{ sums(filter: {{big: {{_eq: {big}}}, exact: {{_in: [{exact}, 1]}}}}) {{ data {{ big exact }} }} }}"
        ))
        .await,
    ];
    let members = [format!(r#""big":{big}"#), format!(r#""exact":{exact}"#)];
    assert_eq!(app.events().await.len(), 4);
    let events = app.receiver.requests().into_iter().map(|request| request.body.replace(' ', ""));
    for text in replies.map(|reply| reply.text).into_iter().chain(events) {
        assert_contains(&text, &[&members[0], &members[1]]);
    }
    assert_eq!(app.db.rows("SELECT DISTINCT big, exact FROM sums").await, [format!("{big}|{exact}")]);
}

/// Each case is a column type, the JSON sent, and the JSON expected back (empty if it is the same). Checks a single
/// write, a batch, a read and the log, and that the output is accepted again as the same value.
pub async fn assert_round_trips(engine: Engine, setup: &str, cases: &[(&str, &str, &str)]) {
    let columns: String = cases.iter().enumerate().map(|(at, (sql_type, ..))| format!(", c{at} {sql_type}")).collect();
    let mut app = App::start(engine, &format!("{setup} CREATE TABLE samples (id {{key}}{columns})"), EMIT_ALL).await;
    let shown: Vec<_> = cases.iter().map(|&(_, sent, shown)| if shown.is_empty() { sent } else { shown }).collect();
    let row = |values: &mut dyn Iterator<Item = &str>| {
        Vec::from_iter(values.enumerate().map(|(at, json)| format!(r#""c{at}": {json}"#))).join(", ")
    };
    let (sent, names) =
        (row(&mut cases.iter().map(|case| case.1)), (0..cases.len()).map(|at| format!("c{at} ")).collect::<String>());

    let single = format!("mutation($row: Insert_samples) {{ it: samples_returning(insert: $row) {{ {names} }} }}");
    let returned = app.with_variables(&single, &format!(r#"{{"row": {{{sent}}}}}"#)).await;
    let batch = "mutation($a: Insert_samples, $b: Insert_samples) { samples_batch(actions: [{insert: $a}, {insert: $b}]) samples(insert: {}) }";
    let variables = format!(r#"{{"a": {{{sent}}}, "b": {{{}}}}}"#, row(&mut shown.iter().copied()));
    app.with_variables(batch, &variables).await.data();
    let read = app.query(&format!("{{ samples(limit: 1, offset: 2) {{ data {{ {names} }} }} }}")).await;
    app.write_one("samples(delete: {id: 4})").await;
    let events = app.events().await;
    assert!(
        events[4]["data"].as_object().unwrap().iter().all(|(name, value)| name == "id" || value.is_null()),
        "{}",
        events[4]
    );

    let mut rows = vec![member(&member(&returned.text, "data"), "it")];
    rows.push(member(&member(&member(&read.text, "data"), "samples"), "data").trim_matches(['[', ']']).to_owned());
    let requests = app.receiver.requests().into_iter().filter(|request| !request.has_subject("4"));
    rows.extend(requests.map(|request| member(&request.body, "data")));
    if matches!(engine, Engine::Postgres | Engine::Mysql) {
        rows.extend(rows_from_the_log(&mut app).await);
    }
    assert_eq!(rows.len(), engine.pick(5, 11, 11, 5));
    for (place, row) in rows.iter().enumerate() {
        for (at, expected) in shown.iter().enumerate() {
            assert_eq!(compact(&member(row, &format!("c{at}"))), compact(expected), "{} in place {place}", cases[at].0);
        }
    }
}

/// Returns the three sample rows as a snapshot reads them, and then as the stream does.
async fn rows_from_the_log(app: &mut App) -> Vec<String> {
    let slot = format!("log.slot = '{}'", app.slot());
    app.configure(&slot);
    app.set_rules("samples { capture: log; emit-events: update, delete }");
    app.succeed(&["migrate"]);
    app.restart().await;
    app.receiver.await_accepted(3).await;
    // MySQL does not log an update that changes nothing.
    app.db.run(app.db.engine.pick("", "UPDATE samples SET id = id", "DELETE FROM samples", "")).await;
    app.receiver.await_accepted(3).await;
    let requests = app.receiver.requests().into_iter().filter(|request| request.events[0]["lsn"].is_string());
    requests.map(|request| member(&request.body, "data")).collect()
}

fn member(object: &str, name: &str) -> String {
    let members: std::collections::HashMap<String, Box<RawValue>> = serde_json::from_str(object).unwrap();
    let member = members.get(name).filter(|_| !members.contains_key("errors"));
    member.unwrap_or_else(|| panic!("no {name} in {object}")).to_string()
}

fn compact(json: &str) -> String {
    json.replace(", ", ",").replace(": ", ":")
}

async fn common_types_have_one_json(engine: Engine) {
    let bytes = engine.bytes();
    let long_base64 = format!("\"{}\"", "/+8A".repeat(40));
    let cases = [
        ("smallint", "-32768", ""),
        ("integer", r#""7""#, "7"),
        ("bigint", "-9223372036854775808", ""),
        ("numeric", "0.25", ""),
        ("numeric", r#""NaN""#, ""),
        ("double precision", "0.30000000000000004", ""),
        ("double precision", r#""NaN""#, ""),
        ("double precision", r#""Infinity""#, ""),
        ("real", r#""-Infinity""#, ""),
        ("boolean", "true", ""),
        ("boolean", "false", ""),
        ("text", r#""'; --\"\\ \n\t é 🚀 $1 ?1""#, ""),
        ("text", r#""""#, ""),
        ("varchar(5)", r#""007""#, ""),
        ("timestamptz", r#""2024-02-29T13:45:30.123456+02:00""#, r#""2024-02-29T11:45:30.123456Z""#),
        ("timestamptz", r#""1900-01-01T00:00:00Z""#, ""),
        ("timestamp", r#""2024-02-29T13:45:30.52""#, ""),
        ("timestamp", r#""2024-02-29 13:45:30""#, r#""2024-02-29T13:45:30""#),
        ("date", r#""2024-02-03""#, ""),
        ("time", r#""13:45:30.5""#, ""),
        ("json", r#"{"a":[1.50,9007199254740993,null],"b":"é"}"#, ""),
        ("jsonb", r#""text""#, ""),
        ("jsonb", "[true]", ""),
        (bytes, &long_base64, ""),
        (bytes, r#""""#, ""),
        ("uuid", r#""a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11""#, ""),
    ];
    // MySQL lacks these values, or writes them in its own way.
    let is_foreign = |json: &str| ["NaN", "Infinity", "1900", "1.50"].iter().any(|part| json.contains(part));
    let on_mysql = |(sql_type, sent, shown)| match sql_type {
        _ if is_foreign(sent) => None,
        "numeric" => Some(("numeric(3, 2)", sent, shown)),
        "time" => Some(("time(3)", sent, shown)),
        _ => Some((sql_type, sent, shown)),
    };
    let on_sql_server = |case: (_, _, _)| match case {
        ("numeric", "0.25", shown) => Some(("numeric(3, 2)", "0.25", shown)),
        (_, sent, _) if ["NaN", "Infinity"].iter().any(|part| str::contains(sent, part)) => None,
        _ => Some(case),
    };
    let cases = cases.into_iter().filter_map(|case| match engine {
        Engine::Mysql => on_mysql(case),
        Engine::SqlServer => on_sql_server(case),
        _ => Some(case),
    });
    assert_round_trips(engine, "", &Vec::from_iter(cases)).await;
}

async fn timestamps_compare_as_instants(engine: Engine) {
    let schema = "CREATE TABLE times (id {key}, local timestamp, zoned timestamptz);
        INSERT INTO times (local, zoned) VALUES ('2024-01-01 12:00:00', '2024-01-01 12:00:00+05:00'), ('2024-01-01T09:00:00.50', '2024-01-01T09:00:00Z')";
    let in_utc = schema.replace("12:00:00+05:00", "07:00:00").replace("Z'", "'");
    let app = App::start(engine, engine.pick(schema, schema, &in_utc, schema), "").await;
    for (arguments, id) in [
        (r#"filter: {local: {_gt: "2024-01-01T10:00:00"}}"#, 1),
        (r#"filter: {local: {_in: ["2024-01-01T09:00:00.5", "2000-01-01"]}}"#, 2),
        (r#"filter: {zoned: {_eq: "2024-01-01T10:00:00+01:00"}}"#, 2),
        ("sort: [local_asc], limit: 1", 2),
        ("sort: [zoned_asc], limit: 1", 1),
    ] {
        let found = app.query(&format!("{{ times({arguments}) {{ data {{ id }} }} }}")).await.data();
        assert_eq!(found["times"]["data"], serde_json::json!([{"id": id}]), "{arguments}");
    }
}

async fn any_type_can_be_a_key(engine: Engine) {
    let bytes = engine.bytes();
    let flag = engine.pick("boolean", "boolean", "bit(1)", "bit");
    let moment = if engine == Engine::Mysql { "2023-12-31 23:00:00" } else { "2024-01-01 01:00:00+02:00" };
    let schema = format!(
        "CREATE TABLE odd (a {bytes}, b timestamp, c timestamptz, d {flag}, e numeric(2, 1), n integer, PRIMARY KEY (a, b, c, d, e));
         INSERT INTO odd VALUES ({}, '2024-01-01T10:00:00', '{moment}', true, 1.5, 0)",
        engine.bytes_literal("ff")
    );
    let app = App::start(engine, &schema, EMIT_ALL).await;
    let key = r#"b: "2024-01-01T10:00:00", c: "2023-12-31T23:00:00Z", d: true, e: 1.5"#;
    let batch = format!(
        r#"odd_batch(actions: [{{upsert: {{a: "/w==", {key}, n: 1}}}}, {{upsert: {{a: "AA==", {key}, n: 1}}}}])"#
    );
    assert_eq!(app.write_one(&batch).await, 2);
    assert_eq!(app.write_one(&format!(r#"odd(delete: {{a: "/w==", {key}}})"#)).await, 1);
    let rest = "2024-01-01T10%3A00%3A00:2023-12-31T23%3A00%3A00Z:true:1.5";
    assert_eq!(
        app.changes().await,
        ["update /w==", "insert AA==", "delete /w=="].map(|change| format!("odd.{change}:{rest}"))
    );
}
