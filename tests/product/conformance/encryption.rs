//! Encrypted and masked columns.

use serde_json::{Value, json};

use super::undo::DEFERRABLE;
use crate::support::{App, EMIT_ALL, Engine, Project, assert_contains};

on_every_database!(
    only_ciphertext_is_stored_and_masks_hold_on_every_path,
    keys_rotate,
    a_padded_column_decrypts_and_is_restored,
    a_mask_that_is_written_back_keeps_the_stored_value,
    a_column_whose_plaintext_the_database_needs_is_refused,
    plaintext_from_before_the_rule_reaches_no_system_table
);
on!(an_encrypted_event_key_is_refused, postgres Postgres, mysql Mysql);

const OLD_KEY: &str = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";
const NEW_KEY: &str = "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=";
const SECRETS: &str = r#"card: "4111-secret-1234", mail: "secret@example.com", note: "secret""#;

async fn wallets(engine: Engine) -> App {
    let schema = "CREATE TABLE owners (id {key}); INSERT INTO owners (id) VALUES (1);
        CREATE TABLE wallets (id {key}, owner integer REFERENCES owners, card text, mail text, note text, n integer)";
    let rules = "wallets { history: enabled }
        *.*.card, *.*.mail, *.*.note { encrypt: aes-256-gcm; key-ref: main; unmask-role: auditor }
        *.*.card { mask: last4 } *.*.mail { mask: email }";
    let project = Project::new(engine, schema, &[EMIT_ALL, rules].concat()).await;
    project.with(&format!("encryption.keys.main = '{OLD_KEY}'")).serve().await
}

async fn assert_no_plaintext(app: &App, tables: &[&str]) {
    app.await_delivery().await;
    let mut texts = vec![app.log()];
    texts.extend(app.receiver.requests().into_iter().map(|request| request.body));
    for table in tables {
        texts.extend(app.db.rows(&format!("SELECT * FROM {table}")).await);
    }
    let any_contains = |part| texts.iter().any(|text| text.contains(part));
    assert!(any_contains("aw1:") && !any_contains("secret"), "{texts:?}");
}

async fn card(app: &App) -> Value {
    app.as_user("ann", &["auditor"], "{ wallets { data { card } } }").await.data()["wallets"]["data"][0]["card"].take()
}

