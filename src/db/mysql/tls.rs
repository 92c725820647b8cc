//! Configures TLS from the options of MySQL's own clients, and from those that other drivers have in their place.

use std::path::PathBuf;

use anyhow::{Context, bail};
use mysql_async::{ClientIdentity, SslOpts};

use crate::db::url::Options;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disabled,
    Preferred,
    Required,
    /// The driver cannot check the chain without the host's name, so this stands for `VERIFY_CA` too.
    Verified,
}

const MODES: [(&str, Mode); 5] = [
    ("DISABLED disable", Mode::Disabled),
    ("PREFERRED prefer", Mode::Preferred),
    ("REQUIRED require trust", Mode::Required),
    ("VERIFY_CA", Mode::Verified),
    ("VERIFY_IDENTITY verify-full", Mode::Verified),
];

/// Options that are true or false, with the mode that each of those two values asks for.
const FLAGS: [(&str, Option<Mode>, Option<Mode>); 9] = [
    ("useSSL", Some(Mode::Required), Some(Mode::Disabled)),
    ("requireSSL", Some(Mode::Required), None),
    ("ssl_disabled", Some(Mode::Disabled), None),
    ("verifyServerCertificate", Some(Mode::Verified), None),
    ("ssl_verify_cert", Some(Mode::Verified), None),
    ("ssl_verify_identity", Some(Mode::Verified), None),
    ("ssl_check_hostname", Some(Mode::Verified), None),
    ("sslverify", Some(Mode::Verified), None),
    // Without TLS, the driver would ask the server for the key with which it encrypts the password.
    ("allowPublicKeyRetrieval", None, Some(Mode::Required)),
];

/// Options that have words of their own for the modes: Node's, Go's and Prisma's.
const WORDS: [(&str, &[(&str, Mode)]); 3] = [
    (
        "ssl",
        &[
            ("false 0", Mode::Disabled),
            (r#"true 1 {"rejectUnauthorized":false}"#, Mode::Required),
            (r#"{"rejectUnauthorized":true}"#, Mode::Verified),
        ],
    ),
    (
        "tls",
        &[
            ("false", Mode::Disabled),
            ("preferred", Mode::Preferred),
            ("skip-verify", Mode::Required),
            ("true", Mode::Verified),
        ],
    ),
    ("sslaccept", &[("accept_invalid_certs", Mode::Required), ("strict", Mode::Verified)]),
];

pub struct Tls {
    /// `None` if TLS is disabled.
    pub options: Option<SslOpts>,
    pub is_optional: bool,
}

impl Tls {
    pub fn parse(options: &mut Options) -> anyhow::Result<Self> {
        options.refuse(
            "sslidentity sslpassword",
            "is not supported: give `ssl-cert` and an unencrypted `ssl-key`, in PEM",
        )?;
        let read = |path: PathBuf| std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        let mut authority = options.path("ssl-ca sslrootcert serverSslCert");
        let mut identity = None;
        match (options.path("ssl-cert"), options.path("ssl-key")) {
            (None, None) => {}
            (Some(certificate), Some(key)) => {
                identity = Some(ClientIdentity::new(read(certificate)?.into(), read(key)?.into()));
            }
            // Prisma's `sslcert` is the authority.
            (Some(certificate), None) if authority.is_none() => authority = Some(certificate),
            _ => bail!("`ssl-cert` and `ssl-key` go together"),
        }
        let mode = mode(options)?.unwrap_or(if authority.is_some() { Mode::Verified } else { Mode::Preferred });
        let tls = SslOpts::default().with_client_identity(identity);
        let tls = match (mode, authority) {
            (Mode::Disabled, _) => None,
            (_, Some(authority)) => {
                Some(tls.with_disable_built_in_roots(true).with_root_certs(vec![read(authority)?.into()]))
            }
            (_, None) => Some(tls.with_danger_accept_invalid_certs(mode != Mode::Verified)),
        };
        Ok(Self { options: tls, is_optional: mode == Mode::Preferred })
    }
}

/// Returns the strictest mode that any option asks for.
fn mode(options: &mut Options) -> anyhow::Result<Option<Mode>> {
    let mut strictest = options.choice("ssl-mode", &MODES)?;
    for (name, if_true, if_false) in FLAGS {
        strictest = strictest.max(options.flag(name)?.and_then(|is_set| if is_set { if_true } else { if_false }));
    }
    for (name, words) in WORDS {
        strictest = strictest.max(options.choice(name, words)?);
    }
    Ok(strictest)
}
