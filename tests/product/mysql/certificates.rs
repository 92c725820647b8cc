//! Certificates that MySQL's own clients accept, although the web's rules do not.

use crate::support::{COUNTERS, Cluster, Project, assert_contains};
use crate::urls::{openssl, self_signed, version_1};

#[tokio::test]
async fn the_certificates_that_mysqls_clients_accept_connect_and_no_others() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // `twin` has the name of `self` and another key. Likewise `impostor` for `root`.
    for (name, common_name) in [("self", "localhost"), ("twin", "localhost"), ("root", "root"), ("impostor", "root")] {
        self_signed(directory, name, common_name);
    }
    version_1(directory, "old", "localhost");
    version_1(directory, "client", "app");
    // MySQL's own setup writes its keys in the older of the two forms.
    openssl(directory, "ec -in client.key -out traditional.key");
    let in_directory = |text: &str| text.replace("DIR", directory.to_str().unwrap());
    let present = |name: &str| {
        for extension in ["crt", "key"] {
            let file = |name| directory.join(format!("{name}.{extension}"));
            std::fs::copy(file(name), file("server")).unwrap();
        }
    };
    present("old");
    let cluster =
        Cluster::mysql(&in_directory("--ssl-cert=DIR/server.crt --ssl-key=DIR/server.key --ssl-ca=DIR/root.crt")).await;
    let mut project =
        Project::on(&cluster, COUNTERS, "counters { capture: log; emit-events: insert }").await.migrated();
    // Neither user can log in without TLS.
    for (user, requirement) in [("app", "SSL"), ("certified", "SUBJECT '/CN=app'")] {
        project
            .db
            .run(&format!("CREATE USER {user}@localhost REQUIRE {requirement}; GRANT ALL ON *.* TO {user}@localhost"))
            .await;
    }

    // Each case has a user and a host, options, and the words of its refusal if it is refused.
    type Case = (&'static str, &'static str, Option<&'static str>);
    let servers: [(&str, &[Case]); 2] = [
        (
            "self",
            &[
                ("app@127.0.0.1", "ssl-mode=verify_ca&ssl-ca=DIR/self.crt", None),
                ("app@localhost", "ssl-mode=verify_identity&ssl-ca=DIR/self.crt", None),
                ("app@127.0.0.1", "ssl-mode=verify_identity&ssl-ca=DIR/self.crt", Some("certificate")),
                ("app@localhost", "ssl-mode=verify_ca&ssl-ca=DIR/twin.crt", Some("certificate")),
                ("app@localhost", "ssl-ca=DIR/self.key", Some("not in PEM, or holds something else")),
            ],
        ),
        (
            "old",
            &[
                ("app@127.0.0.1", "", None),
                ("app@127.0.0.1", "ssl-mode=required", None),
                ("app@127.0.0.1", "ssl-mode=verify_ca&ssl-ca=DIR/root.crt", None),
                ("app@localhost", "ssl-mode=verify_ca&ssl-ca=DIR/impostor.crt", Some("certificate")),
                ("app@localhost", "ssl-mode=verify_identity", Some("certificate")),
                ("certified@localhost", "", Some("Access denied")),
                ("certified@localhost", "ssl-cert=DIR/client.crt&ssl-key=DIR/old.key", Some("no pair")),
                ("certified@localhost", "ssl-cert=DIR/client.crt&ssl-key=DIR/traditional.key", None),
                ("certified@localhost", "ssl-ca=DIR/root.crt&ssl-cert=DIR/client.crt&ssl-key=DIR/client.key", None),
            ],
        ),
    ];
    let port = cluster.server.port;
    let reload = if project.db.is_mariadb().await { "FLUSH SSL" } else { "ALTER INSTANCE RELOAD TLS" };
    for (name, cases) in servers {
        present(name);
        project.db.run(reload).await;
        for (login, options, refusal) in cases {
            project.configure(&in_directory(&format!("database.url = 'mysql://{login}:{port}/shop?{options}'")));
            let outcome = project.run(&["check"]);
            assert_eq!(outcome.status, Some(refusal.is_some().into()), "{name}, {options}: {}", outcome.stderr);
            assert_contains(&outcome.stderr, refusal.as_slice());
        }
    }
    // The binlog is read with the last of those URLs.
    let mut app = project.serve().await;
    app.db.run("INSERT INTO counters (n) VALUES (1)").await;
    app.receiver.await_accepted(1).await;

    // Without `ssl-ca`, the system's authorities count.
    app.configure(&format!("database.url = 'mysql://app@localhost:{port}/shop?ssl-mode=verify_identity'"));
    let checked = app.command(&["check"]).env("SSL_CERT_FILE", directory.join("root.crt")).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
}
