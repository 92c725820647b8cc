//! Events from a table that is polled.

mod cursor;
mod describe;
mod feed;
mod rollout;

pub use cursor::Cursor;
pub use describe::Describer;
pub use feed::OutboxFeed;
pub use rollout::Rollout;
