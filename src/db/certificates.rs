//! Verifies a database server's certificate.
//!
//! rustls follows the web's rules, and so rejects certificates that the databases' manuals tell people to make and that
//! their own clients accept. With a file of trusted certificates, this module also accepts:
//! - a server certificate that is itself in the file;
//! - an X.509 version 1 certificate that an authority in the file has signed;
//! - the host's name as the common name, if the certificate lists no alternative names.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{self, CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName};
use rustls::pki_types::{SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore};
use rustls::{SignatureScheme, SupportedProtocolVersion};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

/// What a server's certificate must satisfy. By default any certificate will do.
#[derive(Default)]
pub struct Trust {
    /// The certificates in the file that the user named.
    pub own: Vec<CertificateDer<'static>>,
    pub uses_system_roots: bool,
    pub revocations: Vec<CertificateRevocationListDer<'static>>,
    pub checks_name: bool,
}

impl Trust {
    pub fn checks_chain(&self) -> bool {
        self.uses_system_roots || !self.own.is_empty()
    }

    pub fn client_config(
        self,
        versions: &[&'static SupportedProtocolVersion],
    ) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let chains = self.checks_chain().then(|| self.chain_verifier(&provider)).transpose()?;
        let verifier = Verifier { trust: self, chains, provider: provider.clone() };
        let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(versions)?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
    }

    fn chain_verifier(&self, provider: &Arc<CryptoProvider>) -> anyhow::Result<Arc<WebPkiServerVerifier>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.own.iter().cloned());
        if self.uses_system_roots {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let builder = builder.with_crls(self.revocations.iter().cloned()).enforce_revocation_expiration();
        builder.build().context("the trusted certificates or their revocation lists cannot be used")
    }
}

/// Reads every certificate, or every revocation list, in a PEM file.
pub fn read_pem<T: PemObject>(path: &Path) -> anyhow::Result<Vec<T>> {
    let objects = T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let objects = objects.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!objects.is_empty(), "{} is not in PEM, or holds something else", path.display());
    Ok(objects)
}

struct Verifier {
    trust: Trust,
    /// `None` if any certificate will do.
    chains: Option<Arc<WebPkiServerVerifier>>,
    provider: Arc<CryptoProvider>,
}

impl std::fmt::Debug for Verifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Verifier")
    }
}

impl Verifier {
    fn own_certificates(&self) -> impl Iterator<Item = Certificate> {
        self.trust.own.iter().filter_map(|der| parse(der).ok())
    }

    /// Returns whether the user's file vouches for the certificate with no chain in between. Revocation lists and name
    /// constraints are checked only along a chain, so either of them rules this out.
    fn is_directly_trusted(&self, certificate: &Certificate) -> bool {
        let is_issuer = |issuer: &Certificate| {
            let (Ok(message), Ok(wanted)) =
                (certificate.tbs_certificate.to_der(), algorithm_id(&certificate.signature_algorithm))
            else {
                return false;
            };
            let algorithms = self.provider.signature_verification_algorithms.all.iter().copied();
            let algorithms = algorithms.filter(|it| *it.signature_alg_id() == *wanted);
            issuer.tbs_certificate.subject == certificate.tbs_certificate.issuer
                && !has_extension(issuer, rfc5280::ID_CE_NAME_CONSTRAINTS)
                && has_signed(issuer, algorithms, &message, certificate.signature.raw_bytes())
        };
        let is_version_1 = certificate.tbs_certificate.version == Version::V1;
        self.trust.revocations.is_empty()
            && self.own_certificates().any(|own| own == *certificate || is_version_1 && is_issuer(&own))
    }

    /// Name constraints are not checked against a common name, so it counts only where no authority has any.
    fn has_common_name(&self, certificate: &CertificateDer, intermediates: &[CertificateDer], host: &str) -> bool {
        let Ok(certificate) = parse(certificate) else { return false };
        let is_unconstrained = |it| parse(it).is_ok_and(|it| !has_extension(&it, rfc5280::ID_CE_NAME_CONSTRAINTS));
        let mut attributes = certificate.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
        let common_name = attributes.find(|it| it.oid == rfc4519::CN).map(|it| it.value.value());
        !self.trust.own.is_empty()
            && !has_extension(&certificate, rfc5280::ID_CE_SUBJECT_ALT_NAME)
            && self.trust.own.iter().all(is_unconstrained)
            && intermediates.iter().all(is_unconstrained)
            && common_name.is_some_and(|name| match (name.strip_prefix(b"*."), host.split_once('.')) {
                (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent.as_bytes()),
                _ => name.eq_ignore_ascii_case(host.as_bytes()),
            })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(chains) = &self.chains else { return Ok(ServerCertVerified::assertion()) };
        let name_check = if let Some(trusted) = parse(certificate).ok().filter(|it| self.is_directly_trusted(it)) {
            check_dates(&trusted, now)?;
            let parsed = ParsedCertificate::try_from(certificate).map_err(|_| CertificateError::NotValidForName.into());
            parsed.and_then(|parsed| verify_server_name(&parsed, name))
        } else {
            // The name is checked last, so this error means that the chain is good.
            match chains.verify_server_cert(certificate, intermediates, name, ocsp_response, now) {
                Err(
                    error @ Error::InvalidCertificate(
                        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
                    ),
                ) => Err(error),
                outcome => return outcome,
            }
        };
        if self.trust.checks_name && !self.has_common_name(certificate, intermediates, &name.to_str()) {
            name_check?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let supported = &self.provider.signature_verification_algorithms;
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls12_signature(message, certificate, signature, supported);
        }
        let of_scheme = supported.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let algorithms = of_scheme.flat_map(|(_, algorithms)| algorithms.iter().copied());
        let is_valid = has_signed(&parse(certificate)?, algorithms, message, signature.signature());
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let supported = &self.provider.signature_verification_algorithms;
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls13_signature(message, certificate, signature, supported);
        }
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, supported)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn parse(der: &CertificateDer) -> Result<Certificate, CertificateError> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)
}

fn has_extension(certificate: &Certificate, id: ObjectIdentifier) -> bool {
    certificate.tbs_certificate.extensions.iter().flatten().any(|extension| extension.extn_id == id)
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = &certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// Returns whether the signer's key made the signature, by one of the `algorithms`.
fn has_signed(
    signer: &Certificate,
    mut algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    let Ok(key_type) = algorithm_id(&key.algorithm) else { return false };
    algorithms.any(|it| {
        *it.public_key_alg_id() == *key_type
            && it.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
    })
}

/// Encodes an algorithm's identifier as rustls does: the members of its sequence, without the sequence's header.
fn algorithm_id(algorithm: &AlgorithmIdentifierOwned) -> x509_cert::der::Result<Vec<u8>> {
    Ok([algorithm.oid.to_der()?, algorithm.parameters.to_der()?].concat())
}
