//! Configures TLS from the options of MySQL's own clients, and from those that other drivers have in their place.
//!
//! The driver uses OpenSSL, as MySQL's own clients do. With rustls it takes no custom verifier, and would refuse an X.509
//! version 1 certificate, a self-signed one, and one that has the host only as its common name.

use std::path::Path;

use anyhow::{Context, bail};
use mysql_async::{ClientIdentity, SslOpts};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::stack::Stack;
use openssl::x509::X509;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::db::certificates::read_pem;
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
}

impl Tls {
    pub fn parse(options: &mut Options) -> anyhow::Result<Self> {
        options.refuse(
            "sslidentity sslpassword",
            "is not supported: give `ssl-cert` and an unencrypted `ssl-key`, in PEM",
        )?;
        let mut authority = options.path("ssl-ca sslrootcert serverSslCert");
        let mut identity = None;
        match (options.path("ssl-cert"), options.path("ssl-key")) {
            (None, None) => {}
            (Some(certificate), Some(key)) => identity = Some(client_identity(&certificate, &key)?),
            // Prisma's `sslcert` is the authority.
            (Some(certificate), None) if authority.is_none() => authority = Some(certificate),
            _ => bail!("`ssl-cert` and `ssl-key` go together"),
        }
        let mode = mode(options)?.unwrap_or(if authority.is_some() { Mode::Verified } else { Mode::Preferred });
        // Anyone can get a certificate from a public authority for a name of their own.
        let allows_any_name = mode == Mode::VerifiedChain && authority.is_some();
        let tls = SslOpts::default().with_client_identity(identity).with_danger_skip_domain_validation(allows_any_name);
        let tls = match (mode, authority) {
            (Mode::Disabled, _) => None,
            (_, Some(authority)) => {
                let roots = read_pem::<CertificateDer>(&authority)?.into_iter().map(|it| it.to_vec().into());
                Some(tls.with_disable_built_in_roots(true).with_root_certs(roots.collect()))
            }
            (_, None) => Some(tls.with_danger_accept_invalid_certs(mode < Mode::VerifiedChain)),
        };
        Ok(Self { options: tls, is_optional: mode == Mode::Preferred })
    }
}

/// The driver takes a client's certificate only as a PKCS #12 archive, which this makes in memory.
fn client_identity(certificates: &Path, key: &Path) -> anyhow::Result<ClientIdentity> {
    let chain = read_pem::<CertificateDer>(certificates)?;
    let unreadable = || format!("cannot read an unencrypted key in PEM from {}", key.display());
    let key = PrivateKeyDer::from_pem_file(key).with_context(unreadable)?;
    let archive = || {
        let mut issuers = Stack::new()?;
        // The driver's TLS library sends the issuers in the reverse of the archive's order.
        for issuer in chain[1..].iter().rev() {
            issuers.push(X509::from_der(issuer)?)?;
        }
        let (own, key) = (X509::from_der(&chain[0])?, PKey::private_key_from_der(key.secret_der())?);
        Pkcs12::builder().cert(&own).pkey(&key).ca(issuers).build2("")?.to_der()
    };
    Ok(ClientIdentity::new(archive().context("`ssl-cert` and `ssl-key` are damaged, or are no pair")?.into()))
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
