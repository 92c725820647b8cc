//! Reads and discards the rest of a request's body when a handler answers without it.
//!
//! The connection would otherwise be closed without notice. A client that is still sending would lose the response, and
//! one that reuses the connection would lose its next request.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::{Request, header};
use tokio::time::timeout;

const MAX_DRAIN_TIME: Duration = Duration::from_secs(5);

pub struct DrainingBody {
    /// Taken only on drop.
    body: Option<Incoming>,
    /// `false` while the client waits for `100 Continue`, which reading the body would send.
    is_being_sent: bool,
}

pub fn drain_on_drop(request: Request<Incoming>) -> Request<DrainingBody> {
    let is_being_sent = !request.headers().contains_key(header::EXPECT);
    request.map(|body| DrainingBody { body: Some(body), is_being_sent })
}

impl Body for DrainingBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.is_being_sent = true;
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}

impl Drop for DrainingBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take_if(|body| self.is_being_sent && !body.is_end_stream()) {
            tokio::spawn(timeout(MAX_DRAIN_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}
