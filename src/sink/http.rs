//! What the sinks that use HTTP share.

use reqwest::{Client, ClientBuilder};

use super::Failure;
use crate::config::SinkConfig;
use crate::error::error_chain;
use crate::problem::Problems;

pub fn client(builder: ClientBuilder, sink: &SinkConfig, problems: &mut Problems) -> Option<Client> {
    let report = |error| {
        let hint = "install the system's root certificates";
        problems.error(sink.span, format!("no HTTPS client: {}", error_chain(&error)), hint);
    };
    builder.build().map_err(report).ok()
}

pub fn transport_failure(error: reqwest::Error) -> Failure {
    if error.is_connect() {
        Failure::down(error_chain(&error.without_url()))
    } else if error.is_timeout() {
        Failure::timeout()
    } else {
        Failure::reset(error_chain(&error.without_url()))
    }
}
