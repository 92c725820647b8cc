//! The promises that every kind of sink keeps. Each kind's receiving end is a `Destination`, and one test takes it
//! through all stages, since some servers are slow to start.

mod file;
mod kafka;
mod nats;
mod rabbitmq;
mod redis;
mod webhook;

use std::collections::BTreeSet;

use serde_json::Value;

use crate::conformance::delivery::{assert_ordered, first_deliveries, ids};
use crate::support::Engine::Sqlite;
use crate::support::{App, EMIT_ALL, Instance, PASSWORD, Process, Project, certificate, eventually};

const SCHEMA: &str = "CREATE TABLE counters (id {key}, n integer, pad text)";
const ROWS: usize = 20;
/// Every destination that has a limit is set up to refuse an event with this much padding.
const OVERSIZED: usize = 1_500_000;

/// What a destination holds.
pub enum Contents {
    /// CloudEvents, in the order of their arrival for each key.
    Events(Vec<Value>),
    /// The latest state of each row of `counters`, in any order.
    Rows(Vec<Value>),
}

/// How a sink is to connect over TLS.
pub struct Login<'a> {
    pub host: &'a str,
    /// The certificate that `SSL_CERT_FILE` names.
    pub authority: &'a str,
    /// That of the user `ann`.
    pub password: &'a str,
}

/// The receiving end of a sink. A cause is a part of the error that the sink is to store. A method that returns `None`
/// for its cause, as by default, says that its fault cannot happen to this kind.
pub trait Destination {
    /// The cause that an event of `OVERSIZED` bytes dies with, or `None` if it is delivered.
    const TOO_LARGE: Option<&str>;
    /// The cause of a wrong password, or `None` if that is not an outage.
    const WRONG_PASSWORD: Option<&str> = None;
    const CAN_HANG: bool = true;

    /// Returns the keys of the sink's table in `afterword.toml`.
    fn settings(&self) -> String;
    async fn contents(&mut self) -> Contents;
    /// Waits until a new sink has done what it does of its own accord.
    async fn await_start(&self, _app: &App) {}

    /// Ends the server at once. Returns `None` if the client waits for it without reporting a failure.
    async fn crash(&mut self) -> Option<&'static str>;
    async fn start(&mut self);
    /// Makes the server stop answering until `crash`, if `CAN_HANG`.
    fn hang(&mut self) {}

    /// Leaves room for at most a few dozen events.
    async fn fill(&mut self) -> Option<&'static str> {
        None
    }
    async fn make_room(&mut self) {}

    /// Adds one event that can never be delivered.
    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str>;

    /// Makes the server offer TLS and require `PASSWORD`, and returns whether it does.
    async fn secure(&mut self) -> bool {
        true
    }
    /// Like `settings`, for the time after `secure`.
    fn secure_settings(&self, login: &Login) -> String;
}

/// Adds an event whose table's name is too long for any subject, topic, routing key or stream.
async fn add_event_with_long_name(app: &App) {
    let table = "x".repeat(4000);
    app.db
        .run(&format!("INSERT INTO __outbox (aggregate, op, payload) VALUES ('main.{table}', 'insert', '{{}}')"))
        .await;
}

/// Serves a sink called `out`, for which one attempt is fatal, so that no outage can spend one unnoticed.
async fn serve(settings: &str) -> App {
    let sink = format!("sinks.hook = {{}}\n[sinks.out]\nmax-attempts = 1\ntimeout = '2m'\n{settings}");
    Project::new(Sqlite, SCHEMA, EMIT_ALL).await.with(&sink).serve().await
}

/// Waits for an event that has failed for this cause without spending an attempt.
async fn await_outage(app: &App, cause: &str) {
    let rows = format!("__afterword_deliveries WHERE attempts = 0 AND error LIKE '%{cause}%'");
    let is_there = async || (app.db.count(&rows).await > 0).then_some(());
    eventually(&format!("an outage with the cause {cause:?}"), is_there).await;
}

/// Returns each dead letter's cause, oldest first.
async fn causes_of_death(app: &App) -> Vec<String> {
    app.db.rows("SELECT error FROM __afterword_deliveries WHERE state = 'dead' ORDER BY event_id").await
}

pub async fn run<D: Destination>(destination: &mut D) {
    let app = serve(&destination.settings()).await;
    destination.await_start(&app).await;
    app.db.run(&String::from_iter((1..=ROWS).map(|id| format!("INSERT INTO counters VALUES ({id}, 0, '');")))).await;
    let mut suite = Suite { app, destination, dead: Vec::new() };
    suite.each_event_arrives_once_and_in_order().await;
    suite.an_oversized_event_dies_alone().await;
    suite.an_undeliverable_event_dies_alone().await;
    suite.a_full_destination_loses_nothing().await;
    suite.a_hang_and_a_crash_lose_nothing().await;
    suite.only_a_trusted_server_with_the_right_password_gets_events().await;
}

struct Suite<'a, D> {
    app: App,
    destination: &'a mut D,
    /// The causes of the dead letters that the stages so far have made.
    dead: Vec<&'static str>,
}

/// Returns the statements that change each row `times` times, and add the events. `pad` is an SQL expression.
fn changes(times: usize, pad: &str) -> String {
    format!(
        "UPDATE counters SET n = n + 1, pad = {pad};
         INSERT INTO __outbox (aggregate, op, payload)
         SELECT 'main.counters', 'update', json_object('id', id, 'n', n, 'pad', pad) FROM counters ORDER BY id;"
    )
    .repeat(times)
}

