//! GraphQL over HTTP.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytesize::ByteSize;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Running, header_text, reload};
use crate::auth::Authenticator;
use crate::caller::Caller;
use crate::db::Deadline;
use crate::deployment::Deployment;
use crate::error::{Code, Error, excerpt};
use crate::graphql::{self, Api};

const JSON: &str = "application/json";
const GRAPHQL_RESPONSE: &str = "application/graphql-response+json";
/// Requests share a budget of bytes, counted in these units, and wait their turn beyond it.
const ADMISSION_UNIT: usize = 16 << 10;
const SMALLEST_ADMISSION_BUDGET: usize = 64 << 20;
/// Planning a larger request takes long enough to hold up the others on its thread.
const LARGE_BODY: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(5);

pub struct Endpoint {
    deployment: Arc<Deployment>,
    api: Api,
    authenticator: Arc<Authenticator>,
    admission: Arc<Semaphore>,
    commits: watch::Sender<()>,
}

/// How far a request got, which decides its status and whether the response has `data`.
enum Failure {
    Http(StatusCode, Error),
    Request(Error),
    Execution(Error),
    /// Of an operation that may open or decide a change set, and that can be run again if its model was stale.
    Reversible(Error),
}

pub fn routes(running: Arc<Running>) -> Router {
    Router::new().route("/graphql", post(handle)).with_state(running)
}

