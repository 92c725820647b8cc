//! A JetStream stream as a destination.

use async_nats::jetstream::{self, stream};

use super::{Contents, Destination, Login, add_event_with_long_name};
use crate::support::{App, Nats, PASSWORD, certificate, url_with_login};

const STREAM: &str = "EVENTS";

struct Stream {
    nats: Nats,
    is_secure: bool,
}

#[tokio::test]
async fn conforms() {
    super::run(&mut Stream { nats: Nats::create("").await, is_secure: false }).await;
}

impl Stream {
    async fn restart_with(&mut self, settings: &str) {
        self.nats.server.crash();
        std::fs::write(self.nats.server.path("nats.conf"), settings).unwrap();
        self.nats.start().await;
    }

    async fn set_room(&self, room: Option<i64>) {
        let jetstream = jetstream::new(self.nats.client().await);
        let info = jetstream.get_stream(STREAM).await.unwrap().cached_info().clone();
        let max_messages = room.map_or(-1, |room| info.state.messages as i64 + room);
        let config = stream::Config { max_messages, discard: stream::DiscardPolicy::New, ..info.config };
        jetstream.update_stream(config).await.unwrap();
    }
}

impl Destination for Stream {
    const TOO_LARGE: Option<&str> = Some("larger than");
    const WRONG_PASSWORD: Option<&str> = Some("authorization");

    fn settings(&self) -> String {
        format!("type = 'nats'\nurl = 'nats://{}'\nstream = '{STREAM}'", self.nats.server.address())
    }

    async fn contents(&mut self) -> Contents {
        if self.is_secure {
            self.restart_with("").await;
        }
        Contents::Events(self.nats.events(STREAM).await)
    }

    async fn crash(&mut self) -> Option<&'static str> {
        self.nats.server.crash();
        Some("refused")
    }

    async fn start(&mut self) {
        self.nats.start().await;
    }

    fn hang(&mut self) {
        self.nats.server.signal("STOP");
    }

    async fn fill(&mut self) -> Option<&'static str> {
        self.set_room(Some(30)).await;
        Some("maximum messages")
    }

    async fn make_room(&mut self) {
        self.set_room(None).await;
    }

    async fn add_undeliverable(&mut self, app: &App) -> Option<&'static str> {
        add_event_with_long_name(app).await;
        Some("too long for a subject")
    }

    async fn secure(&mut self) -> bool {
        let (certificate, key) = (certificate("server.crt"), certificate("server.key"));
        self.restart_with(&format!(
            "authorization {{ user: ann, password: '{PASSWORD}', timeout: 60 }}
             tls {{ cert_file: '{certificate}', key_file: '{key}', timeout: 60 }}"
        ))
        .await;
        self.is_secure = true;
        true
    }

    fn secure_settings(&self, Login { host, password, .. }: &Login) -> String {
        format!("url = '{}'", url_with_login("tls", password, host, self.nats.server.port))
    }
}
