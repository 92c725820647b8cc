//! Which stored records an erasure takes for its row's.

use super::*;

on_every_database!(a_key_is_found_however_it_is_spelled_or_renamed, events_that_name_no_row_are_reported);
on_sqlite_and_postgres!(
    keys_without_one_spelling_are_found,
    a_reference_to_a_unique_value_is_followed_only_where_that_is_safe
);
on!(a_replaced_column_keeps_its_values_only_once_the_old_one_is_gone, postgres Postgres);
on!(records_are_matched_by_the_schema_of_their_time, postgres Postgres);

async fn a_key_is_found_however_it_is_spelled_or_renamed(engine: Engine) {
    let schema = "CREATE TABLE members (club varchar(20), seat integer, name text, PRIMARY KEY (club, seat));
        CREATE TABLE people (id integer PRIMARY KEY, org text, name text, version integer DEFAULT 1); CREATE TABLE keyless (n integer)";
    let rules = "members { emit-events: insert; event-fields: group = club, seat, name; history: enabled }
        people { history: enabled; history-table: people_log; tenant-filter: org }
        people { deferrable: enabled; undo-window: 1h; concurrency-token: version }
        members, keyless { tenant-filter: none }";
    let mut app = App::start(engine, schema, rules).await;
    for fields in [
        r#"members(insert: {club: "a:b", seat: 1, name: "Secret"})"#,
        r#"members(insert: {club: "a", seat: 1, name: "Public"})"#,
        r#"people(insert: {id: 7, name: "Secret"})"#,
    ] {
        app.as_user("ann", &[], &format!("mutation {{ {fields} }}")).await.data();
    }
    app.await_delivery().await;
    let set = last_set(&app).await;
    app.db.rename_column("people", "id", "number").await;
    // The former history table keeps its entries.
    app.set_rules(&rules.replace("history-table: people_log;", ""));
    app.restart().await;

    for (arguments, cause) in [
        ("--table member --key 1", "did you mean"),
        ("--table members --key a", "`club`, `seat`"),
        ("--table people --key seven", "takes a whole number"),
        ("--table keyless --key 1", "no primary key"),
    ] {
        assert_contains(&app.fail(&words(&format!("erase {arguments}"))), &[cause]);
    }
    assert_eq!(erase(&app, "--table MEMBERS --key a%3Ab:1")["stores"], json!({ "outbox": 1, "history": 1 }));
    assert_contains(
        &app.succeed(&["erase", "--table", "people", "--key", " 7 "]),
        &["history      1", "change-sets  1"],
    );
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert!(!app.db.rows("SELECT * FROM people_log").await.concat().contains("Secret"));
    assert_eq!(tables_containing(&app.db, "Public").await, ["__history", "__outbox"]);

    // The delta keeps its tenant, so its owner still sees it.
    let deltas = app.as_user("ann", &[], &format!("{{ changeSet(id: {set}) {{ deltas {{ after }} }} }}")).await.data();
    assert_eq!(deltas["changeSet"]["deltas"], json!([{ "after": { "number": 7, "org": "acme" } }]));
}

