//! Builds every outgoing HTTP client, so that all share the same settings.

use std::net::IpAddr;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, Url, redirect};

/// Builds a client for `url` that never follows a redirect and gives up after `timeout`.
pub fn build(url: &Url, timeout: Duration) -> reqwest::Result<Client> {
    builder(url, timeout).build()
}

pub fn builder(url: &Url, timeout: Duration) -> ClientBuilder {
    let mut builder = Client::builder()
        .user_agent(concat!("afterword/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .timeout(timeout)
        // Shorter than the total timeout, so that an unreachable host can be told apart from a slow receiver.
        .connect_timeout(timeout.mul_f32(0.8));
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // Plain HTTP has to work on a machine without root certificates.
        builder = builder.tls_certs_only([]);
    }
    builder
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
