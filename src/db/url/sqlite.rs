//! Finds the file that a SQLite URL names.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::{Options, Style, decoded};

/// Afterword sets its own locking, journal and foreign keys, whatever the application asks for itself.
const IGNORED: &str = "uri cache check_same_thread detect_types isolation_level cached_statements busy_timeout \
    journal_mode synchronous foreign_keys transaction_mode";

/// `text` is the URL after its scheme's colon.
pub fn path(text: &str, style: Style, directory: &Path) -> anyhow::Result<PathBuf> {
    let (path, query) = text.split_once('?').unwrap_or((text, ""));
    let mut options = Options::from_query(query, false, directory);
    options.refuse_unless(
        "mode",
        "rw rwc",
        "is not supported, since Afterword opens a file for reading and writing",
    )?;
    options.ignore(IGNORED);
    options.finish()?;

    let path = decoded(path).context("a `%` in it needs percent-encoding, as `%25`")?;
    ensure!(
        !matches!(path.trim_start_matches('/'), "" | ":memory:"),
        "it names no file, and Afterword cannot share another program's memory"
    );
    let Some(after_slashes) = path.strip_prefix("///") else {
        let path = path.strip_prefix("file:").unwrap_or(&path);
        return Ok(directory.join(path.strip_prefix("//").unwrap_or(path)));
    };
    // Symfony's name for the application's directory, and SQLite's own URL inside SQLAlchemy's.
    if let Some(inner) = ["%kernel.project_dir%/", "file:"].iter().find_map(|it| after_slashes.strip_prefix(it)) {
        return Ok(directory.join(inner));
    }
    let relative = directory.join(after_slashes);
    if style == Style::SqlAlchemy {
        return Ok(relative);
    }
    relative_or_absolute(relative, Path::new("/").join(after_slashes))
}

/// After three slashes, SQLAlchemy, Django and Symfony read a relative path, and Rails and SQLite an absolute one.
fn relative_or_absolute(relative: PathBuf, absolute: PathBuf) -> anyhow::Result<PathBuf> {
    match (relative.canonicalize(), absolute.canonicalize()) {
        (Ok(one), Ok(other)) if one != other => bail!(
            "it could mean {} or {}: write no slash after `sqlite:` for the first, and one for the second",
            one.display(),
            other.display()
        ),
        (Ok(_), _) => Ok(relative),
        (_, Ok(_)) => Ok(absolute),
        // A new file is never meant to be in the root directory.
        _ if absolute.parent().is_some_and(|it| it.is_dir() && it != Path::new("/")) => Ok(absolute),
        _ => Ok(relative),
    }
}