async fn only_ciphertext_is_stored_and_masks_hold_on_every_path(engine: Engine) {
    let app = wallets(engine).await;
    let masked = json!({"card": "••••1234", "mail": "s••••@example.com", "note": "••••••"});
    let plain = json!({"card": "4111-secret-1234", "mail": "secret@example.com", "note": "secret"});
    for verb in ["insert", "update", "upsert", "sync"] {
        assert_eq!(
            app.write_one(&format!("wallets_returning({verb}: {{id: 1, owner: 1, {SECRETS}}}) {{ card mail note }}"))
                .await,
            masked
        );
    }
    let paths = "{ wallets { data { card mail note } } owners { data { wallets { data { card mail note } } } } walletsHistory { data { after } } }";
    for (role, shown) in [("admin", &masked), ("auditor", &plain)] {
        let data = app.as_user("ann", &[role], paths).await.data();
        assert_eq!([&data["wallets"]["data"][0], &data["owners"]["data"][0]["wallets"]["data"][0]], [shown, shown]);
        let entries = data["walletsHistory"]["data"].as_array().unwrap();
        assert_eq!(entries[0]["after"]["card"], shown["card"]);
    }
    assert_eq!(app.db.count("__history").await, 4, "an entry that is missing would confirm a guess");
    app.as_user("ann", &["auditor"], &format!("mutation {{ wallets(update: {{id: 1, {SECRETS}}}) }}")).await.data();
    assert_eq!(app.db.count("__history").await, 4, "to one who knows them, the same values change nothing");
    assert_eq!(
        app.write_one(r#"wallets_returning(insert: {id: 2, card: "1234", mail: "none"}) { card mail note }"#).await,
        json!({"card": "••••••", "mail": "••••••", "note": null})
    );
    for (query, variables) in [
        (
            "query($v: TableFilterwalletsInput) { wallets(filter: $v) { total } }",
            r#"{"v": {"card": {"_starts_with": "a"}}}"#,
        ),
        ("query($v: [walletsSortEnum!]) { wallets(sort: $v) { total } }", r#"{"v": "card_asc"}"#),
    ] {
        app.with_variables(query, variables).await.error("BAD_INPUT");
    }
    app.write_one("wallets(delete: {id: 2})").await;
    assert_no_plaintext(&app, &["wallets", "__outbox", "__history"]).await;
}

async fn keys_rotate(engine: Engine) {
    let mut app = wallets(engine).await;
    app.write_one(r#"wallets(insert: {card: "kept"})"#).await;
    app.configure(&format!("encryption.keys.main = '{NEW_KEY}'"));
    app.restart().await;
    app.as_user("ann", &["auditor"], "{ wallets { data { card } } }").await.error("INTERNAL");
    app.configure(&format!("encryption.keys.main = ['{NEW_KEY}', '{OLD_KEY}']"));
    app.restart().await;
    assert_eq!(card(&app).await, "kept");
    app.write_one(r#"wallets(update: {id: 1, card: "kept"})"#).await;
    app.configure(&format!("encryption.keys.main = ['{NEW_KEY}']"));
    app.restart().await;
    assert_eq!(card(&app).await, "kept");
}

async fn plaintext_from_before_the_rule_reaches_no_system_table(engine: Engine) {
    let app = wallets(engine).await;
    app.db.run("INSERT INTO wallets (card) VALUES ('old secret 9876')").await;
    assert_eq!(card(&app).await, "old secret 9876");
    assert_eq!(app.write_one("wallets_returning(update: {id: 1, n: 1}) { card }").await, json!({"card": "••••9876"}));
    app.write_one("wallets(delete: {id: 1})").await;
    assert_no_plaintext(&app, &["__outbox", "__history"]).await;
}

async fn a_mask_that_is_written_back_keeps_the_stored_value(engine: Engine) {
    const MASKS: &str = r#"card: "••••1234", mail: "s••••@example.com", note: "••••••""#;
    let mut app = wallets(engine).await;
    app.write_one(&format!(
        "wallets_batch(actions: [{{insert: {{id: 1, owner: 1, {SECRETS}}}}}, {{insert: {{id: 2}}}}])"
    ))
    .await;
    let secrets = "SELECT card, mail, note FROM wallets WHERE id = 1";
    let stored = app.db.rows(secrets).await;
    let forms = [
        "wallets(update: {id: 1, n: #, @})",
        "wallets(upsert: {id: 1, n: #, @})",
        "wallets(sync: {id: 1, n: #, @})",
        "owners(sync: {id: 1, wallets: [{id: 1, n: #, @}]})",
        r#"wallets_batch(actions: [{update: {id: 1, n: #, @}}, {update: {id: 2, n: 0, card: "new-5678", mail: null, note: null}}])"#,
        // This mask was read before somebody else changed the card.
        r#"wallets(update: {id: 1, n: #, card: "••••0000"})"#,
    ];
    for (n, form) in forms.iter().enumerate() {
        for role in ["clerk", "auditor"] {
            let fields = form.replace('#', &n.to_string()).replace('@', MASKS);
            app.as_user("ann", &[role], &format!("mutation {{ {fields} }}")).await.data();
            assert_eq!(app.db.rows(secrets).await, stored, "{form}");
            assert_eq!(app.db.rows("SELECT n FROM wallets WHERE id = 1").await, [n.to_string()]);
        }
    }
    let cards = app.query("{ wallets(sort: [id_asc]) { data { card } } }").await.data();
    assert_eq!(cards["wallets"]["data"], json!([{"card": "••••1234"}, {"card": "••••5678"}]));

    let entries = app.db.count("__history").await;
    for verb in ["update", "upsert", "sync"] {
        app.write_one(&format!("wallets({verb}: {{id: 1, {MASKS}}})")).await;
    }
    for verb in ["insert", "upsert", "sync"] {
        let reply = app.mutate(&format!(r#"wallets({verb}: {{id: 3, card: "••••1234"}})"#)).await;
        assert_contains(&reply.error("BAD_INPUT"), &["`card`", "mask"]);
    }
    assert_eq!(app.db.count("__history").await, entries);

    app.write("afterword.rules", &(app.read("afterword.rules") + "*.*.card { update: none }"));
    app.restart().await;
    for verb in ["upsert", "sync"] {
        app.write_one(&format!(r#"wallets({verb}: {{id: 1, n: 9, card: "••••1234"}})"#)).await;
        app.mutate(&format!(r#"wallets({verb}: {{id: 1, card: "4111-secret-1234"}})"#)).await.error("ACCESS_DENIED");
    }
    assert_eq!(app.db.rows(secrets).await, stored);
    app.write_one(r#"wallets(update: {id: 1, note: "ends in ••••1234"})"#).await;
    assert_ne!(app.db.rows(secrets).await, stored);
}

async fn a_column_whose_plaintext_the_database_needs_is_refused(engine: Engine) {
    let (unique, default, generated) = (Some("unique"), Some("default"), Some("generated"));
    let computed = |sql: &str| match engine {
        Engine::SqlServer => format!("CREATE TABLE @ ($, g AS ({sql}))"),
        _ => format!("CREATE TABLE @ ($, g varchar(200) GENERATED ALWAYS AS ({sql}) STORED)"),
    };
    let indexed = |index: &str| format!("CREATE TABLE @ ($); CREATE UNIQUE INDEX @_card ON @ {index}");
    // Each case: DDL, with `@` for the table and `$` for its usual columns, and a word of the expected error if any.
    let mut cases = vec![
        ("CREATE TABLE @ (id {key}, card varchar(200) UNIQUE)".to_owned(), unique),
        (indexed("(other, card)"), unique),
        (indexed("(other)"), None),
        ("CREATE TABLE @ ($); CREATE INDEX @_card ON @ (card)".to_owned(), None),
        ("CREATE TABLE @ (id {key}, card varchar(200) DEFAULT 'none')".to_owned(), default),
        ("CREATE TABLE @ (id {key}, card varchar(200) DEFAULT NULL)".to_owned(), None),
        (computed("lower(card)"), generated),
        (computed("replace(other, 'card', 'it''s \"card\"')"), None),
        (computed("CASE WHEN card IS NULL THEN 'no' ELSE 'yes' END"), None),
    ];
    if engine != Engine::Mysql {
        cases.extend([
            (indexed("(card) WHERE other IS NULL"), unique),
            (indexed("(other) WHERE card IS NOT NULL"), None),
            (indexed("(other) WHERE other <> 'card'"), None),
        ]);
    }
    if matches!(engine, Engine::Sqlite | Engine::Postgres) {
        cases.extend([
            (indexed("(lower(card))"), unique),
            (indexed("(lower(other))"), None),
            (indexed("(other) WHERE card <> 'none'"), unique),
        ]);
    }
    if engine == Engine::Postgres {
        let partitioned = "CREATE TABLE @ ($) PARTITION BY HASH (id);
            CREATE TABLE @_all PARTITION OF @ FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE UNIQUE INDEX ON @_all (card)";
        cases.extend([
            (indexed("(other) INCLUDE (card)"), None),
            ("CREATE TABLE @ ($, EXCLUDE USING hash (card WITH =))".to_owned(), unique),
            (partitioned.to_owned(), unique),
            ("CREATE DOMAIN @_type AS text DEFAULT 'none'; CREATE TABLE @ (card @_type)".to_owned(), default),
        ]);
    }
    let table = |(at, (sql, _)): (usize, &(String, _))| {
        sql.replace('@', &format!("t{at}")).replace('$', "id {key}, card varchar(200), other varchar(200)")
    };
    // Under NO_BACKSLASH_ESCAPES, MySQL refuses a quote within a generated column's string.
    let mode = engine.pick("", "", "SET sql_mode = '';", "");
    let schema = format!("{mode}{}", Vec::from_iter(cases.iter().enumerate().map(table)).join(";"));
    let project = Project::new(engine, &schema, "*.*.card { encrypt: aes-256-gcm; key-ref: main }").await;
    let report = project.with(&format!("encryption.keys.main = '{OLD_KEY}'")).fail(&["migrate"]);
    for (at, (sql, word)) in cases.iter().enumerate() {
        let refusal = report.split("\n\n").find(|problem| problem.contains(&format!(".t{at}` cannot be encrypted")));
        assert_eq!(refusal.is_some(), word.is_some(), "{sql}\n{report}");
        assert_contains(refusal.unwrap_or_default(), word.as_slice());
    }
}

async fn a_padded_column_decrypts_and_is_restored(engine: Engine) {
    let schema = "CREATE TABLE wallets (id {key}, card char(120), version integer);
        INSERT INTO wallets (card, version) VALUES ('old-secret-5678', 1)";
    let rules = format!(
        "{EMIT_ALL} wallets {{ {DEFERRABLE} }}
        *.*.card {{ encrypt: aes-256-gcm; key-ref: main; mask: last4; unmask-role: auditor }}"
    );
    let project = Project::new(engine, schema, &rules).await;
    let app = project.with(&format!("encryption.keys.main = '{OLD_KEY}'")).serve().await;
    assert_eq!(app.write_one("wallets_returning(update: {id: 1, version: 1}) { card }").await["card"], "••••5678");
    let written = app.mutate(r#"wallets(update: {id: 1, card: "new-secret ", version: 1}) changeSetId"#).await.data();
    assert_eq!(card(&app).await, "new-secret ");
    let history = app.as_user("ann", &["auditor"], "{ walletsHistory { data { after } } }").await;
    assert_contains(&history.text, &["new-secret "]);

    let undo = format!("undo(changeSetId: {}) {{ undoneRows }}", written["changeSetId"]);
    assert_eq!(app.write_one(&undo).await["undoneRows"], 1);
    assert_eq!(card(&app).await, "old-secret-5678");
    assert_no_plaintext(&app, &["wallets", "__history"]).await;
}

async fn an_encrypted_event_key_is_refused(engine: Engine) {
    let schema = "CREATE TABLE wallets (card varchar(200) NOT NULL)";
    let rules = "wallets { capture: log; emit-events: insert; event-key: card }
        *.*.card { encrypt: aes-256-gcm; key-ref: main }";
    let project = Project::new(engine, schema, rules).await.with(&format!("encryption.keys.main = '{OLD_KEY}'"));
    assert_contains(&project.fail(&["check"]), &["the `event-key` column `card`", "is encrypted"]);
}
