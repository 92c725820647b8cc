//! Verifies bearer tokens, and issues them for `afterword token`.

mod jwks;
mod token_cache;

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, EncodingKey, Header, Validation};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::caller::{Caller, claims, roles};
use crate::config::{AuthConfig, AuthKeys};
use crate::error::{Code, Error, Result};
use crate::rules::Rules;
use jwks::KeySet;
use token_cache::TokenCache;

/// Tolerance on `nbf`, because an issuer's clock may run ahead of ours. `exp` gets no tolerance.
const NOT_BEFORE_LEEWAY_SECONDS: f64 = 60.0;

pub struct Authenticator {
    keys: Keys,
    validation: Validation,
    cache: TokenCache,
    user_claim: String,
    tenant_claim: String,
    roles_claim: String,
    restricted_roles: Vec<String>,
}

enum Keys {
    Secret(Arc<DecodingKey>),
    Jwks(Arc<KeySet>),
    Disabled,
}

fn auth_error(why: &str) -> Error {
    Error::new(Code::Unauthenticated, why)
}

impl Authenticator {
    pub fn new(config: &AuthConfig, rules: &Rules) -> anyhow::Result<Self> {
        let keys = match &config.keys {
            AuthKeys::Secret(secret) => {
                Keys::Secret(DecodingKey::from_secret(secret.expose_secret().as_bytes())?.into())
            }
            AuthKeys::Jwks(url) => Keys::Jwks(Arc::new(KeySet::new(url)?)),
            AuthKeys::Disabled => Keys::Disabled,
        };
        let mut validation = Validation::new_for_family(AlgorithmFamily::Hmac);
        validation.required_spec_claims.clear();
        validation.leeway = 0;
        validation.validate_aud = config.audience.is_some();
        if let Some(issuer) = &config.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = &config.audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        Ok(Self {
            keys,
            validation,
            cache: TokenCache::new(),
            user_claim: rules.user_claim().to_owned(),
            tenant_claim: rules.tenant_claim().to_owned(),
            roles_claim: config.roles_claim.clone(),
            restricted_roles: roles::restricted(rules),
        })
    }

    pub async fn authenticate(&self, authorization: Option<&str>) -> Result<Arc<Caller>> {
        let token = || {
            let parts = authorization.and_then(|header| header.split_once(' '));
            let bearer = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
            let missing = || auth_error("send a token as `Authorization: Bearer <token>`");
            bearer.map(|(_, token)| token.trim()).ok_or_else(missing)
        };
        match &self.keys {
            Keys::Disabled => Ok(Arc::new(Caller { is_tenantless: true, ..Caller::default() })),
            Keys::Secret(key) => {
                let token = token()?;
                self.cache.get_or_verify(token, key, || self.verify(token, key, &self.validation))
            }
            Keys::Jwks(set) => {
                let token = token()?;
                let header = jsonwebtoken::decode_header(token).map_err(invalid_token)?;
                let unlisted = || auth_error("the token is signed with a key that its issuer does not list");
                let key = set.key(&header).await?.ok_or_else(unlisted)?;
                self.cache.get_or_verify(token, &key, || {
                    let mut validation = self.validation.clone();
                    validation.algorithms = vec![header.alg];
                    self.verify(token, &key, &validation)
                })
            }
        }
    }

    fn verify(&self, token: &str, key: &DecodingKey, validation: &Validation) -> Result<Caller> {
        let claims = jsonwebtoken::decode::<Value>(token, key, validation).map_err(invalid_token)?.claims;
        let latest_start = jsonwebtoken::get_current_timestamp() as f64 + NOT_BEFORE_LEEWAY_SECONDS;
        if claims.get("nbf").is_some_and(|start| start.as_f64().is_none_or(|start| start > latest_start)) {
            return Err(auth_error("the token is not valid yet"));
        }
        // RFC 7519, 4.1.3: a token that has an `aud` must be rejected by anyone who is not in that audience.
        if !validation.validate_aud && claims.get("aud").is_some_and(|audience| !audience.is_null()) {
            return Err(auth_error("the token has an `aud`, and `audience` is not set under [auth]"));
        }
        let roles_claim = claims::find(&claims, &self.roles_claim);
        let roles = roles::parse(roles_claim, &self.restricted_roles).ok_or_else(|| {
            auth_error(&format!("the token's `{}` is neither a list of strings nor one role", self.roles_claim))
        })?;
        Ok(Caller::new(claims, [&self.user_claim, &self.tenant_claim], roles))
    }
}

fn invalid_token(error: jsonwebtoken::errors::Error) -> Error {
    auth_error(match error.kind() {
        ErrorKind::ExpiredSignature => "the token has expired",
        ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm => "the token's signature is invalid",
        ErrorKind::InvalidIssuer | ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
            "the token is from another issuer, or for another audience"
        }
        _ => "the token is not a valid JWT",
    })
}

pub struct Identity<'a> {
    pub subject: &'a str,
    pub tenant: Option<&'a str>,
    pub roles: &'a [String],
}

/// Signs a token that `Authenticator` accepts under the same configuration.
pub fn issue(config: &AuthConfig, rules: &Rules, identity: &Identity, lifetime: Duration) -> anyhow::Result<String> {
    let AuthKeys::Secret(secret) = &config.keys else {
        bail!("tokens are signed with `jwt-secret`, which [auth] does not set")
    };
    let now = jsonwebtoken::get_current_timestamp();
    let mut token = json!({ "sub": identity.subject, "iat": now, "exp": now + lifetime.as_secs() });
    claims::set(&mut token, &config.roles_claim, json!(identity.roles));
    for (claim, text) in [
        ("iss", config.issuer.as_deref()),
        ("aud", config.audience.as_deref()),
        (rules.user_claim(), Some(identity.subject)),
        (rules.tenant_claim(), identity.tenant),
    ] {
        if let Some(text) = text {
            claims::set(&mut token, claim, json!(text));
        }
    }
    Ok(jsonwebtoken::encode(&Header::default(), &token, &EncodingKey::from_secret(secret.expose_secret().as_bytes())?)?)
}
