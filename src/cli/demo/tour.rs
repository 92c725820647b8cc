//! The demo's scripted writes, sent over HTTP like any client's.

use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::{Client, Url};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::receiver::Received;
use crate::cli::say;
use crate::problem::without_controls;
use crate::runtime::http_client;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Tour {
    client: Client,
    pub url: Url,
    pub token: String,
    pub events: mpsc::Receiver<Received>,
}

pub fn print_event(event: &Received) -> anyhow::Result<()> {
    say(without_controls(&format!("   ✓ verified event {}  {}  {}", event.id, event.event_type, event.data)))
}

impl Tour {
    pub fn new(url: Url, token: String, events: mpsc::Receiver<Received>) -> anyhow::Result<Self> {
        Ok(Self { client: http_client::build(&url, TIMEOUT)?, url, token, events })
    }

    pub async fn run(&mut self) -> anyhow::Result<()> {
        let new_customer = r#"customers(insert: {name: "Example Ltd", email: "orders@example.com"})"#;
        let customer = self.write("A row and its event commit together.", new_customer, 1).await?;

        let items = r#"[{sku: "tea", qty: 2, price_cents: 450}, {sku: "mug", qty: 1, price_cents: 1200}]"#;
        let new_order = format!("orders(sync: {{customer_id: {customer}, order_items: {items}}})");
        let title = "An order and its items, in one transaction. Only events of one row are ordered.";
        let order = self.write(title, &new_order, 3).await?;

        let ship = format!(r#"orders(update: {{id: {order}, status: "shipped"}})"#);
        self.write("By the rules, an update of an order carries only what changed.", &ship, 1).await?;

        let item = |qty: i32| format!(r#"{{insert: {{order_id: {order}, sku: "pot", qty: {qty}, price_cents: 900}}}}"#);
        let refused = format!("order_items_batch(actions: [{}, {}])", item(1), item(0));
        let response = self.send("A batch that fails half-way leaves no row and no event.", &refused).await?;
        let error = &response["errors"][0];
        ensure!(error["extensions"]["code"] == "CONSTRAINT", "the batch was not refused: {response}");
        say(format!("   ✗ CONSTRAINT  {}", error["message"].as_str().unwrap_or_default()))?;

        let delete = format!("orders(delete: {{id: {order}}})");
        self.write("Rows that a delete cascades to get their events too.", &delete, 3).await?;
        self.undo_and_review(&customer).await
    }

    async fn undo_and_review(&mut self, customer: &Value) -> anyhow::Result<()> {
        let price = self.write("Prices are deferrable.", r#"prices(insert: {sku: "tea", cents: 450})"#, 1).await?;
        let typo = format!("prices(update: {{id: {price}, cents: 4, version: 1}}) changeSetId");
        let title = "So a slip of the finger opens a change set, like any write to them.";
        let set = self.write_for_data(title, &typo, 1).await?["changeSetId"].take();
        let undo = format!("undo(changeSetId: {set}) {{ undoneRows }}");
        self.write("Undo restores the row. Its event has gone out, so another compensates for it.", &undo, 1).await?;

        let refund = format!("refunds(insert: {{customer_id: {customer}, cents: 2100}}) changeSetId");
        let title = "A refund is stored at once, but its event is held for review.";
        let set = self.write_for_data(title, &refund, 0).await?["changeSetId"].take();
        say("   … held")?;
        let approve = format!("approveDeferredChangeSet(changeSetId: {set})");
        self.write("A caller with the role `finance` approves it.", &approve, 1).await.map(drop)
    }

    /// Creates dead letters, change sets and reviews, so that every page of the console has something to show.
    pub async fn seed_console(&mut self) -> anyhow::Result<()> {
        say(
            "\nFor the console: the warehouse refuses three shipments, a price slips, and three refunds wait for review.",
        )?;
        let mut shipment = Value::Null;
        for carrier in ["road", "rail", "air"] {
            shipment = self.write_quietly(&format!(r#"shipments(insert: {{carrier: "{carrier}"}})"#), 1).await?;
        }
        self.write_quietly(&format!(r#"shipments(update: {{id: {shipment}, status: "sent"}})"#), 1).await?;
        let price = self.write_quietly(r#"prices(insert: {sku: "mug", cents: 1200})"#, 1).await?;
        self.write_quietly(&format!("prices(update: {{id: {price}, cents: 120, version: 1}})"), 1).await?;
        let customer = self.write_quietly(r#"customers(insert: {name: "Sample & Co"})"#, 1).await?;
        for cents in [450, 1200, 98_000] {
            self.write_quietly(&format!("refunds(insert: {{customer_id: {customer}, cents: {cents}}})"), 0).await?;
        }
        Ok(())
    }

    async fn write_quietly(&mut self, field: &str, events: usize) -> anyhow::Result<Value> {
        let response = self.post(field).await?;
        Ok(self.await_events(response, events, |_| Ok(())).await?["result"].take())
    }

    async fn send(&self, title: &str, field: &str) -> anyhow::Result<Value> {
        say(format!("\n{title}\n   mutation {{ {field} }}"))?;
        self.post(field).await
    }

    async fn post(&self, field: &str) -> anyhow::Result<Value> {
        let body = json!({ "query": format!("mutation {{ result: {field} }}") }).to_string();
        let request =
            self.client.post(self.url.clone()).bearer_auth(&self.token).header("content-type", "application/json");
        Ok(serde_json::from_slice(&request.body(body).send().await?.bytes().await?)?)
    }

    async fn write(&mut self, title: &str, field: &str, events: usize) -> anyhow::Result<Value> {
        Ok(self.write_for_data(title, field, events).await?["result"].take())
    }

    async fn write_for_data(&mut self, title: &str, field: &str, events: usize) -> anyhow::Result<Value> {
        let response = self.send(title, field).await?;
        self.await_events(response, events, print_event).await
    }

    /// Waits for `events` events to arrive, then returns the response's data, whose first field is named `result`.
    async fn await_events(
        &mut self,
        mut response: Value,
        events: usize,
        on_event: fn(&Received) -> anyhow::Result<()>,
    ) -> anyhow::Result<Value> {
        ensure!(response.get("errors").is_none(), "the write failed: {response}");
        for _ in 0..events {
            on_event(&timeout(TIMEOUT, self.events.recv()).await.ok().flatten().context("an event did not arrive")?)?;
        }
        Ok(response["data"].take())
    }
}
