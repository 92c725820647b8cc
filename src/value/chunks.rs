//! JSON text stored as a list of buffers, so that a large value can be nested in another without being copied.

use bytes::Bytes;

use super::json::write_string;

/// `append` copies a text shorter than this, which is cheaper than sending it as a chunk of its own.
const MIN_MOVED_BYTES: usize = 4 << 10;
/// Copied texts are collected in chunks of this size.
const CHUNK_BYTES: usize = 32 << 10;
/// Space left free at the end of a chunk for the punctuation that follows its last value.
const MARGIN: usize = 256;

/// Cloning copies only the last chunk and shares the others.
#[derive(Clone, Default)]
pub struct JsonChunks {
    finished: Vec<Bytes>,
    finished_len: usize,
    tail: String,
}

impl From<String> for JsonChunks {
    fn from(tail: String) -> Self {
        Self { tail, ..Self::default() }
    }
}

impl JsonChunks {
    /// Starts a text with `prefix`, and reserves capacity for `bytes` more to be written or copied in.
    pub fn with_prefix(prefix: &str, bytes: usize) -> Self {
        Self::from(String::with_capacity(prefix.len() + bytes) + prefix)
    }

    pub fn list(items: Vec<Self>) -> Self {
        let copied = items.iter().map(|item| item.copied_len() + 1).sum::<usize>();
        let mut list = Self::with_prefix("[", copied.min(CHUNK_BYTES - MARGIN) + 1);
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                list.tail.push(',');
            }
            list.append(item);
        }
        list.tail.push(']');
        list
    }

    pub fn len(&self) -> usize {
        self.finished_len + self.tail.len()
    }

    /// Returns how many bytes `append` would copy if it were passed this text.
    pub fn copied_len(&self) -> usize {
        if self.len() < MIN_MOVED_BYTES { self.len() } else { 0 }
    }

    /// Returns the last chunk, which is the only writable one.
    pub fn tail(&mut self) -> &mut String {
        &mut self.tail
    }

    /// Starts the member at `index` of an open object. The caller appends its value.
    pub fn member(&mut self, index: usize, name: &str) -> &mut String {
        if index > 0 {
            self.tail.push(',');
        }
        write_string(&mut self.tail, name);
        self.tail.push(':');
        &mut self.tail
    }

    pub fn append(&mut self, mut other: Self) {
        if other.len() >= MIN_MOVED_BYTES {
            self.finish_chunk();
            other.finish_chunk();
            self.finished_len += other.finished_len;
            return self.finished.append(&mut other.finished);
        }
        if self.tail.len() + other.len() > CHUNK_BYTES - MARGIN {
            self.finish_chunk();
            self.tail.reserve(CHUNK_BYTES);
        }
        debug_assert!(other.finished.is_empty(), "only a long text has several chunks");
        self.tail.push_str(&other.tail);
    }

    fn finish_chunk(&mut self) {
        if !self.tail.is_empty() {
            self.finished_len += self.tail.len();
            self.finished.push(Box::<[u8]>::from(std::mem::take(&mut self.tail).into_boxed_str()).into());
        }
    }

    pub fn into_string(self) -> String {
        if self.finished.is_empty() {
            return self.tail;
        }
        let mut bytes = Vec::with_capacity(self.len());
        for chunk in self.into_bytes() {
            bytes.extend_from_slice(&chunk);
        }
        // This cannot fail, because each chunk was a `String`.
        String::from_utf8(bytes).unwrap_or_default()
    }

    pub fn into_bytes(mut self) -> Vec<Bytes> {
        self.finished.extend((!self.tail.is_empty()).then(|| self.tail.into()));
        self.finished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_lists_keep_their_text_whatever_the_sizes() {
        fn build(random: &mut fastrand::Rng, depth: usize) -> (JsonChunks, String) {
            if depth == 0 {
                let longest = 1 << random.u32(..16);
                let text = random.alphabetic().to_string().repeat(random.usize(..longest));
                return (text.clone().into(), text);
            }
            let (chunks, texts): (Vec<_>, Vec<_>) = (0..random.u8(..40)).map(|_| build(random, depth - 1)).unzip();
            (JsonChunks::list(chunks), format!("[{}]", texts.join(",")))
        }
        for seed in 0..20 {
            let (chunks, text) = build(&mut fastrand::Rng::with_seed(seed), 2);
            assert_eq!(chunks.len(), text.len());
            assert!(chunks.into_bytes().concat() == text.as_bytes(), "{seed}");
        }
    }
}
