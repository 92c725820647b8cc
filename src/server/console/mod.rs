//! `/console`: serves the static pages, and the JSON calls that they make for operators and reviewers.

/// Embeds files of `pages/`, each with its name.
macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("pages/", $name)))),*] };
}

mod access;
mod change_sets;
mod delivery;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use bytesize::ByteSize;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::assets::{CSS, HTML, SCRIPT, asset};
use super::graphql::log_failure;
use super::http::{Client, ReceiveError, response_body};
use super::{Generation, ServerState, reload};
use crate::api::caller::Context;
use crate::config::DatabaseConfig;
use crate::db::Deadline;
use crate::deployment::Deployment;
use crate::error::{Code, Error, Result, excerpt};
use crate::runtime::memory::Reservation;

const MAX_BODY: usize = 64 << 10;
/// The limit for each kind of call. Further calls wait, which leaves most database connections to the API and delivery.
const MAX_CONCURRENT_CALLS: usize = 4;

type Files = &'static [(&'static str, &'static str)];

const SHARED_FILES: Files = files![
    "console.css",
    "main.js",
    "actions.js",
    "api.js",
    "dom.js",
    "filters.js",
    "poll.js",
    "selection.js",
    "session.js",
    "words.js"
];
const DELIVERY_FILES: Files =
    files!["delivery.css", "delivery.js", "overview.js", "search.js", "events.js", "event.js", "dead.js"];

struct Console {
    running: Arc<ServerState>,
    /// Limits the `delivery.*` calls, which use delivery's database connections.
    delivery_permits: Arc<Semaphore>,
    /// Limits the `sets.*` calls, which use the API's database connections and may wait for locks.
    change_set_permits: Arc<Semaphore>,
}

/// One API request from a page, by an authenticated caller.
struct Call<'a> {
    name: &'a str,
    body: &'a [u8],
    running: &'a ServerState,
    deployment: &'a Deployment,
    context: Context<'a>,
    memory: &'a Reservation,
    has_acted: AtomicBool,
}

pub fn routes(running: Arc<ServerState>) -> Router {
    let delivery_pool = running.deployment().config.database.as_ref().map_or(2, DatabaseConfig::delivery_pool);
    let delivery_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS.min(delivery_pool / 2)));
    let change_set_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS));
    Router::new()
        .route("/console", get(page))
        // The page's links are relative, so that a proxy may put it under any path.
        .route("/console/", get(Redirect::temporary("../console")))
        .route("/console/{file}", get(file))
        .route("/console/api/{call}", post(call))
        .with_state(Arc::new(Console { running, delivery_permits, change_set_permits }))
}

async fn page(State(console): State<Arc<Console>>, headers: HeaderMap) -> Response {
    match access::check_host(&console.running.deployment(), &headers) {
        Ok(()) => asset(HTML, include_str!("pages/console.html")),
        Err(error) => (StatusCode::FORBIDDEN, error.message).into_response(),
    }
}

