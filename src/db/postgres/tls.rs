//! Configures TLS from libpq's options, and from those that JDBC and Prisma have in their place.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, SupportedProtocolVersion};
use tokio_postgres::config::SslMode;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as oid;

use super::environment::home_file;
use crate::db::certificates::{Trust, read_pem};
use crate::db::url::{Options, Style};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: [(&str, Mode); 5] = [
    ("disable false 0", Mode::Disable),
    ("prefer allow", Mode::Prefer),
    ("require no-verify true 1", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];

/// The classes that JDBC's `sslfactory` can name, each with the mode that it implies.
const JDBC_FACTORIES: [(&str, Option<Mode>); 3] = [
    ("org.postgresql.ssl.LibPQFactory", None),
    ("org.postgresql.ssl.NonValidatingFactory", Some(Mode::Require)),
    ("org.postgresql.ssl.DefaultJavaSSLFactory", Some(Mode::VerifyFull)),
];

pub struct Tls {
    pub mode: SslMode,
    pub checks_chain: bool,
    pub config: Arc<ClientConfig>,
}

impl Tls {
    pub fn parse(options: &mut Options, style: Style) -> anyhow::Result<Self> {
        options.refuse(
            "sslidentity sslpassword",
            "is not supported: give `sslcert` and an unencrypted `sslkey`, in PEM",
        )?;
        options.refuse("sslcrldir", "is not supported: give the lists in one file, as `sslcrl`")?;
        options.refuse_unless("gssencmode", "disable allow prefer", "asks for GSSAPI, which is not supported")?;
        options.ignore("sslcompression uselibpqcompat krbsrvname gsslib gssdelegation");

        let roots = options.take("sslrootcert");
        let names_system = roots.as_ref().is_some_and(|it| it.value == "system");
        let mut roots = roots.filter(|_| !names_system).map(|it| it.path());
        let mut certificate = options.path("sslcert");
        let key = options.path("sslkey").or_else(|| home_file(".postgresql/postgresql.key"));
        // Prisma's `sslcert` is the authority. libpq's is the client's certificate, which has a key.
        if key.is_none() && roots.is_none() && !names_system {
            roots = certificate.take();
        }
        let mode = mode(options, style)?.unwrap_or(if names_system { Mode::VerifyFull } else { Mode::Prefer });
        if mode >= Mode::Require && !names_system {
            roots = roots.or_else(|| home_file(".postgresql/root.crt"));
        }
        // Anyone can get a certificate from a public authority for a name of their own.
        ensure!(
            roots.is_some() || mode == Mode::VerifyFull || mode != Mode::VerifyCa && !names_system,
            "the system's authorities need `sslmode=verify-full`; for another mode give `sslrootcert=FILE`"
        );
        let revocations = options.path("sslcrl").or_else(|| roots.as_ref().and(home_file(".postgresql/root.crl")));
        let trust = Trust {
            uses_system_roots: roots.is_none() && mode == Mode::VerifyFull,
            own: roots.as_deref().map(read_pem).transpose()?.unwrap_or_default(),
            revocations: revocations.as_deref().map(read_pem).transpose()?.unwrap_or_default(),
            checks_name: mode == Mode::VerifyFull,
        };
        let checks_chain = trust.checks_chain();
        ensure!(checks_chain || revocations.is_none(), "`sslcrl` needs `sslrootcert`");

        let builder = trust.client_config(&versions(options)?)?;
        let sends_certificate = options.choice("sslcertmode", &[("allow", true), ("disable", false)])? != Some(false);
        let mut config = match client_files(certificate, key)?.filter(|_| sends_certificate) {
            Some([certificate, key]) => builder.with_client_cert_resolver(Arc::new(identity(&certificate, &key)?)),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        config.enable_sni = options.flag("sslsni")? != Some(false);
        let mode = match mode {
            Mode::Disable => SslMode::Disable,
            Mode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        };
        Ok(Self { mode, checks_chain, config: Arc::new(config) })
    }
}

/// Returns the strictest mode that any option asks for.
fn mode(options: &mut Options, style: Style) -> anyhow::Result<Option<Mode>> {
    let named = options.choice("sslmode", &MODES)?;
    let mut ssl = options.choice("ssl", &MODES)?;
    let factory = options.choice("sslfactory", &JDBC_FACTORIES)?.flatten();
    // On its own, JDBC's `ssl=true` verifies the server.
    if style == Style::Jdbc && ssl == Some(Mode::Require) && named.is_none() && factory.is_none() {
        ssl = Some(Mode::VerifyFull);
    }
    let required = (options.flag("requiressl")? == Some(true)).then_some(Mode::Require);
    let accepted =
        options.choice("sslaccept", &[("strict", Some(Mode::VerifyFull)), ("accept_invalid_certs", None)])?;
    Ok(named.max(ssl).max(factory).max(required).max(accepted.flatten()))
}

fn versions(options: &mut Options) -> anyhow::Result<Vec<&'static SupportedProtocolVersion>> {
    const MINOR_VERSIONS: [(&str, u8); 4] = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
    let lowest = options.choice("ssl_min_protocol_version", &MINOR_VERSIONS)?.unwrap_or(2);
    let highest = options.choice("ssl_max_protocol_version", &MINOR_VERSIONS)?.unwrap_or(3);
    let allowed = [(2, &TLS12), (3, &TLS13)].into_iter().filter(|(minor, _)| (lowest..=highest).contains(minor));
    let allowed = Vec::from_iter(allowed.map(|(_, version)| version));
    ensure!(!allowed.is_empty(), "`ssl_max_protocol_version` leaves neither TLS 1.2 nor 1.3");
    Ok(allowed)
}

/// Returns the client's certificate and key, if it has any.
fn client_files(certificate: Option<PathBuf>, key: Option<PathBuf>) -> anyhow::Result<Option<[PathBuf; 2]>> {
    match (certificate.or_else(|| key.as_ref().and(home_file(".postgresql/postgresql.crt"))), key) {
        (Some(certificate), Some(key)) => Ok(Some([certificate, key])),
        (None, key) if key.is_none() || key == home_file(".postgresql/postgresql.key") => Ok(None),
        _ => bail!("`sslcert` and `sslkey` go together"),
    }
}

/// The certificate is not parsed, because rustls would reject one of X.509 version 1, which the server accepts.
fn identity(certificate: &Path, key: &Path) -> anyhow::Result<SingleCertAndKey> {
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read {}", key.display()))?;
    let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key)?;
    Ok(CertifiedKey::new(read_pem(certificate)?, key).into())
}

/// Returns whether the two sides failed to agree on TLS, as opposed to losing the connection.
pub fn is_tls_error(error: &std::io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>())
}

/// Returns the SCRAM channel binding data: the server certificate's hash, by the function of its signature.
pub fn binding_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    let function = match x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        oid::SHA_1_WITH_RSA_ENCRYPTION | oid::SHA_256_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_256 => &digest::SHA256,
        oid::SHA_384_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_384 => &digest::SHA384,
        oid::SHA_512_WITH_RSA_ENCRYPTION | oid::ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(function, certificate).as_ref().to_vec())
}
