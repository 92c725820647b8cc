//! `/graphql`: authenticates the caller, reads the request, runs the operation, and maps failures to HTTP statuses.

mod protocol;

use std::sync::Arc;

use apollo_compiler::ExecutableDocument;
use apollo_compiler::validation::Valid;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::time::Instant;

use super::http::{Client, ReceiveError, Received, response_body};
use super::{ServerState, editor, header_text, reload};
use crate::api::auth::Authenticator;
use crate::api::caller::{Caller, Context};
use crate::api::graphql::{self, Api, Plan};
use crate::api::idempotency::{AnswerStore, IdempotencyKey};
use crate::db::Deadline;
use crate::deployment::Deployment;
use crate::error::{Code, Error, Retry};
use crate::event::WriteContext;
use crate::runtime::memory::Reservation;
use crate::value::JsonChunks;
use protocol::{GRAPHQL_RESPONSE, JSON};

pub use protocol::IDEMPOTENCY_KEY;

/// Planning a larger request takes long enough to delay the other tasks on its thread, so it uses `block_in_place`.
const LARGE_BODY: usize = 64 << 10;
const HUGE_BODY: usize = 1 << 20;

pub struct Endpoint {
    deployment: Arc<Deployment>,
    api: Api,
    authenticator: Arc<Authenticator>,
    commits: watch::Sender<()>,
}

/// What the endpoint keeps of a request's method and headers.
struct Head {
    caller: Arc<Caller>,
    is_post: bool,
    traceparent: Option<String>,
    idempotency_key: Option<String>,
}

/// How far a request got, which decides its status and whether the response has `data`.
#[derive(Clone)]
enum Failure {
    Http(StatusCode, Error),
    Request(Error),
    Execution(Error),
    /// The operation committed nothing, and can be retried if the model was stale.
    Retryable(Error),
}

