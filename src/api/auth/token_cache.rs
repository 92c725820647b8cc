//! Caches verified tokens, so that a client's next request skips the signature check and the parsing.

use std::num::NonZeroUsize;
use std::sync::Arc;

use aws_lc_rs::digest;
use jsonwebtoken::DecodingKey;
use lru::LruCache;
use parking_lot::Mutex;

use crate::api::caller::Caller;
use crate::error::Result;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_TOKEN_BYTES: usize = 4 << 10;

/// Keyed by the token's digest, so that the timing of a lookup leaks nothing about a valid token.
type Entries = LruCache<Box<[u8]>, (Arc<DecodingKey>, Arc<Caller>)>;

pub struct TokenCache(Mutex<Entries>);

impl TokenCache {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }

    /// Calls `verify`, unless the token was already verified with this same key and has not expired.
    pub fn get_or_verify(
        &self,
        token: &str,
        key: &Arc<DecodingKey>,
        verify: impl FnOnce() -> Result<Caller>,
    ) -> Result<Arc<Caller>> {
        let digest = digest::digest(&digest::SHA256, token.as_bytes());
        if let Some((signer, caller)) = self.0.lock().get(digest.as_ref())
            && Arc::ptr_eq(signer, key)
            && is_unexpired(caller)
        {
            return Ok(caller.clone());
        }
        let caller = Arc::new(verify()?);
        if token.len() <= MAX_TOKEN_BYTES {
            self.0.lock().put(digest.as_ref().into(), (key.clone(), caller.clone()));
        }
        Ok(caller)
    }
}

fn is_unexpired(caller: &Caller) -> bool {
    let now = jsonwebtoken::get_current_timestamp() as f64;
    caller.claims.get("exp").is_none_or(|end| end.as_f64().is_some_and(|end| now < end))
}
