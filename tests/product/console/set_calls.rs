//! The console's `sets.*` calls.

use serde_json::json;

use super::{operator, pluck, project, write};
use crate::support::Engine;

on_every_database!(change_sets_come_a_page_at_a_time);

async fn change_sets_come_a_page_at_a_time(engine: Engine) {
    let app = project(engine).await.serve().await;
    for _ in 0..4 {
        write(&app, "acme", "prices(insert: {cents: 1})").await;
    }
    let ask = async |call, input| app.console(&operator(Some("acme")), call, input).await.ok_json();
    ask("sets.undo", json!({"id": "2"})).await;
    for (state, pages) in [(None, json!([["4", "3"], ["2", "1"]])), (Some("held"), json!([["4", "3"], ["1"]]))] {
        let first = pluck(&ask("sets.list", json!({"state": state, "limit": 2})).await, "id");
        let second = pluck(&ask("sets.list", json!({"state": state, "limit": 2, "before": first[1]})).await, "id");
        assert_eq!(json!([first, second]), pages);
    }
    for call in ["sets.list", "sets.queue"] {
        assert_eq!(app.console(&operator(Some("ACME")), call, json!({})).await.ok_json(), json!([]));
    }
    for call in ["sets.show", "sets.undo", "sets.approve", "sets.reject"] {
        assert_eq!(app.console(&operator(Some("ACME")), call, json!({"id": "1"})).await.status, 404, "{call}");
    }
}