pub fn routes(running: Arc<ServerState>) -> Router {
    Router::new().route("/graphql", get(handle).post(handle)).with_state(running)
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
    if head.method != Method::POST && protocol::is_for_editor(&head.headers, head.uri.query().unwrap_or_default()) {
        return ([(header::VARY, "accept")], editor::page()).into_response();
    }
    let media_type = protocol::response_type(&head.headers);
    // With the legacy media type, `application/json`, every well-formed request gets 200.
    let invalid_status = if media_type == GRAPHQL_RESPONSE { StatusCode::BAD_REQUEST } else { StatusCode::OK };
    let answer = endpoint.answer(running, &client, &head, body).await;
    let (status, body) = match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(Failure::Http(status, error)) => (status, error_body(&error, false)),
        Err(Failure::Request(error)) => (invalid_status, error_body(&error, false)),
        Err(Failure::Execution(error) | Failure::Retryable(error)) => (StatusCode::OK, error_body(&error, true)),
    };
    let mut response = (status, [(header::CONTENT_TYPE, HeaderValue::from_static(media_type))], body).into_response();
    let headers = response.headers_mut();
    if head.method != Method::POST {
        // An answer depends on its caller, and another site must not be able to load it as a script.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    }
    match status {
        StatusCode::UNAUTHORIZED => _ = headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        StatusCode::METHOD_NOT_ALLOWED => _ = headers.insert(header::ALLOW, HeaderValue::from_static("POST")),
        _ => {}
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
        Parts { method, uri, headers, .. }: &Parts,
        mut body: Body,
    ) -> Result<Body, Failure> {
        let deadline = Deadline::after(self.deployment.config.limits.request_time);
        let caller = self.authenticator.authenticate(header_text(headers, header::AUTHORIZATION)).await;
        let caller = caller.map_err(|error| match error.code {
            Code::Unauthenticated => Failure::Http(StatusCode::UNAUTHORIZED, error),
            _ => Failure::Http(StatusCode::SERVICE_UNAVAILABLE, error),
        })?;
        let malformed = |error| Failure::Http(StatusCode::BAD_REQUEST, error);
        let is_post = method == Method::POST;
        // This check also prevents CSRF: a browser makes a CORS preflight request before it sends JSON across origins.
        let media_type = header_text(headers, header::CONTENT_TYPE).and_then(|value| value.split(';').next());
        if !is_post {
            body = protocol::body_from_parameters(uri.query().unwrap_or_default()).map_err(malformed)?.into();
        } else if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(JSON)) {
            let error = Error::bad_input("send the request with `Content-Type: application/json`");
            return Err(Failure::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, error));
        }
        let idempotency_key = if is_post { protocol::idempotency_key(headers).map_err(malformed)? } else { None };
        let received = self.receive(client, body, deadline).await?;
        let memory = client.response_memory(&self.deployment.config.limits);
        let traceparent =
            header_text(headers, "traceparent").filter(|it| WriteContext::is_traceparent(it)).map(str::to_owned);
        let head = Head { caller, is_post, traceparent, idempotency_key };
        // Spawn a task, so that the request runs to its end or its deadline even if the caller disconnects.
        let task = tokio::spawn(async move {
            let mut endpoint = self;
            let received = received;
            loop {
                let error = match endpoint.execute(&head, &received.body, &memory, deadline).await {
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
        head: &Head,
        body: &[u8],
        memory: &Reservation,
        deadline: Deadline,
    ) -> Result<JsonChunks, Failure> {
        let deployment = &self.deployment;
        let context =
            Context { traceparent: head.traceparent.as_deref(), ..deployment.context(&head.caller, deadline) };
        let request = graphql::Request::parse(body).map_err(|error| Failure::Http(StatusCode::BAD_REQUEST, error))?;
        let is_large = body.len() > LARGE_BODY;
        let key = head.idempotency_key.as_ref().zip(deployment.system_tables.answers.as_ref()).map(|(key, table)| {
            let store = AnswerStore { table, keyrings: &deployment.config.keyrings };
            offload_if(is_large, || IdempotencyKey::new(context, store, key, &request.text()))
        });
        let document = offload_if(is_large, || self.api.document(&request, context.limits)).map_err(Failure::Request);
        let plan = document.as_ref().map_err(Failure::clone);
        let plan = plan.and_then(|document| offload_if(is_large, || self.plan(context, head, document, &request)));
        let plan = match (plan, &key) {
            (Err(failure), Some(key)) => {
                let stored = Box::pin(graphql::stored_response(context, key)).await;
                return stored.map_err(Failure::Execution)?.ok_or(failure);
            }
            (plan, _) => plan?,
        };
        if head.idempotency_key.is_some() && key.is_none() && plan.writes() {
            return Err(Failure::Retryable(self.cannot_store_answers()));
        }
        if body.len() > HUGE_BODY {
            // Planning has freed copies of the arguments. Return that memory to the OS, so that SQLite can use it.
            mimalloc::collect(true);
        }
        let failure =
            |error| if plan.may_touch_change_set() { Failure::Retryable(error) } else { Failure::Execution(error) };
        let response = memory.run(deadline.at, || plan.run(memory, key.as_ref())).await.map_err(failure)?;
        if plan.writes() {
            self.commits.send_replace(());
        }
        Ok(response)
    }

    fn plan<'a>(
        &'a self,
        context: Context<'a>,
        head: &Head,
        document: &'a Valid<ExecutableDocument>,
        request: &graphql::Request<'a>,
    ) -> Result<Plan<'a>, Failure> {
        let operation = self.api.operation(context, document, request).map_err(Failure::Request)?;
        if !head.is_post && operation.definition.is_mutation() {
            let error = Error::bad_input("send a mutation with POST");
            return Err(Failure::Http(StatusCode::METHOD_NOT_ALLOWED, error));
        }
        // Planning is what checks the values of variables, so its errors about input are request errors.
        self.api.plan(operation, request).map_err(|error| match error.code {
            Code::BadInput | Code::TooLarge => Failure::Request(error),
            _ => Failure::Execution(error),
        })
    }

    fn cannot_store_answers(&self) -> Error {
        let fix = if self.deployment.system_tables.is_empty() {
            "name an `outbox-table`, beside which it can go, and run `afterword migrate`"
        } else {
            "run `afterword migrate`"
        };
        let message = format!("nothing was written, since the database lacks the table for `Idempotency-Key`: {fix}");
        Error::new(Code::Unavailable, &message).caused_by(message).with_retry(Retry::AfterReload)
    }
}

fn offload_if<T>(is_large: bool, work: impl FnOnce() -> T) -> T {
    if is_large { tokio::task::block_in_place(work) } else { work() }
}