impl<D: Destination> Suite<'_, D> {
    async fn change_rows(&self, times: usize) {
        self.app.db.run(&format!("BEGIN IMMEDIATE; {} COMMIT", changes(times, "''"))).await;
    }

    /// Waits until nothing is pending. Asserts that only the expected events are dead, and that the destination has all
    /// others in order. Returns how many duplicates it has.
    async fn check(&mut self) -> usize {
        self.app.await_delivery().await;
        let causes = causes_of_death(&self.app).await;
        let is_expected = causes.iter().zip(&self.dead).all(|(cause, expected)| cause.contains(expected));
        assert!(is_expected && causes.len() == self.dead.len(), "{causes:?} are not {:?}", self.dead);
        match self.destination.contents().await {
            Contents::Events(all) => {
                let count = all.len();
                let events = first_deliveries(all);
                assert_ordered(&events);
                let expected = self.app.db.rows("SELECT id FROM __outbox WHERE NOT dead").await;
                let expected = BTreeSet::from_iter(expected.iter().map(|id| id.parse::<i64>().unwrap()));
                assert_eq!(BTreeSet::from_iter(ids(&events)), expected);
                count - events.len()
            }
            Contents::Rows(mut rows) => {
                rows.sort_by_key(|row| row["id"].as_i64());
                let rows = Vec::from_iter(rows.iter().map(|row| format!("{}|{}", row["id"], row["n"])));
                assert_eq!(rows, self.app.db.rows("SELECT id, n FROM counters ORDER BY id").await);
                0
            }
        }
    }

    async fn each_event_arrives_once_and_in_order(&mut self) {
        self.change_rows(5).await;
        assert_eq!(self.check().await, 0);
    }

    async fn an_oversized_event_dies_alone(&mut self) {
        let pad = format!("iif(id = {}, hex(zeroblob({})), '')", ROWS / 2, OVERSIZED / 2);
        self.app.db.run(&format!("BEGIN IMMEDIATE; {} COMMIT", changes(1, &pad))).await;
        self.app.await_delivery().await;
        self.dead.extend(D::TOO_LARGE);
        self.change_rows(1).await;
        assert_eq!(self.check().await, 0);
    }

    async fn an_undeliverable_event_dies_alone(&mut self) {
        self.change_rows(1).await;
        self.dead.extend(self.destination.add_undeliverable(&self.app).await);
        self.change_rows(1).await;
        assert_eq!(self.check().await, 0);
    }

    async fn a_full_destination_loses_nothing(&mut self) {
        let Some(cause) = self.destination.fill().await else { return };
        self.change_rows(8).await;
        await_outage(&self.app, cause).await;
        self.destination.make_room().await;
        self.check().await;
    }

    async fn set_timeout(&mut self, timeout: &str) {
        self.app.configure(&format!("sinks.out.timeout = '{timeout}'"));
        assert!(self.app.reload().await);
    }

    async fn a_hang_and_a_crash_lose_nothing(&mut self) {
        if D::CAN_HANG {
            self.set_timeout("1s").await;
        }
        // The destination is to keep these through its crash.
        self.change_rows(2).await;
        self.app.await_delivery().await;
        if D::CAN_HANG {
            self.destination.hang();
            self.change_rows(2).await;
            await_outage(&self.app, "timed out").await;
        }
        let cause = self.destination.crash().await;
        if D::CAN_HANG {
            self.set_timeout("2m").await;
        }
        self.change_rows(2).await;
        if let Some(cause) = cause {
            await_outage(&self.app, cause).await;
        }
        self.destination.start().await;
        self.check().await;
    }

    async fn only_a_trusted_server_with_the_right_password_gets_events(&mut self) {
        self.app.process.kill();
        if !self.destination.secure().await {
            return;
        }
        self.change_rows(1).await;
        let (trusted, other) = (certificate("ca.crt"), certificate("other-ca.crt"));
        let right = Login { host: "localhost", authority: &trusted, password: PASSWORD };
        for (login, cause) in [
            (Login { authority: &other, ..right }, Some("certificate")),
            (Login { host: "127.0.0.1", ..right }, Some("certificate")),
            (Login { password: "hunter2@wrong", ..right }, D::WRONG_PASSWORD),
        ] {
            let Some(cause) = cause else { continue };
            self.restart_with(&login, "1s").await;
            await_outage(&self.app, cause).await;
            assert_eq!(self.app.db.count("__outbox WHERE dispatched_at IS NULL AND NOT dead").await, ROWS);
            assert_eq!(self.app.db.count("__afterword_deliveries WHERE error LIKE '%hunter2%'").await, 0);
        }
        self.restart_with(&right, "2m").await;
        self.check().await;
        self.assert_no_password_is_logged();
    }

    fn assert_no_password_is_logged(&self) {
        assert!(!self.app.log().contains("hunter2"), "{}", self.app.log());
    }

    async fn restart_with(&mut self, login: &Login<'_>, timeout: &str) {
        self.app.process.kill();
        self.assert_no_password_is_logged();
        self.app.db.run("UPDATE __afterword_deliveries SET error = NULL WHERE state <> 'dead'").await;
        let settings = self.destination.secure_settings(login);
        self.app.configure(&format!("[sinks.out]\ntimeout = '{timeout}'\n{settings}"));
        let mut command = self.app.command(&["serve"]);
        command.env("SSL_CERT_FILE", login.authority);
        self.app.process = Instance::ready(Process::spawn(&mut command, self.app.path("serve.log"))).await.process;
    }
}
