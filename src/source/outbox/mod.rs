//! Events from a table that is polled.

mod cursor;
mod describe;
mod epoch;
mod feed;
mod rollout;

pub use cursor::Cursor;
pub use describe::Describer;
pub use epoch::{EpochFeed, place_in_epoch};
pub use feed::OutboxFeed;
pub use rollout::Rollout;