async fn keys_without_one_spelling_are_found(engine: Engine) {
    // Each has a column's type, a key in GraphQL, and the same key on the command line.
    let keys: &[_] = match engine {
        Engine::Sqlite => &[
            ("real", "2.0", "2.0"),
            ("", r#""007""#, "007"),
            ("", r#""7""#, "7"),
            ("text COLLATE nocase", r#""Ann""#, "aNN"),
        ],
        _ => &[("float8", "1e21", "1e21"), ("integer[]", "[1, 2]", "[1,2]"), ("char(5)", r#""ab""#, "ab   ")],
    };
    let table =
        |(at, (kind, ..)): (usize, &(&str, _, _))| format!("CREATE TABLE t{at} (id {kind} PRIMARY KEY, name text)");
    let schema = Vec::from_iter(keys.iter().enumerate().map(table)).join("; ");
    let app = App::start(engine, &schema, "* { emit-events: insert; history: enabled }").await;
    for (at, (_, key, typed)) in keys.iter().enumerate() {
        keyed(
            &app,
            &format!("t{at}"),
            &format!(r#"t{at}_returning(insert: {{id: {key}, name: "Secret"}}) {{ name }}"#),
        )
        .await
        .data();
        app.await_delivery().await;
        let command = ["erase", "--table", &format!("t{at}"), "--key", typed];
        assert_contains(&app.succeed(&[&command[..], &["--dry-run"]].concat()), &["still have 1 row"]);
        app.db.run(&format!("DELETE FROM t{at}")).await;
        app.succeed(&command);
        assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0], "{typed}");
        assert_contains(&app.succeed(&command), &["no values are stored"]);
    }
}

async fn records_are_matched_by_the_schema_of_their_time(engine: Engine) {
    let names = ["people", "firms", "swapped", "rekeyed", "widened"];
    let tables = names.map(|it| format!("CREATE TABLE {it} (id integer PRIMARY KEY, code integer UNIQUE, name text)"));
    let pets = "CREATE TABLE pets (id integer PRIMARY KEY, owner integer REFERENCES swapped (code))";
    let schema = format!("{}; {pets}", tables.join("; "));
    let mut app = App::start(engine, &schema, "* { emit-events: insert; history: enabled }").await;
    for table in names {
        for (id, code) in [(1, 2), (2, 1)] {
            app.write_one(&format!(r#"{table}(insert: {{id: {id}, code: {code}, name: "{table}-{id}"}})"#)).await;
        }
    }
    app.await_delivery().await;
    app.process.kill();
    // A record from the last seconds before a change could be from after it.
    app.db.run("UPDATE __outbox SET created_at = now() - interval '1 minute'").await;
    app.db.run("UPDATE __history SET changed_at = now() - interval '1 minute'").await;
    app.db
        .run(
            "ALTER TABLE people RENAME TO x; ALTER TABLE firms RENAME TO people; ALTER TABLE x RENAME TO firms;
             ALTER TABLE swapped RENAME id TO x; ALTER TABLE swapped RENAME code TO id; ALTER TABLE swapped RENAME x TO code;
             ALTER TABLE widened ADD big bigint; UPDATE widened SET big = id; ALTER TABLE widened DROP id;
             ALTER TABLE widened RENAME big TO id; ALTER TABLE widened ADD PRIMARY KEY (id);
             ALTER TABLE rekeyed ADD uid text; UPDATE rekeyed SET uid = 'u' || id;
             ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (uid)",
        )
        .await;
    app.restart().await;

    let mut kept = Vec::from_iter(names.iter().flat_map(|table| [1, 2].map(|id| format!("{table}-{id}"))));
    for (row, erased) in [
        ("firms --key 1", "people-1"),
        ("swapped --key 1", "swapped-1"),
        ("widened --key 1", "widened-1"),
        ("rekeyed --key u1", "rekeyed-1"),
    ] {
        erase(&app, &format!("--table {row}"));
        assert_eq!(tables_containing(&app.db, erased).await, [""; 0], "{row}");
        kept.retain(|it| it != erased);
    }
    for value in kept {
        assert_eq!(tables_containing(&app.db, &value).await, ["__history", "__outbox"], "{value}");
    }

    // What can no longer be matched is reported.
    app.db.run("DELETE FROM rekeyed; DELETE FROM swapped").await;
    for (row, place) in [
        ("firms --key 1", "which was once"),
        ("rekeyed --key u2", "only its former primary key"),
        ("swapped --key 1 --cascade", "pointed at a value of `id`"),
    ] {
        assert_contains(&erase(&app, &format!("--table {row}"))["unreachable"].to_string(), &[place]);
    }
}

async fn events_that_name_no_row_are_reported(engine: Engine) {
    let app = App::start(engine, PEOPLE, SENT).await;
    let write = async |aggregate: &str, payload: &str| {
        let event = format!("('{aggregate}', 'update', '{payload}')");
        app.db.run(&format!("INSERT INTO __outbox (aggregate, op, payload) VALUES {event}")).await;
        app.await_delivery().await;
        erase(&app, "--table customers --key 7")["unreachable"].to_string()
    };
    assert!(!write("{schema}.customers", r#"{"id": 7, "name": "Secret"}"#).await.contains("__outbox"));
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert!(!write("{schema}.orders", r#"{"address": "Public"}"#).await.contains("__outbox"));
    assert_contains(&write("{schema}.customers", r#"{"name": "Public"}"#).await, &["__outbox` that have no key"]);
    assert_contains(&write("billing", r#"{"id": 7}"#).await, &["no present table, such as `billing`"]);
}

async fn a_reference_to_a_unique_value_is_followed_only_where_that_is_safe(engine: Engine) {
    let schema = "CREATE TABLE users (id integer PRIMARY KEY, email text UNIQUE);
        CREATE TABLE carts (id integer PRIMARY KEY, email text REFERENCES users (email), code text UNIQUE);
        CREATE TABLE items (id integer PRIMARY KEY, code text REFERENCES carts (code))";
    let app = App::start(engine, schema, "* { history: enabled }").await;
    for fields in [
        r#"users(insert: {id: 1, email: "x"})"#,
        r#"users(update: {id: 1, email: "y"})"#,
        r#"users(insert: {id: 2, email: "x"})"#,
        r#"carts(insert: {id: 1, email: "x"})"#,
        r#"users(insert: {id: 3, email: "z"})"#,
        r#"a: carts(insert: {id: 2, email: "z", code: "a"}) b: carts(insert: {id: 3, email: "z", code: "b"})"#,
        r#"carts(insert: {id: 4, email: "z"})"#,
        "carts(delete: {id: 2})",
    ] {
        app.mutate(fields).await.data();
    }
    assert_contains(&app.fail(&words("erase --table users --key 1 --cascade")), &["carts` may be another row's"]);

    let unreachable = || erase(&app, "--table users --key 3 --cascade --dry-run")["unreachable"].to_string();
    assert!(!unreachable().contains("`code`"));
    erase(&app, "--table carts --key 2");
    assert_contains(&unreachable(), &["items` that pointed at a value of `code`"]);
}

async fn a_replaced_column_keeps_its_values_only_once_the_old_one_is_gone(engine: Engine) {
    let schema = format!("{PEOPLE}; CREATE TABLE users (id integer PRIMARY KEY, name text)");
    let mut app = App::start(engine, &schema, "* { history: enabled }").await;
    for fields in [
        r#"a: users(insert: {id: 1, name: "Secret"}) b: users(insert: {id: 2, name: "Public"})"#,
        r#"customers(insert: {id: 7}) orders(insert: {id: 1, customer_id: 7, address: "Secret"})"#,
        "orders(delete: {id: 1})",
    ] {
        app.mutate(fields).await.data();
    }
    assert!(app.reload().await);
    app.db
        .run(
            "ALTER TABLE users RENAME id TO old_id; ALTER TABLE users ADD id integer; UPDATE users SET id = 3 - old_id;
             ALTER TABLE users DROP CONSTRAINT users_pkey, ADD PRIMARY KEY (id);
             ALTER TABLE orders ADD wide bigint REFERENCES customers; ALTER TABLE orders DROP customer_id;
             ALTER TABLE orders RENAME wide TO customer_id",
        )
        .await;
    assert!(app.reload().await);
    erase(&app, "--table users --key 2");
    erase(&app, "--table customers --key 7 --cascade");
    assert_eq!(tables_containing(&app.db, "Secret").await, [""; 0]);
    assert_eq!(tables_containing(&app.db, "Public").await, ["__history"]);
}
