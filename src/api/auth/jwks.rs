//! Caches an issuer's public keys (JWKS). They are fetched on first use, when stale, and on an unknown key id.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use reqwest::{Client, Url};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use crate::error::{Code, Error, Result};
use crate::runtime::http_client;

/// Rate-limits fetches, so that tokens with made-up key ids cannot flood the issuer.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long keys are cached, and so how long a key that the issuer has withdrawn is still accepted.
const MAX_AGE: Duration = Duration::from_mins(10);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 1 << 20;

pub struct KeySet {
    client: Client,
    url: Url,
    latest: Mutex<Option<Arc<FetchedKeys>>>,
    fetch_lock: tokio::sync::Mutex<()>,
    /// The unusable keys of the latest document. Each is logged once, however often the document is fetched.
    skipped: Mutex<HashSet<SkippedKey>>,
}

struct FetchedKeys {
    started: Instant,
    /// After a failed fetch these are the previous keys, so that an issuer's outage locks nobody out.
    keys: Vec<Key>,
    has_failed: bool,
}

#[derive(Clone)]
struct Key {
    id: Option<String>,
    algorithm: Option<Algorithm>,
    key: Arc<DecodingKey>,
}

#[derive(PartialEq, Eq, Hash)]
struct SkippedKey {
    id: Option<String>,
    cause: &'static str,
}

impl KeySet {
    pub fn new(url: &Url) -> reqwest::Result<Self> {
        Ok(Self {
            client: http_client::build(url, TIMEOUT)?,
            url: url.clone(),
            latest: Mutex::default(),
            fetch_lock: Default::default(),
            skipped: Mutex::default(),
        })
    }

    fn latest(&self) -> Option<Arc<FetchedKeys>> {
        self.latest.lock().clone()
    }

    /// Returns the key that the header names, or `None` if there is no such key for the header's algorithm.
    pub async fn key(self: &Arc<Self>, header: &Header) -> Result<Option<Arc<DecodingKey>>> {
        let asked = Instant::now();
        if let Some(key) = self.latest().filter(|set| asked < set.started + MAX_AGE).and_then(|set| set.find(header)) {
            return Ok(Some(key));
        }
        // Spawned so that the fetch outlives the request. Otherwise, if the issuer hangs and clients disconnect before
        // the timeout, no fetch would ever end.
        let fetch = tokio::spawn(self.clone().refresh(header.clone(), asked));
        let set = fetch.await.map_err(Error::internal)?;
        match set.find(header) {
            None if set.has_failed => Err(Error::new(Code::Unavailable, "the issuer's keys cannot be fetched")),
            key => Ok(key),
        }
    }

    /// Fetches the keys, unless a concurrent request already has. Requests that wait together share one fetch.
    async fn refresh(self: Arc<Self>, header: Header, asked: Instant) -> Arc<FetchedKeys> {
        let _guard = self.fetch_lock.lock().await;
        let previous = self.latest();
        match &previous {
            Some(set) if set.started >= asked || asked < set.started + MAX_AGE && set.find(&header).is_some() => {
                return set.clone();
            }
            Some(set) => sleep_until(set.started + MIN_FETCH_INTERVAL).await,
            None => {}
        }
        let started = Instant::now();
        let keys = self
            .fetch()
            .await
            .inspect_err(|error| tracing::warn!(cause = format!("{error:#}"), "cannot fetch `jwks-url`"));
        let has_failed = keys.is_err();
        let keys = keys.unwrap_or_else(|_| previous.map(|set| set.keys.clone()).unwrap_or_default());
        let set = Arc::new(FetchedKeys { started, keys, has_failed });
        *self.latest.lock() = Some(set.clone());
        set
    }

    async fn fetch(&self) -> anyhow::Result<Vec<Key>> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }

        let mut response = self.client.get(self.url.clone()).send().await.map_err(reqwest::Error::without_url)?;
        anyhow::ensure!(response.status().is_success(), "HTTP {}", response.status());
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend(chunk);
            anyhow::ensure!(body.len() <= MAX_BYTES, "the document is over {MAX_BYTES} bytes");
        }
        Ok(self.usable_keys(&serde_json::from_slice::<Document>(&body)?.keys))
    }

    /// Parses each key separately, so that one of an unsupported type does not invalidate the others.
    fn usable_keys(&self, published: &[Value]) -> Vec<Key> {
        let mut keys = Vec::new();
        let mut skipped = HashSet::new();
        for jwk in published {
            match signing_key(jwk) {
                Ok(key) => keys.push(key),
                Err(cause) => _ = skipped.insert(SkippedKey { id: jwk["kid"].as_str().map(Into::into), cause }),
            }
        }
        let mut logged = self.skipped.lock();
        for SkippedKey { id, cause } in skipped.difference(&logged) {
            tracing::warn!(kid = id, cause, "a key of `jwks-url` cannot be used");
        }
        *logged = skipped;
        keys
    }
}

/// Fails unless the JWK is a public key for signatures. The cause quotes nothing, since the key may be a secret.
fn signing_key(published: &Value) -> Result<Key, &'static str> {
    const UNREADABLE: &str = "its `kty`, `crv` or `alg` is not supported, or a parameter is missing or malformed";
    let jwk = Jwk::deserialize(published).map_err(|_| UNREADABLE)?;
    if !matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature)) {
        return Err("its `use` is not `sig`");
    }
    let key = DecodingKey::from_jwk(&jwk).map_err(|_| UNREADABLE)?;
    if key.family() == AlgorithmFamily::Hmac {
        return Err("it is a shared secret, with which anyone who reads it could sign");
    }
    if published["crv"].as_str().is_some_and(|curve| !["P-256", "P-384", "Ed25519"].contains(&curve)) {
        return Err("its `crv` is not P-256, P-384 or Ed25519");
    }
    let algorithm = jwk.common.key_algorithm.map(|name| name.to_string().parse()).transpose();
    let algorithm = algorithm.map_err(|_| "its `alg` is not a supported signature algorithm")?;
    if algorithm.is_some_and(|algorithm| !key.family().algorithms().contains(&algorithm)) {
        return Err("its `alg` does not fit its `kty`");
    }
    Ok(Key { id: jwk.common.key_id, algorithm, key: Arc::new(key) })
}

impl FetchedKeys {
    fn find(&self, header: &Header) -> Option<Arc<DecodingKey>> {
        let fits = |key: &&Key| {
            (header.kid.is_none() || key.id == header.kid)
                && key.key.family().algorithms().contains(&header.alg)
                && key.algorithm.is_none_or(|algorithm| algorithm == header.alg)
        };
        self.keys.iter().find(fits).map(|key| key.key.clone())
    }
}
