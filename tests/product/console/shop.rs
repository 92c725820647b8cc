//! The project on which change sets are found and decided.

use serde_json::{Value, json};

use crate::support::{EMIT_ALL, Engine, Project};

const SCHEMA: &str = "CREATE TABLE orders (id integer PRIMARY KEY, org text, status text, card text, version integer);
    CREATE TABLE items (id integer PRIMARY KEY, org text, order_id integer,
        FOREIGN KEY (order_id) REFERENCES orders (id) ON DELETE CASCADE);
    CREATE TABLE refunds (id {key}, org text, cents integer, version integer);
    CREATE TABLE payouts (id {key}, org text, cents integer, version integer)";
pub const RULES: &str = "* { tenant-filter: org }
    orders, refunds, payouts { deferrable: enabled; undo-window: 1d; concurrency-token: version; history: enabled }
    orders { policy-actions: read, create(clerk), update(clerk), delete(clerk) }
    *.*.card { encrypt: aes-256-gcm; key-ref: main; mask: last4; unmask-role: auditor }
    refunds { hold-events: until-approved; approver-role: finance; self-approve: false }
    payouts { hold-events: until-approved; approver-role: treasury }";

pub async fn shop(engine: Engine) -> Project {
    let project = Project::new(engine, SCHEMA, &[EMIT_ALL, RULES].concat()).await;
    project.with("encryption.keys.main = 'AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE='")
}

/// May decide the refunds of others, but no payouts.
pub fn reviewer() -> Value {
    json!({"sub": "rita", "tenant_id": "acme", "roles": ["finance", "clerk"]})
}
