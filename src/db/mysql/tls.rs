//! Configures TLS from the options of MySQL's own clients, and from those that other drivers have in their place.

use std::path::PathBuf;

use anyhow::{Context, bail};
use mysql_async::{ClientIdentity, IoError, SslOpts};
use rustls::CertificateError::NotValidForNameContext;

use crate::db::url::Options;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disabled,
    Preferred,
    Required,
    VerifiedChain,
    Verified,
}

const MODES: [(&str, Mode); 5] = [
    ("DISABLED disable", Mode::Disabled),
    ("PREFERRED prefer", Mode::Preferred),
    ("REQUIRED require trust", Mode::Required),
    ("VERIFY_CA", Mode::VerifiedChain),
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
    /// The options to connect with again, if the certificate is trusted but is for another name, and that is allowed.
    pub for_any_name: Option<SslOpts>,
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
        // Anyone can get a certificate from a public authority for a name of their own.
        let allows_any_name = mode == Mode::VerifiedChain && authority.is_some();
        let tls = SslOpts::default().with_client_identity(identity);
        let tls = match (mode, authority) {
            (Mode::Disabled, _) => None,
            (_, Some(authority)) => {
                Some(tls.with_disable_built_in_roots(true).with_root_certs(vec![read(authority)?.into()]))
            }
            (_, None) => Some(tls.with_danger_accept_invalid_certs(mode < Mode::VerifiedChain)),
        };
        let for_any_name = tls.clone().filter(|_| allows_any_name).map(without_name_check);
        Ok(Self { options: tls, is_optional: mode == Mode::Preferred, for_any_name })
    }
}

/// The driver skips the check only if rustls's message contains `NotValidForName`, which it does only by quoting the
/// expected name. That name is also sent to the server, and a proxy may route by it, so the real one is tried first.
fn without_name_check(options: SslOpts) -> SslOpts {
    options.with_danger_skip_domain_validation(true).with_danger_tls_hostname_override(Some("NotValidForName"))
}

pub fn is_for_another_name(error: &mysql_async::Error) -> bool {
    let mysql_async::Error::Io(IoError::Io(error)) = error else { return false };
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(NotValidForNameContext { .. })))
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
