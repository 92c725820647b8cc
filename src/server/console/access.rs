//! Who may use the console, and from where.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use reqwest::Url;

use crate::api::auth::Authenticator;
use crate::api::caller::{Caller, claims};
use crate::config::AuthKeys;
use crate::deployment::Deployment;
use crate::error::{Error, Result};
use crate::runtime::http_client::is_loopback;
use crate::server::header_text;

const OPERATOR: &str = "operator";

fn asks_for_no_token(deployment: &Deployment) -> bool {
    deployment.config.auth.as_ref().is_some_and(|auth| matches!(auth.keys, AuthKeys::Disabled))
}

/// Any site can have its own name resolve to loopback, and would then be of the console's origin.
pub fn check_host(deployment: &Deployment, headers: &HeaderMap) -> Result<()> {
    let host = || Url::parse(&format!("http://{}", header_text(headers, header::HOST)?)).ok();
    let is_local = || deployment.config.server.listen.ip().is_loopback() && host().as_ref().is_some_and(is_loopback);
    match !asks_for_no_token(deployment) || is_local() {
        true => Ok(()),
        false => Err(Error::denied("with [auth] disabled, the console is open only at a loopback address")),
    }
}

/// A proxy adds its token to any request that the browser makes. `Sec-Fetch-Site` also holds behind
/// one that rewrites `Host`, but browsers send it only over HTTPS or to loopback.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    let is_own = match (
        header_text(headers, "sec-fetch-site"),
        header_text(headers, header::ORIGIN).zip(header_text(headers, header::HOST)),
    ) {
        (Some(site), _) => site == "same-origin",
        (None, Some((origin, host))) => origin.split_once("://").is_some_and(|(_, it)| it.eq_ignore_ascii_case(host)),
        (None, None) => false,
    };
    if is_own { Ok(()) } else { Err(Error::denied("the request is not from the console's own origin")) }
}

pub async fn caller(
    deployment: &Deployment,
    authenticator: Option<&Authenticator>,
    headers: &HeaderMap,
) -> Result<Arc<Caller>> {
    check_host(deployment, headers)?;
    check_origin(headers)?;
    let authenticator = authenticator.ok_or_else(|| Error::denied("[auth] is not set"))?;
    authenticator.caller(header_text(headers, header::AUTHORIZATION)).await
}

/// For the delivery pages, where having no tenant means seeing all.
pub fn check_operator(deployment: &Deployment, caller: &Caller) -> Result<()> {
    if !asks_for_no_token(deployment) && !caller.has_role(OPERATOR) {
        return Err(Error::denied(format!("this takes the role `{OPERATOR}`")));
    }
    match claims::find(&caller.claims, deployment.rules.tenant_claim()) {
        Some(claim) if !claim.is_null() && caller.tenant.is_none() => {
            Err(Error::denied("the token's tenant is empty, or neither a string nor a whole number"))
        }
        _ => Ok(()),
    }
}
