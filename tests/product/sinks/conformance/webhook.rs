//! A webhook receiver as a destination.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

use super::{Contents, Destination, Login, OVERSIZED, add_event_with_long_name};
use crate::support::{Answer, App, Gateway, PASSWORD, Receiver};

struct Webhook {
    receiver: Receiver,
    plain: Gateway,
    tls: Gateway,
    events: Vec<Value>,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn conforms() {
    let receiver = Receiver::start();
    let address = receiver.url.split('/').nth(2).unwrap();
    let (plain, tls) = (Gateway::plain(address).await, Gateway::tls(address).await);
    let mut webhook = Webhook { receiver, plain, tls, events: Vec::new() };
    webhook.make_room().await;
    super::run(&mut webhook).await;
}

impl Destination for Webhook {
    const TOO_LARGE: Option<&str> = Some("HTTP 413");

    fn settings(&self) -> String {
        format!("type = 'webhook'\nurl = 'http://127.0.0.1:{}'", self.plain.port)
    }

    async fn contents(&mut self) -> Contents {
        self.events.extend(self.receiver.take_accepted());
        Contents::Events(self.events.clone())
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.plain.close().await;
        Some("refused")
    }

    async fn start(&mut self) {
        self.receiver.accept_all();
        self.plain.open().await;
    }

    fn hang(&mut self) {
        self.receiver.answer(|_| Answer::Hang);
    }

    async fn fill(&mut self) -> Option<&'static str> {
        // Refusals alternate with acceptances at first, so that a key's later event could pass an earlier one.
        let count = AtomicUsize::new(0);
        self.receiver.refuse(429, move |_| {
            let count = count.fetch_add(1, Ordering::Relaxed);
            count > 60 || count % 2 == 1
        });
        Some("HTTP 429")
    }

    async fn make_room(&mut self) {
        self.receiver.answer(|request| match request.events[0]["source"].as_str() {
            _ if request.body.len() > OVERSIZED => Answer::Status(413),
            Some("main.counters") => Answer::Status(200),
            _ => Answer::Status(422),
        });
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        add_event_with_long_name(app).await;
        Some("HTTP 422")
    }

    async fn secure(&mut self) -> bool {
        self.receiver.refuse(401, |request| request.header("authorization") != PASSWORD);
        true
    }

    fn secure_settings(&self, Login { host, password, .. }: &Login) -> String {
        format!("url = 'https://{host}:{}'\nheaders.Authorization = '{password}'", self.tls.port)
    }
}
