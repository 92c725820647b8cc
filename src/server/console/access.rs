//! The console's access checks: host, origin, token and role.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use reqwest::Url;

use crate::api::auth::Authenticator;
use crate::api::caller::Caller;
use crate::config::AuthKeys;
use crate::deployment::Deployment;
use crate::error::{Error, Result};
use crate::runtime::http_client::is_loopback;
use crate::server::header_text;

const OPERATOR: &str = "operator";

fn is_auth_disabled(deployment: &Deployment) -> bool {
    deployment.config.auth.as_ref().is_some_and(|auth| matches!(auth.keys, AuthKeys::Disabled))
}

/// Guards against DNS rebinding: any site can make its name resolve to loopback, and so share the console's origin.
pub fn check_host(deployment: &Deployment, headers: &HeaderMap) -> Result<()> {
    let host = || Url::parse(&format!("http://{}", header_text(headers, header::HOST)?)).ok();
    let is_local = || deployment.config.server.listen.ip().is_loopback() && host().as_ref().is_some_and(is_loopback);
    if is_auth_disabled(deployment) && !is_local() {
        return Err(Error::denied("with [auth] disabled, the console is open only at a loopback address"));
    }
    Ok(())
}

/// Guards against CSRF, since an authenticating proxy adds its token to any request from the browser. `Sec-Fetch-Site`
/// works even behind a proxy that rewrites `Host`, but browsers send it only over HTTPS or to loopback.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    let origin_and_host = header_text(headers, header::ORIGIN).zip(header_text(headers, header::HOST));
    let is_same_origin = match (header_text(headers, "sec-fetch-site"), origin_and_host) {
        (Some(site), _) => site == "same-origin",
        (None, Some((origin, host))) => origin.split_once("://").is_some_and(|(_, it)| it.eq_ignore_ascii_case(host)),
        (None, None) => false,
    };
    if is_same_origin { Ok(()) } else { Err(Error::denied("the request is not from the console's own origin")) }
}

pub async fn caller(
    deployment: &Deployment,
    authenticator: Option<&Authenticator>,
    headers: &HeaderMap,
) -> Result<Arc<Caller>> {
    check_host(deployment, headers)?;
    check_origin(headers)?;
    let authenticator = authenticator.ok_or_else(|| Error::denied("[auth] is not set"))?;
    authenticator.authenticate(header_text(headers, header::AUTHORIZATION)).await
}

/// With `[auth]` disabled, everyone who can reach the console is an operator. Other roles are still nobody's.
pub fn with_implied_role(deployment: &Deployment, caller: &Caller) -> Caller {
    let mut caller = caller.clone();
    caller.roles.extend(is_auth_disabled(deployment).then(|| OPERATOR.to_owned()));
    caller
}

/// Guards the delivery pages. There a caller without a tenant sees all tenants, so an invalid token claim must fail.
pub fn check_operator(deployment: &Deployment, caller: &Caller) -> Result<()> {
    if !is_auth_disabled(deployment) && !caller.has_role(OPERATOR) {
        return Err(Error::denied(format!("this takes the role `{OPERATOR}`")));
    }
    if caller.tenant.is_none() && !caller.is_tenantless {
        return Err(Error::denied("the token's tenant is empty, or neither a string nor a whole number"));
    }
    Ok(())
}