async fn handle(State(running): State<Arc<Running>>, request: Request) -> Response {
    let Some(endpoint) = running.current.borrow().endpoint.clone() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let (head, mut body) = request.into_parts();
    // Under the older media type, every well-formed request gets 200.
    let (media_type, refusal) =
        match header_text(&head.headers, header::ACCEPT).is_some_and(|accept| accept.contains(GRAPHQL_RESPONSE)) {
            true => (GRAPHQL_RESPONSE, StatusCode::BAD_REQUEST),
            false => (JSON, StatusCode::OK),
        };
    let answer = endpoint.answer(running, &head.headers, &mut body).await;
    if matches!(answer, Err(Failure::Http(..))) && !head.headers.contains_key(header::EXPECT) {
        // Closing on a client that is still sending would reset the connection, and lose it the answer.
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
    let (status, body) = match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(Failure::Http(status, error)) => (status, report(&error, false)),
        Err(Failure::Request(error)) => (refusal, report(&error, false)),
        Err(Failure::Execution(error) | Failure::Reversible(error)) => (StatusCode::OK, report(&error, true)),
    };
    let mut response = (status, [(header::CONTENT_TYPE, HeaderValue::from_static(media_type))], body).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// Only a cause is logged: a message may quote what the caller sent.
pub fn log_failure(error: &Error) {
    match (&error.cause, error.code) {
        (Some(cause), Code::Internal) => tracing::error!(cause, "a request met a bug"),
        (Some(cause), code) => tracing::warn!(cause, code = code.as_str(), "a request failed"),
        (None, _) => {}
    }
}

fn report(error: &Error, has_run: bool) -> String {
    log_failure(error);
    graphql::error_response(error, has_run)
}

impl Endpoint {
    /// It shares the budget of an `earlier` one with the same limits.
    pub fn new(
        deployment: Arc<Deployment>,
        authenticator: Arc<Authenticator>,
        commits: watch::Sender<()>,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Arc<Self>> {
        let budget = SMALLEST_ADMISSION_BUDGET.max(2 * deployment.config.limits.body);
        let admission =
            earlier.map_or_else(|| Arc::new(Semaphore::new(budget / ADMISSION_UNIT)), |it| it.admission.clone());
        Ok(Arc::new(Self { api: Api::new(&deployment.model)?, authenticator, admission, deployment, commits }))
    }

    async fn answer(
        self: Arc<Self>,
        running: Arc<Running>,
        headers: &HeaderMap,
        body: &mut Body,
    ) -> Result<String, Failure> {
        let deadline = Deadline::after(self.deployment.config.limits.request_time);
        let caller =
            self.authenticator.caller(header_text(headers, header::AUTHORIZATION)).await.map_err(
                |error| match error.code {
                    Code::Unauthenticated => Failure::Http(StatusCode::UNAUTHORIZED, error),
                    _ => Failure::Http(StatusCode::SERVICE_UNAVAILABLE, error),
                },
            )?;
        // This also keeps other sites out: a browser asks first before it sends JSON across origins.
        let media_type = header_text(headers, header::CONTENT_TYPE).and_then(|value| value.split(';').next());
        if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(JSON)) {
            let error = Error::bad_input("send the request with `Content-Type: application/json`");
            return Err(Failure::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, error));
        }
        let (body, admitted) = self.receive(body, deadline).await?;
        // A task of its own runs to its end or its deadline even if the caller hangs up.
        let task = tokio::spawn(async move {
            let _admitted = admitted;
            let mut endpoint = self;
            loop {
                let outcome = endpoint.execute(&caller, &body, deadline).await;
                let Err(Failure::Reversible(error)) = &outcome else { return outcome };
                if Instant::now() >= deadline.at
                    || !Box::pin(reload::catch_up(&running, &endpoint.deployment, error)).await
                {
                    return outcome;
                }
                let Some(newer) = running.current.borrow().endpoint.clone() else { return outcome };
                endpoint = newer;
            }
        });
        task.await.unwrap_or_else(|_| Err(Failure::Execution(Error::internal("the request's task panicked"))))
    }

    async fn receive(&self, body: &mut Body, deadline: Deadline) -> Result<(Bytes, OwnedSemaphorePermit), Failure> {
        let limit = self.deployment.config.limits.body;
        let too_large = || {
            let error = Error::too_large("body", ByteSize::b(limit as u64), "send less in one request");
            Failure::Http(StatusCode::PAYLOAD_TOO_LARGE, error)
        };
        let expected = body.size_hint().exact().map_or(limit, |length| length.try_into().unwrap_or(usize::MAX));
        if expected > limit {
            return Err(too_large());
        }
        let units = |bytes: usize| bytes.div_ceil(ADMISSION_UNIT).max(1);
        let Ok(Ok(mut admitted)) =
            timeout_at(deadline.at, self.admission.clone().acquire_many_owned(units(expected) as u32)).await
        else {
            return Err(Failure::Http(
                StatusCode::SERVICE_UNAVAILABLE,
                Error::new(Code::Unavailable, "the server is too busy"),
            ));
        };
        let bytes = match timeout_at(deadline.at, Limited::new(body, limit).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large()),
            Ok(Err(_)) => {
                return Err(Failure::Http(StatusCode::BAD_REQUEST, Error::bad_input("the body was cut short")));
            }
            Err(_) => return Err(Failure::Http(StatusCode::REQUEST_TIMEOUT, deadline.passed())),
        };
        drop(admitted.split(units(expected) - units(bytes.len())));
        Ok((bytes, admitted))
    }

    async fn execute(&self, caller: &Caller, body: &[u8], deadline: Deadline) -> Result<String, Failure> {
        let (context, config) = (self.deployment.context(caller, deadline), &self.deployment.config);
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let request: graphql::Request = serde_json::from_slice(json).map_err(|error| {
            let message = format!("the body is not a JSON object with a `query`: {}", excerpt(&error.to_string()));
            Failure::Http(StatusCode::BAD_REQUEST, Error::bad_input(message))
        })?;
        let is_large = body.len() > LARGE_BODY;
        let document = compute(is_large, || self.api.document(&request, &config.limits)).map_err(Failure::Request)?;
        let operation =
            compute(is_large, || self.api.operation(context, &document, &request)).map_err(Failure::Request)?;
        let plan = compute(is_large, || self.api.plan(operation, &request)).map_err(Failure::Execution)?;
        let failure = |error| if plan.is_reversible() { Failure::Reversible(error) } else { Failure::Execution(error) };
        let response = plan.run().await.map_err(failure)?;
        if plan.writes() {
            self.commits.send_replace(());
        }
        Ok(response)
    }
}

fn compute<T>(is_large: bool, work: impl FnOnce() -> T) -> T {
    if is_large { tokio::task::block_in_place(work) } else { work() }
}
