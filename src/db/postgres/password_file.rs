//! Looks up passwords in libpq's password file, whose lines are `host:port:database:user:password`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Returns the password of the first line that matches the host, port, database and user in `wanted`. The file is read
/// for each connection, so that a password can be rotated without a restart.
pub fn look_up(path: &Path, wanted: [&str; 4]) -> io::Result<Option<String>> {
    let mut file = File::open(path)?;
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file.metadata()?) & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it, so run `chmod 600` on it"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    Ok(lines.find_map(|line| password_in(line, wanted)))
}

fn password_in(mut line: &str, wanted: [&str; 4]) -> Option<String> {
    for wanted in wanted {
        let (field, rest) = split_field(line);
        if field != wanted && !line.starts_with("*:") {
            return None;
        }
        line = rest?;
    }
    Some(split_field(line).0)
}

/// Returns the first field without its backslash escapes, and what follows its colon if it has one.
fn split_field(line: &str) -> (String, Option<&str>) {
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => return (field, Some(characters.as_str())),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}
