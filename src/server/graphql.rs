//! `POST /graphql`: authenticates the caller, reads the body, runs the operation, and maps failures to HTTP statuses.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::http::{Client, ReceiveError, Received, response_body};
use super::{ServerState, header_text, reload};
use crate::api::auth::Authenticator;
use crate::api::caller::{Caller, Context};
use crate::api::graphql::{self, Api};
use crate::db::Deadline;
use crate::deployment::Deployment;
use crate::error::{Code, Error, excerpt};
use crate::event::WriteContext;
use crate::runtime::memory::Reservation;
use crate::value::JsonChunks;

const JSON: &str = "application/json";
const GRAPHQL_RESPONSE: &str = "application/graphql-response+json";
/// Planning a larger request takes long enough to delay the other tasks on its thread, so it uses `block_in_place`.
const LARGE_BODY: usize = 64 << 10;
const HUGE_BODY: usize = 1 << 20;

pub struct Endpoint {
    deployment: Arc<Deployment>,
    api: Api,
    authenticator: Arc<Authenticator>,
    commits: watch::Sender<()>,
}

/// How far a request got, which decides its status and whether the response has `data`.
enum Failure {
    Http(StatusCode, Error),
    Request(Error),
    Execution(Error),
    /// An operation that may open or decide a change set committed nothing. It can be retried if the model was stale.
    Retryable(Error),
}

pub fn routes(running: Arc<ServerState>) -> Router {
    Router::new().route("/graphql", post(handle)).with_state(running)
}

async fn handle(
    State(running): State<Arc<ServerState>>,
    Extension(client): Extension<Arc<Client>>,
    request: Request,
) -> Response {
    let Some(endpoint) = running.current.borrow().endpoint.clone() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let (head, body) = request.into_parts();
    // With the legacy media type, `application/json`, every well-formed request gets 200.
    let is_modern = header_text(&head.headers, header::ACCEPT).is_some_and(|accept| accept.contains(GRAPHQL_RESPONSE));
    let media_type = if is_modern { GRAPHQL_RESPONSE } else { JSON };
    let invalid_status = if is_modern { StatusCode::BAD_REQUEST } else { StatusCode::OK };
    let answer = endpoint.answer(running, &client, &head.headers, body).await;
    let (status, body) = match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(Failure::Http(status, error)) => (status, error_body(&error, false)),
        Err(Failure::Request(error)) => (invalid_status, error_body(&error, false)),
        Err(Failure::Execution(error) | Failure::Retryable(error)) => (StatusCode::OK, error_body(&error, true)),
    };
    let mut response = (status, [(header::CONTENT_TYPE, HeaderValue::from_static(media_type))], body).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Logs only the error's cause, because its message may quote what the caller sent.
pub fn log_failure(error: &Error) {
    match (&error.cause, error.code) {
        (Some(cause), Code::Internal) => tracing::error!(cause, "a request failed with an internal error"),
        (Some(cause), code) => tracing::warn!(cause, code = code.as_str(), "a request failed"),
        (None, _) => {}
    }
}

fn error_body(error: &Error, has_run: bool) -> Body {
    log_failure(error);
    graphql::error_response(error, has_run).into()
}

