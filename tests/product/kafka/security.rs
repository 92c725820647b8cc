//! The Kafka sink over TLS and SASL. Tansu checks SCRAM logins but does not speak TLS, so the test terminates that.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{PARTITIONS, events, records};
use crate::conformance::delivery::{assert_complete, counters};
use crate::support::{Engine, Tansu, eventually};

const PASSWORD: &str = "correct-horse";

fn certificate(name: &str) -> String {
    format!("{}/{name}", std::env::var("AFTERWORD_TEST_CERTIFICATES").unwrap())
}

/// Accepts TLS with a certificate for `localhost`, and forwards to `broker`. Returns its port.
async fn terminate_tls(broker: String) -> u16 {
    let chain = vec![CertificateDer::from_pem_file(certificate("server.crt")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(certificate("server.key")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_no_client_auth().with_single_cert(chain, key).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (acceptor, broker) = (acceptor.clone(), broker.clone());
            tokio::spawn(async move {
                let mut client = acceptor.accept(client).await?;
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(broker).await?).await
            });
        }
    });
    port
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn only_a_trusted_broker_and_the_right_password_get_records_and_a_failure_says_why() {
    let mut broker = Tansu::with_topic("counters", PARTITIONS).await;
    let address = broker.server.address();
    broker.server.run(&format!("tansu user create --broker tcp://{address} --mechanism scram512 ann {PASSWORD}"));
    broker.server.crash();
    let port = terminate_tls(address.clone()).await;
    broker.start_behind(&format!("localhost:{port}"), "--authentication").await;

    let sink = |name: &str, host: &str, authority: &str, password: &str, timeout: &str| {
        format!(
            "[sinks.{name}]
             type = 'kafka'
             brokers = '{host}:{port}'
             topic = 'counters'
             max-attempts = 1
             timeout = '{timeout}'
             [sinks.{name}.properties]
             broker.address.family = 'v4'
             security.protocol = 'SASL_SSL'
             ssl.ca.location = '{}'
             sasl = {{ mechanism = 'SCRAM-SHA-512', username = 'ann', password = '{password}' }}\n",
            certificate(authority)
        )
    };
    let sinks = [
        sink("right", "localhost", "ca.crt", PASSWORD, "2m"),
        sink("untrusted", "localhost", "other-ca.crt", PASSWORD, "1s"),
        sink("misnamed", "127.0.0.1", "ca.crt", PASSWORD, "1s"),
        sink("refused", "localhost", "ca.crt", "wrong-horse", "1s"),
    ];
    let app = counters(Engine::Sqlite, &format!("sinks.hook = {{}}\n{}", sinks.concat())).await;
    app.db.add_events(5, "1", 0).await;
    for (name, cause) in [("untrusted", "certificate verify"), ("misnamed", "certificate verify"), ("refused", "auth")]
    {
        let rows = format!(
            "__afterword_deliveries JOIN __afterword_sinks USING (sink_id)
             WHERE name = '{name}' AND attempts = 0 AND error LIKE '%{cause}%'"
        );
        app.db.await_count(&rows, 1).await;
    }
    eventually("the records", async || {
        let sinks = app.json("status")["sinks"].take();
        sinks.as_array().unwrap().iter().any(|sink| sink["name"] == "right" && sink["backlog"] == 0).then_some(())
    })
    .await;
    assert!(!app.log().contains("-horse"), "{}", app.log());

    drop(app);
    broker.server.crash();
    broker.start().await;
    let events = events(&records(&address, "counters").await);
    assert_eq!(events.len(), 5);
    assert_complete(events, 5);
}
