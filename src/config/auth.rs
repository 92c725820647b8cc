//! The `[auth]` section of the configuration: how callers' tokens are verified.

use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};

use super::section::Section;
use super::{ServerConfig, http_url};
use crate::runtime::http_client::is_loopback;

pub struct AuthConfig {
    pub keys: AuthKeys,
    pub issuer: Option<String>,
    pub audience: Option<String>,
    pub roles_claim: String,
}

pub enum AuthKeys {
    Secret(SecretString),
    Jwks(Url),
    Disabled,
}

/// RFC 7518 requires an HMAC key that is at least as long as the hash's output.
const MIN_SECRET_BYTES: usize = 32;

pub fn read(section: &mut Section, server: &ServerConfig, is_present: bool) -> Option<AuthConfig> {
    let is_disabled = section.boolean("disabled").unwrap_or(false);
    let methods = [section.has("jwt-secret"), section.has("jwks-url"), is_disabled];
    let hint = "under [auth], set exactly one of `jwt-secret`, `jwks-url` and `disabled = true`";
    match methods.into_iter().filter(|is_set| *is_set).count() {
        0 if server.graphql || server.console || is_present => {
            section.problems.error(section.span, "[auth] does not say how callers are checked", hint)
        }
        0 | 1 => {}
        _ => section.problems.error(section.span, "[auth] names more than one way to check callers", hint),
    }
    if is_disabled && server.graphql && !server.listen.ip().is_loopback() {
        let message = format!("anyone who can reach {} can read and write the visible tables", server.listen);
        section.problems.warn(section.span, message, "set `jwt-secret` or `jwks-url`, or listen on 127.0.0.1");
    }
    if is_disabled && server.console && !server.listen.ip().is_loopback() {
        let hint = "set `jwt-secret` or `jwks-url`, listen on 127.0.0.1, or set `console = false` under [server]";
        section.problems.warn(section.span, "with no tokens, the console is closed off loopback", hint);
    }
    let secret = read_secret(section);
    let jwks = read_jwks(section);
    let mut text = |key| section.string(key).map(|text| text.value);
    let issuer = text("issuer");
    let audience = text("audience");
    let roles_claim = text("roles-claim").unwrap_or("roles".into());
    let keys = secret.or(jwks).or(is_disabled.then_some(AuthKeys::Disabled))?;
    Some(AuthConfig { keys, issuer, audience, roles_claim })
}

fn read_secret(section: &mut Section) -> Option<AuthKeys> {
    let secret = section.secret("jwt-secret")?;
    if secret.value.expose_secret().len() < MIN_SECRET_BYTES {
        let hint = format!("use at least {MIN_SECRET_BYTES} random bytes: `openssl rand -base64 32`");
        section.problems.warn(secret.span, "`jwt-secret` is short enough to be guessed from a token", hint);
    }
    Some(AuthKeys::Secret(secret.value))
}

fn read_jwks(section: &mut Section) -> Option<AuthKeys> {
    if section.has("jwks-url") {
        // Without an audience, a token issued for any other application of the same provider would be accepted.
        section.require("audience", "\"the name of this API at your provider\"");
    }
    let text = section.secret("jwks-url")?;
    let url = http_url(text.value.expose_secret()).filter(|url| url.scheme() == "https" || is_loopback(url));
    if url.is_none() {
        let hint = "keys fetched in the clear could be replaced: http:// is allowed only for loopback";
        section.problems.error(text.span, "`jwks-url` is not an https:// URL", hint);
    }
    url.map(AuthKeys::Jwks)
}
