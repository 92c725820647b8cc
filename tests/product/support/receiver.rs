//! A webhook receiver that records every request, and responds as the test tells it to.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::net::TcpSocket;
use tokio::sync::watch;

use super::eventually;

#[derive(Clone)]
pub struct Request {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    /// The request's one event, or all events of a batch.
    pub events: Vec<Value>,
    pub at: Instant,
    pub is_accepted: bool,
}

pub enum Answer {
    Status(u16),
    WithHeader(u16, &'static str, &'static str),
    /// Does not respond until the test sets a rule that returns another answer.
    Hang,
    /// Sends 200, and a body that never ends.
    Stall,
}

type Rule = Box<dyn Fn(&Request) -> Answer + Send + Sync>;

struct Shared {
    rule: watch::Sender<Rule>,
    requests: Mutex<Vec<Request>>,
    accepted: Mutex<Vec<Value>>,
}

pub struct Receiver {
    pub url: String,
    shared: Arc<Shared>,
    /// Bound but not listening: reserves the port while connections to it are refused.
    socket: Mutex<Option<TcpSocket>>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn has_subject(&self, subject: &str) -> bool {
        self.events.iter().any(|event| event["subject"] == subject)
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.events.iter().any(|event| event["id"] == id)
    }
}

impl Receiver {
    pub fn start() -> Self {
        let receiver = Self::unreachable();
        receiver.listen();
        receiver
    }

    pub fn unreachable() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let rule = watch::Sender::<Rule>::new(Box::new(|_| Answer::Status(200)));
        Self {
            url: format!("http://{}/events", socket.local_addr().unwrap()),
            shared: Arc::new(Shared { rule, requests: Mutex::default(), accepted: Mutex::default() }),
            socket: Mutex::new(Some(socket)),
        }
    }

    pub fn listen(&self) {
        let listener = self.socket.lock().unwrap().take().unwrap().listen(1024).unwrap();
        let router = Router::new().fallback(receive).layer(DefaultBodyLimit::disable()).with_state(self.shared.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
    }

    pub fn answer(&self, rule: impl Fn(&Request) -> Answer + Send + Sync + 'static) {
        self.shared.rule.send_modify(|current| *current = Box::new(rule));
    }

    /// Responds with `status` to requests that match, and accepts all others.
    pub fn refuse(&self, status: u16, matches: impl Fn(&Request) -> bool + Send + Sync + 'static) {
        self.answer(move |request| Answer::Status(if matches(request) { status } else { 200 }));
    }

    pub fn accept_all(&self) {
        self.answer(|_| Answer::Status(200));
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub fn count(&self, matches: impl Fn(&Request) -> bool) -> usize {
        self.shared.requests.lock().unwrap().iter().filter(|request| matches(request)).count()
    }

    pub async fn await_requests(&self, count: usize, matches: impl Fn(&Request) -> bool) {
        eventually(&format!("{count} requests"), async || (self.count(&matches) >= count).then_some(())).await;
    }

    /// Returns the events accepted since the last call, in order of arrival.
    pub fn take_accepted(&self) -> Vec<Value> {
        std::mem::take(&mut self.shared.accepted.lock().unwrap())
    }

    pub async fn await_accepted(&self, count: usize) -> Vec<Value> {
        let accepted = || self.shared.accepted.lock().unwrap().len();
        eventually(&format!("{count} events"), async || (accepted() >= count).then_some(())).await;
        self.take_accepted()
    }
}

async fn receive(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap, body: String) -> Response {
    let events = match serde_json::from_str(&body).unwrap_or_default() {
        Value::Array(events) => events,
        event => vec![event],
    };
    let request = Request { path: uri.path().into(), headers, body, events, at: Instant::now(), is_accepted: false };
    let index = {
        let mut requests = shared.requests.lock().unwrap();
        requests.push(request.clone());
        requests.len() - 1
    };
    let mut rule = shared.rule.subscribe();
    let response = loop {
        let answer = rule.borrow_and_update()(&request);
        match answer {
            Answer::Hang => rule.changed().await.unwrap(),
            Answer::Stall => return Body::from_stream(stream::pending::<std::io::Result<String>>()).into_response(),
            Answer::WithHeader(status, name, value) => {
                break (StatusCode::from_u16(status).unwrap(), [(name, value)]).into_response();
            }
            // Echo the payload, so that tests can check that a response body never reaches Afterword's log.
            Answer::Status(status) => break (StatusCode::from_u16(status).unwrap(), request.body).into_response(),
        }
    };
    if response.status().is_success() {
        shared.requests.lock().unwrap()[index].is_accepted = true;
        shared.accepted.lock().unwrap().extend(request.events);
    }
    response
}
