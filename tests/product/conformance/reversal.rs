//! Any operation followed by its undo restores every row, and an undo never overwrites a later write.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::undo::{DEFERRABLE, undo};
use crate::support::{App, EMIT_ALL, Engine};

on_every_database!(an_undo_restores_every_row_and_overwrites_no_later_write);

const TABLES: [&str; 3] = ["teams", "players", "awards"];

/// Rows by table and subject.
type Rows = BTreeMap<(String, String), Map<String, Value>>;

fn schema(engine: Engine) -> String {
    format!(
        "CREATE TABLE teams (id integer PRIMARY KEY, code integer UNIQUE, price numeric(12, 2), ratio double precision, doc jsonb,
            at timestamptz, raw {}, flag boolean, label text, version integer);
         CREATE TABLE players (id integer PRIMARY KEY, team integer REFERENCES teams ON DELETE CASCADE,
            coach integer REFERENCES players ON DELETE SET NULL, label text, version integer);
         CREATE TABLE awards (player integer REFERENCES players ON DELETE CASCADE, year integer, label text,
            sponsor integer REFERENCES teams (code) ON DELETE SET NULL ON UPDATE CASCADE, PRIMARY KEY (player, year))",
        engine.bytes()
    )
}

async fn tables(app: &App) -> Rows {
    let query = "{ teams { data { id code price ratio doc at raw flag label version } }
        players { data { id team coach label version } } awards { data { player year label sponsor } } }";
    let data = app.query(query).await.data();
    let rows =
        TABLES.iter().flat_map(|&table| data[table]["data"].as_array().unwrap().iter().map(move |row| (table, row)));
    let subject = |row: &Value| {
        if row["id"].is_null() { format!("{}:{}", row["player"], row["year"]) } else { row["id"].to_string() }
    };
    rows.map(|(table, row)| ((table.to_owned(), subject(row)), row.as_object().unwrap().clone())).collect()
}

fn without_tokens(mut copy: Rows) -> Rows {
    copy.values_mut().for_each(|row| _ = row.remove("version"));
    copy
}

/// Returns a random mutation field that is usually valid against `now`, and advances the tokens in `now` to match.
fn field(random: &mut fastrand::Rng, table: &str, now: &mut Rows) -> String {
    let (id, small) = (random.u8(1..4), ["null", "1", "2", "3"]);
    let columns: &[(&str, &[&str])] = match table {
        "teams" => &[
            ("code", &small),
            ("price", &["null", "19.99", "0.5"]),
            ("ratio", &["0.1", r#""Infinity""#, r#""NaN""#]),
            ("doc", &["null", r#"{a: [1, null]}"#, r#""text""#]),
            ("at", &["null", r#""2024-02-29T13:45:30.123456+02:00""#]),
            ("raw", &["null", r#""/wA=""#]),
            ("flag", &["true", "false"]),
        ],
        "players" => &[("team", &small), ("coach", &small), ("label", &["null", r#""é'\"""#])],
        _ => &[("sponsor", &small)],
    };
    let mut values = String::new();
    for (name, all) in columns {
        if random.bool() {
            values += &format!("{name}: {} ", all[random.usize(..all.len())]);
        }
    }
    if table == "awards" {
        return format!("awards(upsert: {{player: {id}, year: {}, {values}}})", random.u8(1..3));
    }
    let name = (table.to_owned(), id.to_string());
    let Some(version) = now.get(&name).map(|row| row["version"].as_i64().unwrap()) else {
        now.insert(name, Map::from_iter([("version".into(), json!(1))]));
        return format!("{table}(insert: {{id: {id}, {values}}})");
    };
    if random.u8(..4) == 0 {
        now.remove(&name);
        return format!("{table}(delete: {{id: {id}}})");
    }
    now.get_mut(&name).unwrap()["version"] = json!(version + i64::from(!values.is_empty()));
    format!("{table}(update: {{id: {id}, version: {version}, {values}}})")
}

/// Runs a random operation. Returns its change set's id, if it succeeded and opened one.
async fn operate(app: &App, random: &mut fastrand::Rng, choices: &[&str]) -> Option<Value> {
    let (mut now, mut fields) = (tables(app).await, String::new());
    for at in 0..random.u8(1..5) {
        let table = choices[random.usize(..choices.len())];
        fields += &format!("f{at}: {} ", field(random, table, &mut now));
    }
    let mut reply = app.mutate(&format!("{fields} changeSetId")).await.json;
    let has_code = |code: &&str| reply["errors"][0]["extensions"]["code"] == *code;
    assert!(["CONSTRAINT", "CONFLICT", "BAD_INPUT"].iter().any(has_code) || reply["errors"].is_null(), "{reply}");
    reply["data"].get_mut("changeSetId").map(Value::take).filter(|set| !set.is_null())
}

async fn apply_events(app: &App, copy: &mut Rows) {
    app.db.await_count("__outbox WHERE dispatched_at IS NULL AND coalesce(state, '') <> 'suppressed'", 0).await;
    for event in app.receiver.take_accepted() {
        let (table, data) =
            (event["source"].as_str().unwrap().rsplit('.').next().unwrap(), event["data"].as_object().unwrap().clone());
        let name = (table.to_owned(), event["subject"].as_str().unwrap().to_owned());
        let is_only_the_key = data.keys().all(|field| ["id", "player", "year"].contains(&&**field));
        match event["type"].as_str().unwrap().rsplit('.').next().unwrap() {
            "delete" => _ = copy.remove(&name),
            "compensate" if is_only_the_key => _ = copy.remove(&name),
            _ => copy.entry(name).or_default().extend(data),
        }
    }
}

async fn an_undo_restores_every_row_and_overwrites_no_later_write(engine: Engine) {
    let app = App::start(
        engine,
        &engine.simplify_cascades(&schema(engine)).await,
        &format!("{EMIT_ALL} teams, players {{ {DEFERRABLE} }} teams {{ event-payload: changed }}"),
    )
    .await;
    let (mut random, mut copy, mut undone) = (fastrand::Rng::with_seed(1), Rows::new(), [0, 0]);
    for turn in 0..200 {
        operate(&app, &mut random, &TABLES).await;
        let before = tables(&app).await;
        let Some(set) = operate(&app, &mut random, &TABLES[..2]).await else { continue };
        if turn % 2 == 0 {
            assert_eq!(undo(&app, &set).await[1], 0, "turn {turn}");
            assert_eq!(without_tokens(tables(&app).await), without_tokens(before), "turn {turn}");
            undone[0] += 1;
        } else {
            let left = tables(&app).await;
            operate(&app, &mut random, &TABLES).await;
            let by_hand = format!("UPDATE awards SET label = 'turn {turn}' WHERE player = {}", random.u8(1..4));
            app.db.run(&by_hand).await;
            let later = tables(&app).await;
            undone[1] += undo(&app, &set).await[1].min(1);
            let after = tables(&app).await;
            for name in left.keys().chain(later.keys()).filter(|name| left.get(name) != later.get(name)) {
                assert_eq!(after.get(name), later.get(name), "turn {turn}: {name:?} was overwritten");
            }
            app.db.run("UPDATE awards SET label = NULL").await;
        }
        if turn % 8 < 2 {
            apply_events(&app, &mut copy).await;
            assert_eq!(without_tokens(copy.clone()), without_tokens(tables(&app).await), "turn {turn}");
        }
    }
    assert!(undone[0] > 20 && undone[1] > 4, "{undone:?} clean and conflicting undos are too few to show much");
}
