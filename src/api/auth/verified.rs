//! Tokens that have passed, so that a client's next request is not verified and parsed again.

use std::num::NonZeroUsize;
use std::sync::Arc;

use aws_lc_rs::digest;
use jsonwebtoken::DecodingKey;
use lru::LruCache;
use parking_lot::Mutex;

use crate::api::caller::Caller;
use crate::error::Result;

const TOKENS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const LONGEST_TOKEN: usize = 4 << 10;

/// By each token's digest, so that no comparison takes a time that depends on a real one.
type Entries = LruCache<Box<[u8]>, (Arc<DecodingKey>, Arc<Caller>)>;

pub struct Verified(Mutex<Entries>);

impl Verified {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(TOKENS)))
    }

    /// Calls `verify` unless the token has passed under this very key, and is yet to expire.
    pub fn caller(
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
        if token.len() <= LONGEST_TOKEN {
            self.0.lock().put(digest.as_ref().into(), (key.clone(), caller.clone()));
        }
        Ok(caller)
    }
}

fn is_unexpired(caller: &Caller) -> bool {
    let now = jsonwebtoken::get_current_timestamp() as f64;
    caller.claims.get("exp").is_none_or(|end| end.as_f64().is_some_and(|end| now < end))
}