impl Endpoint {
    pub fn new(
        deployment: Arc<Deployment>,
        authenticator: Arc<Authenticator>,
        commits: watch::Sender<()>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { api: Api::new(&deployment.model)?, authenticator, deployment, commits }))
    }

    async fn answer(
        self: Arc<Self>,
        running: Arc<ServerState>,
        client: &Client,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Body, Failure> {
        let deadline = Deadline::after(self.deployment.config.limits.request_time);
        let caller = self.authenticator.authenticate(header_text(headers, header::AUTHORIZATION)).await;
        let caller = caller.map_err(|error| match error.code {
            Code::Unauthenticated => Failure::Http(StatusCode::UNAUTHORIZED, error),
            _ => Failure::Http(StatusCode::SERVICE_UNAVAILABLE, error),
        })?;
        // This check also prevents CSRF: a browser makes a CORS preflight request before it sends JSON across origins.
        let media_type = header_text(headers, header::CONTENT_TYPE).and_then(|value| value.split(';').next());
        if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(JSON)) {
            let error = Error::bad_input("send the request with `Content-Type: application/json`");
            return Err(Failure::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, error));
        }
        let received = self.receive(client, body, deadline).await?;
        let memory = client.response_memory(&self.deployment.config.limits);
        let traceparent =
            header_text(headers, "traceparent").filter(|it| WriteContext::is_traceparent(it)).map(str::to_owned);
        // Spawn a task, so that the request runs to its end or its deadline even if the caller disconnects.
        let task = tokio::spawn(async move {
            let mut endpoint = self;
            let received = received;
            loop {
                let error =
                    match endpoint.execute(&caller, traceparent.as_deref(), &received.body, &memory, deadline).await {
                        Err(Failure::Retryable(error)) => error,
                        outcome => return outcome.map(|response| response_body(response, memory)),
                    };
                if Instant::now() >= deadline.at
                    || !Box::pin(reload::reload_if_stale(&running, &endpoint.deployment, &error)).await
                {
                    return Err(Failure::Execution(error));
                }
                let Some(newer) = running.current.borrow().endpoint.clone() else {
                    return Err(Failure::Execution(error));
                };
                endpoint = newer;
            }
        });
        task.await.unwrap_or_else(|_| Err(Failure::Execution(Error::internal("the request's task panicked"))))
    }

    async fn receive(&self, client: &Client, body: Body, deadline: Deadline) -> Result<Received, Failure> {
        let limits = &self.deployment.config.limits;
        client.receive(body, limits.body, limits, deadline.at).await.map_err(|error| match error {
            ReceiveError::TooLarge => {
                let error = Error::too_large("body", ByteSize::b(limits.body as u64), "send less in one request");
                Failure::Http(StatusCode::PAYLOAD_TOO_LARGE, error)
            }
            ReceiveError::CutShort(error) => Failure::Http(StatusCode::BAD_REQUEST, error),
            ReceiveError::TimedOut(error) => Failure::Http(StatusCode::REQUEST_TIMEOUT, error),
            ReceiveError::Busy(error) => Failure::Http(StatusCode::SERVICE_UNAVAILABLE, error),
        })
    }

    async fn execute(
        &self,
        caller: &Caller,
        traceparent: Option<&str>,
        body: &[u8],
        memory: &Reservation,
        deadline: Deadline,
    ) -> Result<JsonChunks, Failure> {
        let context = Context { traceparent, ..self.deployment.context(caller, deadline) };
        let config = &self.deployment.config;
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let request: graphql::Request = serde_json::from_slice(json).map_err(|error| {
            let message = format!("the body is not a JSON object with a `query`: {}", excerpt(&error.to_string()));
            Failure::Http(StatusCode::BAD_REQUEST, Error::bad_input(message))
        })?;
        let is_large = body.len() > LARGE_BODY;
        let document =
            offload_if(is_large, || self.api.document(&request, &config.limits)).map_err(Failure::Request)?;
        let operation =
            offload_if(is_large, || self.api.operation(context, &document, &request)).map_err(Failure::Request)?;
        let plan = offload_if(is_large, || self.api.plan(operation, &request)).map_err(Failure::Execution)?;
        if body.len() > HUGE_BODY {
            // Planning has freed copies of the arguments. Return that memory to the OS, so that SQLite can use it.
            mimalloc::collect(true);
        }
        let failure =
            |error| if plan.may_touch_change_set() { Failure::Retryable(error) } else { Failure::Execution(error) };
        let response = memory.run(deadline.at, || plan.run(memory)).await.map_err(failure)?;
        if plan.writes() {
            self.commits.send_replace(());
        }
        Ok(response)
    }
}

fn offload_if<T>(is_large: bool, work: impl FnOnce() -> T) -> T {
    if is_large { tokio::task::block_in_place(work) } else { work() }
}
