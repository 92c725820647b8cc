//! Sets up logging to standard error.

use anyhow::{Context, bail};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Library logs are disabled at every level, because they contain SQL statements and values.
pub fn start(is_server: bool) -> anyhow::Result<()> {
    let level = match std::env::var("AFTERWORD_LOG") {
        Ok(level) => level.parse().context("AFTERWORD_LOG is wrong")?,
        Err(_) if is_server => LevelFilter::INFO,
        Err(_) => LevelFilter::WARN,
    };
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let layer = match std::env::var("AFTERWORD_LOG_FORMAT").unwrap_or_default().to_lowercase().as_str() {
        "" | "text" => layer.boxed(),
        "json" => layer.json().flatten_event(true).boxed(),
        _ => bail!("AFTERWORD_LOG_FORMAT is wrong: write `text` or `json`"),
    };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("afterword", level)).init();
    Ok(())
}
