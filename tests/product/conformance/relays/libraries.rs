//! Runs the rules of `docs/outbox-libraries.md` on tables with the columns that those libraries use.

use regex::Regex;
use serde_json::{Value, json};

use crate::log::logged;
use crate::support::{App, Engine};

on_every_log!(the_rules_of_the_manual_relay_each_library_from_the_log);
on!(the_rules_of_the_manual_poll_each_library_that_allows_it, postgres Postgres, mysql Mysql);
on!(the_polling_rules_work_on_a_database_without_a_log, sqlite Sqlite; true);

const PAGE: &str = include_str!("../../../../docs/outbox-libraries.md");

struct Library {
    /// Its heading in the manual.
    name: &'static str,
    table: &'static str,
    columns: &'static str,
    /// The columns that the library fills, and their values, in which `#` is the row's number.
    row: [&'static str; 2],
    /// The event's `type`, `subject` and `data`.
    event: [&'static str; 3],
    /// What a delivered row satisfies, for a library that has rules to poll. Empty if such a row is deleted.
    delivered: Option<&'static str>,
}

const PAYLOAD: &str = r#"{"n": #}"#;

const LIBRARIES: [Library; 10] = [
    Library {
        name: "Debezium",
        table: "outboxevent",
        columns: "id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
            type varchar(255) NOT NULL, payload jsonb",
        row: ["id, aggregatetype, aggregateid, type, payload", "{uuid}, 'order', '7', 'OrderPaid', {payload}"],
        event: ["OrderPaid", "7", PAYLOAD],
        delivered: None,
    },
    Library {
        name: "Eventuate Tram",
        table: "message",
        columns: "id varchar(255) PRIMARY KEY, destination text NOT NULL, headers text NOT NULL, payload text NOT NULL,
            published smallint DEFAULT 0, message_partition smallint, creation_time bigint",
        row: [
            "id, destination, headers, payload",
            r#"'0000018d0000000#-0242ac1200050000', 'shop.Order',
               '{"PARTITION_ID":"7","event-aggregate-id":"7","event-type":"shop.OrderPaid"}', {payload}"#,
        ],
        event: ["shop.OrderPaid", "7", PAYLOAD],
        delivered: Some("published = 1"),
    },
    Library {
        name: "Spring Modulith",
        table: "event_publication",
        columns: "id uuid PRIMARY KEY, listener_id text NOT NULL, event_type text NOT NULL,
            serialized_event text NOT NULL, publication_date timestamptz NOT NULL, completion_date timestamptz NULL",
        row: [
            "id, listener_id, event_type, serialized_event, publication_date",
            "{uuid}, 'shop.Listener.on(shop.OrderPaid)', 'shop.OrderPaid', {payload}, {time}",
        ],
        event: ["shop.OrderPaid", "", PAYLOAD],
        delivered: Some("published_at IS NOT NULL AND completion_date IS NULL"),
    },
    Library {
        name: "MassTransit",
        table: r#""OutboxMessage""#,
        columns: r#""SequenceNumber" {key}, "EnqueueTime" timestamptz NULL, "SentTime" timestamptz NOT NULL,
            "Headers" text, "OutboxId" uuid, "MessageId" uuid NOT NULL, "ContentType" varchar(256) NOT NULL,
            "MessageType" text NOT NULL, "Body" text NOT NULL, "ConversationId" uuid, "CorrelationId" uuid"#,
        row: [
            r#""SentTime", "MessageId", "ContentType", "MessageType", "Body", "CorrelationId""#,
            r#"{time}, {uuid}, 'application/vnd.masstransit+json', 'urn:message:Shop:OrderPaid',
               '{"message": {"n": #}}', '00000000-0000-0000-0000-000000000007'"#,
        ],
        event: ["urn:message:Shop:OrderPaid", "00000000-0000-0000-0000-000000000007", r#"{"message": {"n": #}}"#],
        delivered: Some(""),
    },
    Library {
        name: "DotNetCore.CAP",
        table: "cap.published",
        columns: r#""Id" bigint PRIMARY KEY, "Version" varchar(20) NOT NULL, "Name" varchar(200) NOT NULL,
            "Content" text, "Retries" integer NOT NULL, "Added" timestamp NOT NULL, "ExpiresAt" timestamp,
            "StatusName" varchar(50) NOT NULL"#,
        row: [
            r#""Id", "Version", "Name", "Content", "Retries", "Added", "StatusName""#,
            r#"175000000000000000#, 'v1', 'order.paid', '{"Headers": {}, "Value": #}', 0, {time}, 'Scheduled'"#,
        ],
        event: ["order.paid", "", r#"{"Headers": {}, "Value": #}"#],
        delivered: Some(r#"published_at IS NOT NULL AND "StatusName" = 'Scheduled'"#),
    },
    Library {
        name: "Symfony Messenger",
        table: "outbox_messages",
        columns: "id {key}, body text NOT NULL, headers text NOT NULL, queue_name varchar(190) NOT NULL,
            created_at timestamp(0) NOT NULL, available_at timestamp(0) NOT NULL,
            delivered_at timestamp(0) DEFAULT NULL",
        row: [
            "body, headers, queue_name, created_at, available_at",
            r#"{payload}, '{"type":"App\\OrderPaid","Content-Type":"application\/json"}', 'default', {time}, {time}"#,
        ],
        event: [r"App\OrderPaid", "", PAYLOAD],
        delivered: Some(""),
    },
    Library {
        name: "Watermill",
        table: "watermill_orders",
        columns: r#""offset" {offset}, "uuid" varchar(36) NOT NULL,
            created_at timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP, payload json DEFAULT NULL,
            metadata json DEFAULT NULL{transaction}"#,
        row: [r#""uuid", payload, metadata"#, r#"{uuid}, {payload}, '{"name": "main.OrderPaid"}'"#],
        event: ["main.OrderPaid", "", PAYLOAD],
        delivered: Some("published_at IS NOT NULL"),
    },
    Library {
        name: "Rails: sbmt-outbox",
        table: "order_outbox_items",
        columns: r#"id {key}, "uuid" uuid NOT NULL, event_name varchar(255) NOT NULL, event_key varchar(255) NOT NULL,
            bucket integer NOT NULL, status integer NOT NULL DEFAULT 0, options jsonb, payload {bytes} NOT NULL,
            processed_at timestamp, created_at timestamp NOT NULL"#,
        row: [
            r#""uuid", event_name, event_key, bucket, payload, created_at"#,
            "{uuid}, 'order_paid', '7', 1, {payload}, {time}",
        ],
        event: ["order_paid", "7", PAYLOAD],
        delivered: Some("status = 2"),
    },
    Library {
        name: "Django: django-outbox-pattern",
        table: "published",
        columns: "id uuid PRIMARY KEY, version varchar(100), destination varchar(255) NOT NULL, body jsonb NOT NULL,
            added timestamptz NOT NULL, retry integer NOT NULL, status integer NOT NULL, headers jsonb NOT NULL",
        row: [
            "id, destination, body, added, retry, status, headers",
            "{uuid}, '/topic/paid', {payload}, {time}, 0, 1, '{}'",
        ],
        event: ["/topic/paid", "", PAYLOAD],
        delivered: Some("status = 2"),
    },
    Library {
        name: "Node.js: pg-transactional-outbox",
        table: "outbox",
        columns: "id uuid PRIMARY KEY, aggregate_type text NOT NULL, aggregate_id text NOT NULL,
            message_type text NOT NULL, segment text, payload jsonb NOT NULL, metadata jsonb,
            created_at timestamptz NOT NULL, processed_at timestamptz NULL, abandoned_at timestamptz NULL",
        row: [
            "id, aggregate_type, aggregate_id, message_type, payload, created_at",
            "{uuid}, 'order', '7', 'order_paid', {payload}, {time}",
        ],
        event: ["order_paid", "7", PAYLOAD],
        delivered: Some("processed_at IS NOT NULL"),
    },
];

fn has_schemas(engine: Engine) -> bool {
    matches!(engine, Engine::Postgres | Engine::SqlServer)
}

impl Library {
    /// Returns each set of rules that the manual gives.
    fn rule_sets(&self) -> Vec<&'static str> {
        let (_, rest) = PAGE.split_once(&format!("\n## {}\n", self.name)).expect(self.name);
        let section = rest.split("\n## ").next().unwrap();
        section.split("```").filter_map(|block| block.strip_prefix("css")).collect()
    }

    /// Returns the rules with `relay: mode`, or else the only ones.
    fn rules(&self, mode: &str) -> &'static str {
        let sets = self.rule_sets();
        sets.iter().find(|rules| rules.contains(&format!("relay: {mode}"))).unwrap_or(&sets[0])
    }

    /// MySQL and SQLite have no schemas within a database, so CAP puts the dot in the table's name there.
    fn table(&self, engine: Engine) -> &'static str {
        if !has_schemas(engine) && self.table == "cap.published" { r#""cap.published""# } else { self.table }
    }

    fn create(&self, engine: Engine) -> String {
        let transaction =
            r#", transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id(), PRIMARY KEY (transaction_id, "offset")"#;
        let [offset, transaction] = if engine == Engine::Mysql { ["{key}", ""] } else { ["bigserial", transaction] };
        let columns = self.columns.replace("{offset}", offset).replace("{transaction}", transaction);
        format!("CREATE TABLE {} ({});", self.table(engine), columns.replace("{bytes}", engine.bytes()))
    }

    fn insert(&self, engine: Engine, number: usize) -> String {
        let [columns, values] = self.row;
        let values = values
            .replace("{uuid}", "'00000000-0000-4000-8000-00000000000#'")
            .replace("{payload}", &format!("'{PAYLOAD}'"))
            .replace("{time}", "'2024-01-0#'")
            .replace('#', &number.to_string());
        format!("INSERT INTO {} ({columns}) VALUES ({values});", self.table(engine))
    }

    #[track_caller]
    fn assert_relayed(&self, app: &App, events: &[Value], number: usize) {
        let table = self.table.replace('"', "");
        let is_on_own_schema = has_schemas(app.db.engine) && table.contains('.');
        let source = if is_on_own_schema { table } else { app.db.expand_schema(&format!("{{schema}}.{table}")) };
        let own = events.iter().filter(|event| event["source"] == source);
        let own = Vec::from_iter(own.map(|event| json!([event["type"], event["subject"], event["data"]])));
        let [event_type, subject, data] = self.event;
        let data: Value = serde_json::from_str(&data.replace('#', &number.to_string())).unwrap();
        assert_eq!(own, [json!([event_type, Some(subject).filter(|it| !it.is_empty()), data])], "{}", self.name);
    }
}

/// Returns a schema in which each table has one row, and the manual's rules.
fn files(engine: Engine, libraries: &[&Library], mode: &str) -> (String, String) {
    let others =
        "CREATE TABLE watermill_offsets_orders (consumer_group varchar(255) PRIMARY KEY, offset_acked bigint);";
    let tables = libraries.iter().map(|library| library.create(engine) + &library.insert(engine, 1));
    let schema =
        format!("{}{others}{}", if has_schemas(engine) { "CREATE SCHEMA cap;" } else { "" }, String::from_iter(tables));
    let rules = String::from_iter(libraries.iter().map(|library| library.rules(mode)));
    (schema, if has_schemas(engine) { rules } else { rules.replace("cap.published", r#""cap.published""#) })
}

/// Asserts that the rows from before the start are relayed, and then a new row of each table.
async fn assert_relayed(app: &App, libraries: &[&Library]) {
    for number in [1, 2] {
        if number == 2 {
            app.db.run(&String::from_iter(libraries.iter().map(|it| it.insert(app.db.engine, number)))).await;
        }
        let events = app.receiver.await_accepted(libraries.len()).await;
        for library in libraries {
            library.assert_relayed(app, &events, number);
        }
    }
}

async fn the_rules_of_the_manual_relay_each_library_from_the_log(engine: Engine) {
    assert_eq!(PAGE.matches("```css").count(), LIBRARIES.iter().map(|it| it.rule_sets().len()).sum::<usize>());
    let libraries = Vec::from_iter(&LIBRARIES);
    let (schema, rules) = files(engine, &libraries, "log");
    let rules =
        Regex::new("relay-done: delete;?").unwrap().replace_all(&rules, "").replace("relay: poll", "relay: log");
    let app = logged(engine, &schema, &rules).await.serve().await;
    app.await_log_read().await;
    assert_relayed(&app, &libraries).await;
}

async fn the_rules_of_the_manual_poll_each_library_that_allows_it(engine: Engine) {
    assert_polled(engine, |library| library.rules("poll").contains("relay: poll")).await;
}

async fn the_polling_rules_work_on_a_database_without_a_log(engine: Engine) {
    assert_polled(engine, |library| library.rule_sets().len() > 1).await;
}

async fn assert_polled(engine: Engine, is_chosen: fn(&&Library) -> bool) {
    let libraries = Vec::from_iter(LIBRARIES.iter().filter(is_chosen));
    assert!(libraries.len() >= 3);
    let (schema, rules) = files(engine, &libraries, "poll");
    let app = App::start(engine, &schema, &rules).await;
    assert_relayed(&app, &libraries).await;
    for library in libraries {
        let table = library.table(engine);
        match library.delivered.expect(library.name) {
            "" => app.db.await_count(table, 0).await,
            condition => app.db.await_count(&format!("{table} WHERE {condition}"), 2).await,
        }
    }
}
