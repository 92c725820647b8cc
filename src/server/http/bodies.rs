//! Reads request bodies and sends response bodies, within memory budgets that all requests share.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, timeout_at};

use super::client::{Client, ExecutionPermit};
use crate::config::Limits;
use crate::error::{Code, Error};
use crate::runtime::memory::{Reservation, UNIT};
use crate::value::JsonChunks;

const LARGE_BODY: usize = 256 << 10;
const MIN_BODY_BUDGET: usize = 64 << 20;
const MIN_RESPONSE_BUDGET: usize = 32 << 20;

/// A fully received request body. It owns the request's memory reservation and its permit to execute.
pub struct Received {
    pub body: Vec<u8>,
    _memory: Reservation,
    _permit: ExecutionPermit,
}

pub enum ReceiveError {
    TooLarge,
    CutShort(Error),
    TimedOut(Error),
    Busy(Error),
}

impl Client {
    /// Reads a body, then waits for a permit to execute. A stalled upload reserves memory only for what it has sent.
    pub async fn receive(
        &self,
        mut body: Body,
        max_bytes: usize,
        limits: &Limits,
        deadline: Instant,
    ) -> Result<Received, ReceiveError> {
        let expected = body.size_hint().exact().map_or(max_bytes, |length| length.try_into().unwrap_or(usize::MAX));
        if expected > max_bytes {
            return Err(ReceiveError::TooLarge);
        }
        let memory = self.shared.bodies.reservation(MIN_BODY_BUDGET.max(limits.body.saturating_mul(2)));
        let timed_out = |_| ReceiveError::TimedOut(Error::bad_input("the body did not arrive in time"));
        let mut bytes = Vec::new();
        let frame_deadline = || deadline.min(Instant::now() + self.shared.client_timeout);
        while let Some(frame) = timeout_at(frame_deadline(), body.frame()).await.map_err(timed_out)? {
            let frame = frame.map_err(|_| ReceiveError::CutShort(Error::bad_input("the body was cut short")))?;
            let data = frame.into_data().unwrap_or_default();
            if bytes.len() + data.len() > max_bytes {
                return Err(ReceiveError::TooLarge);
            }
            self.on_upload();
            if memory.grow_by(data.len()).is_err() {
                memory.await_overflow(deadline).await.map_err(ReceiveError::Busy)?;
            }
            // Allocate once: doubling would leave as much again in freed buffers, and untouched capacity is free.
            if bytes.len() > LARGE_BODY {
                bytes.reserve_exact(expected - bytes.len());
            }
            bytes.extend_from_slice(&data);
        }
        memory.reset_to(bytes.len());
        let permit = timeout_at(deadline, self.begin_execution()).await.ok().flatten();
        let permit =
            permit.ok_or_else(|| ReceiveError::Busy(Error::new(Code::Unavailable, "the server is too busy")))?;
        Ok(Received { body: bytes, _memory: memory, _permit: permit })
    }

    /// Reserves from a budget that lets one response of the maximum size be sent while the next is built.
    pub fn response_memory(&self, limits: &Limits) -> Reservation {
        self.shared.responses.reservation(MIN_RESPONSE_BUDGET.max((limits.response_size / 2).saturating_mul(3)))
    }
}

/// Returns a body that releases `memory` as the response is sent.
pub fn response_body(response: JsonChunks, memory: Reservation) -> Body {
    let remaining = response.len();
    let mut chunks = response.into_bytes();
    if remaining <= UNIT {
        return if chunks.len() == 1 { chunks.remove(0).into() } else { chunks.concat().into() };
    }
    memory.reset_to(remaining);
    Body::new(ResponseBody { chunks: chunks.into_iter(), remaining, memory })
}

struct ResponseBody {
    chunks: std::vec::IntoIter<Bytes>,
    remaining: usize,
    memory: Reservation,
}

/// The last chunk outlives the body while it waits in the connection's buffer, so it owns the reservation.
struct LastChunk {
    bytes: Bytes,
    _memory: Reservation,
}

impl AsRef<[u8]> for LastChunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for ResponseBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(mut bytes) = self.chunks.next() else { return Poll::Ready(None) };
        self.memory.reset_to(self.remaining);
        self.remaining -= bytes.len();
        if self.remaining == 0 {
            bytes = Bytes::from_owner(LastChunk { bytes, _memory: self.memory.clone() });
        }
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining as u64)
    }
}