async fn file(Path(name): Path<String>) -> Response {
    match [SHARED_FILES, DELIVERY_FILES, change_sets::FILES].into_iter().flatten().find(|(known, _)| *known == name) {
        Some((_, text)) => asset(if name.ends_with(".css") { CSS } else { SCRIPT }, text),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

async fn call(
    State(console): State<Arc<Console>>,
    Extension(client): Extension<Arc<Client>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (status, body) = match console.answer(&client, name, &headers, body).await {
        Ok(body) => (StatusCode::OK, body),
        Err(error) => {
            log_failure(&error);
            let is_in_doubt = error.is_in_doubt();
            let body = json!({ "code": error.code.as_str(), "message": error.message, "is_in_doubt": is_in_doubt });
            (status_for(error.code), body.to_string().into())
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "application/json"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (status, headers, body).into_response()
}

fn status_for(code: Code) -> StatusCode {
    match code {
        Code::BadInput => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::AccessDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Conflict | Code::Expired | Code::Constraint => StatusCode::CONFLICT,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl Console {
    async fn answer(&self, client: &Client, name: String, headers: &HeaderMap, body: Body) -> Result<Body> {
        let Generation { deployment, authenticator, .. } = self.running.current.borrow().clone();
        let deadline = Deadline::after(deployment.config.limits.request_time);
        let caller = access::caller(&deployment, authenticator.as_deref(), headers).await?;
        let limits = &deployment.config.limits;
        let received = client.receive(body, MAX_BODY, limits, deadline.at).await.map_err(|error| match error {
            ReceiveError::TooLarge => {
                Error::new(Code::TooLarge, format!("a call may hold {}", ByteSize::b(MAX_BODY as u64)))
            }
            ReceiveError::CutShort(error) | ReceiveError::TimedOut(error) | ReceiveError::Busy(error) => error,
        })?;
        let permits = if name.starts_with("sets.") { &self.change_set_permits } else { &self.delivery_permits };
        // The pages poll `session` to learn whether the server answers, so it never waits behind other calls.
        let permit = timeout_at(deadline.at, permits.clone().acquire_many_owned(u32::from(name != "session")));
        let permit = permit.await.map_err(|_| deadline.timeout_error())?;
        let running = self.running.clone();
        let memory = client.response_memory(limits);
        // Spawn a task, so that the call runs to completion even if the caller disconnects.
        let task = tokio::spawn(async move {
            let _permit = permit;
            let received = received;
            let mut deployment = deployment;
            loop {
                let call = Call {
                    name: &name,
                    body: &received.body,
                    running: &running,
                    deployment: &deployment,
                    context: deployment.context(&caller, deadline),
                    memory: &memory,
                    has_acted: AtomicBool::new(false),
                };
                let error = match memory.run(deadline.at, || call.answer_within_memory()).await {
                    Ok(answer) => return Ok(response_body(answer.into(), memory)),
                    Err(error) => error,
                };
                // A failed `sets.*` call has committed nothing, so retry it if the cause may be a newer schema.
                if !name.starts_with("sets.")
                    || Instant::now() >= deadline.at
                    || !Box::pin(reload::reload_if_stale(&running, &deployment, &error)).await
                {
                    return Err(error);
                }
                deployment = running.deployment();
            }
        });
        task.await.map_err(Error::internal)?
    }
}

impl Call<'_> {
    async fn answer_within_memory(&self) -> Result<String> {
        let answer = self.answer().await?;
        // Running out of memory would run the call again, so the answer to a completed action is exempt.
        if !self.has_acted.load(Ordering::Relaxed) {
            self.memory.grow_to(answer.len())?;
        }
        Ok(answer)
    }

    async fn answer(&self) -> Result<String> {
        match self.name.split_once('.') {
            None if self.name == "session" => self.session(),
            Some(("delivery", verb)) => delivery::answer(self, verb).await,
            Some(("sets", verb)) => change_sets::answer(self, verb).await,
            _ => Err(self.unknown()),
        }
    }

    fn unknown(&self) -> Error {
        Error::new(Code::NotFound, format!("there is no call `{}`", excerpt(self.name)))
    }

    fn input<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(self.body).map_err(|error| Error::bad_input(excerpt(&error.to_string())))
    }

    /// Returns who is signed in, and which features the pages can offer them.
    fn session(&self) -> Result<String> {
        let Deployment { model, .. } = self.deployment;
        let config = &self.deployment.config;
        let caller = self.context.caller;
        let delivery = access::check_operator(self.deployment, caller).is_ok().then(|| {
            let tenant = self.context.tenant();
            let is_shown = |sink: &&String| crate::admin::is_visible(&self.deployment.sources, sink, tenant.as_deref());
            let tables = model.tables.iter().filter(|table| table.has_events());
            json!({
                "captures": Vec::from_iter(self.deployment.sources.event_tables().map(|capture| &capture.name)),
                "retains_log": config.log.retain.is_some(),
                "sinks": Vec::from_iter(config.sinks.iter().map(|sink| &sink.name).filter(is_shown)),
                "tables": Vec::from_iter(tables.map(|table| &table.aggregate)),
            })
        });
        reply(json!({
            "deployment": config.name,
            "user": caller.user,
            "tenant": caller.tenant,
            "delivery": delivery,
            "page_rows": config.limits.page_rows,
            "request_millis": config.limits.request_time.as_millis(),
            "sets": change_sets::choices(self),
        }))
    }

    /// Logs a completed action, and wakes the dispatchers, since it may have left events to send.
    fn record_action(&self, outcome: impl std::fmt::Display) {
        let user = self.context.caller.user.as_deref().map(crate::problem::without_controls);
        tracing::info!(action = self.name, user, "in the console: {outcome}");
        self.has_acted.store(true, Ordering::Relaxed);
        self.running.commits.send_replace(());
    }
}

fn reply(answer: impl Serialize) -> Result<String> {
    serde_json::to_string(&answer).map_err(Error::internal)
}
