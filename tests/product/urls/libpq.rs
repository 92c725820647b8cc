//! libpq's variables, files and TLS, on servers whose certificates and `pg_hba.conf` the tests choose.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use super::{check, self_signed, version_1};
use crate::log::{ITEMS, LOG_ALL};
use crate::support::{Cluster, Project, assert_contains};

const SELF_SIGNED: &str = "-c ssl=on -c ssl_cert_file=../self.crt -c ssl_key_file=../self.key";

/// Restarts the server with this `pg_hba.conf`, after a line for the test's own connection.
async fn restart(cluster: &mut Cluster, admitted: &str, options: &str) {
    cluster.server.stop("INT");
    let owner = cluster.server.path("data").metadata().unwrap().uid();
    for key in ["self.key", "old.key"].map(|name| cluster.server.path(name)).iter().filter(|it| it.exists()) {
        chown(key, Some(owner), None).unwrap();
    }
    std::fs::write(cluster.server.path("data/pg_hba.conf"), format!("host all postgres all trust\n{admitted}\n"))
        .unwrap();
    cluster.start_with(&format!("-c wal_level=logical {options}")).await;
}

async fn logged_on(cluster: &Cluster) -> Project {
    let role = r"CREATE ROLE app LOGIN SUPERUSER PASSWORD 'p:a#s/s\+'";
    let project = Project::on(cluster, &format!("{ITEMS}; {role}"), "").await;
    project.set_rules_without_outbox(LOG_ALL);
    project
}

/// Connects through the pool, and through the replication client, which `migrate` needs to create a new slot.
#[track_caller]
fn assert_connects(project: &mut Project, url: &str, variables: &[(&str, &str)]) {
    project.configure(&format!("database.url = '{url}'"));
    for arguments in [&["migrate"][..], &["log", "drop"]] {
        let mut command = project.command(arguments);
        let output = command.env("HOME", project.path("")).envs(variables.iter().copied()).output().unwrap();
        assert!(output.status.success(), "{url}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn variables_and_files_supply_what_the_url_leaves_out() {
    let mut cluster = Cluster::create().await;
    let mut project = logged_on(&cluster).await;
    let (host, port, sockets) = (cluster.server.address(), cluster.server.port.to_string(), cluster.server.path(""));
    let admitted = "host all app all scram-sha-256\nlocal all app scram-sha-256";
    restart(&mut cluster, admitted, &format!("-c unix_socket_directories={}", sockets.display())).await;
    let (bare, password) = (format!("postgres://app@{host}/postgres"), r"p:a#s/s\+");

    assert_connects(&mut project, &format!("postgres://app:{password}@{host}/postgres"), &[("PGPASSWORD", "wrong")]);
    let variables = [("PGPORT", &*port), ("PGUSER", "app"), ("PGPASSWORD", password), ("PGDATABASE", "postgres")];
    assert_connects(&mut project, "postgres://127.0.0.1", &variables);
    assert_connects(&mut project, &format!("postgres://?host={}&sslmode=require", sockets.display()), &variables);
    project.write(
        ".pg_service.conf",
        &format!("[other]\nuser=no\n\n[shop]\n# Ours\npassword={password}\n[last]\nport=1\n"),
    );
    assert_connects(&mut project, &format!("{bare}?service=shop"), &[("PGPASSWORD", "wrong")]);

    let lines =
        format!("# Comment\r\n127.0.0.1:1:*:app:wrong\r\n127.0.0.1:{port}:*:app:p\\:a#s/s\\\\+\r\n*:*:*:*:wrong\r\n");
    project.write("passwords", &lines);
    std::fs::set_permissions(project.path("passwords"), Permissions::from_mode(0o644)).unwrap();
    let named = format!("{bare}?passfile=passwords");
    assert_contains(&check(&mut project, &named, &[]).unwrap_err(), &["chmod 600"]);
    std::fs::set_permissions(project.path("passwords"), Permissions::from_mode(0o600)).unwrap();
    assert_connects(&mut project, &named, &[]);
    assert_connects(&mut project, &bare, &[("PGPASSFILE", "passwords")]);
    std::fs::rename(project.path("passwords"), project.path(".pgpass")).unwrap();
    assert_connects(&mut project, &format!("{bare}?target_session_attrs=primary"), &[]);

    for (variable, value, words) in [
        ("PGSSLMODE", "require", "does not support TLS"),
        ("PGTARGETSESSIONATTRS", "standby", "is not a standby"),
        ("PGREQUIREAUTH", "scram-sha-256", "`PGREQUIREAUTH` is not supported"),
        ("PGSERVICE", "missing", "in no service file"),
    ] {
        assert_contains(&check(&mut project, &bare, &[(variable, value)]).unwrap_err(), &[words]);
    }
}

#[tokio::test]
async fn the_tls_that_libpq_accepts_connects_and_no_other() {
    let mut cluster = Cluster::create().await;
    let mut project = logged_on(&cluster).await;
    let (directory, port) = (cluster.server.path(""), cluster.server.port);
    // `twin` has the name of `self` and another key. Likewise `impostor` for `root`.
    for (name, common_name) in [("self", "localhost"), ("twin", "localhost"), ("root", "root"), ("impostor", "root")] {
        self_signed(&directory, name, common_name);
    }
    version_1(&directory, "old", "localhost");
    version_1(&directory, "client", "app");

    let version_1 = SELF_SIGNED.replace("self", "old") + " -c ssl_ca_file=../root.crt";
    // Each case has a host, options, and the words of its refusal if it is refused.
    type Case = (&'static str, &'static str, Option<&'static str>);
    let servers: [(&str, &str, &[Case]); 3] = [
        (
            "hostssl all app all trust",
            SELF_SIGNED,
            &[
                ("localhost", "sslmode=verify-full&sslrootcert=DIR/self.crt", None),
                ("127.0.0.1", "sslmode=verify-ca&sslrootcert=DIR/self.crt", None),
                ("localhost", "sslaccept=strict&sslcert=DIR/self.crt", None),
                ("127.0.0.1", "sslmode=verify-full&sslrootcert=DIR/self.crt", Some("certificate")),
                ("localhost", "sslmode=verify-ca&sslrootcert=DIR/twin.crt", Some("certificate")),
                ("localhost", "sslaccept=strict", Some("certificate")),
            ],
        ),
        (
            "hostssl all app all cert",
            &version_1,
            &[
                ("127.0.0.1", "CLIENT", None),
                ("127.0.0.1", "CLIENT&sslmode=require&ssl_max_protocol_version=TLSv1.2", None),
                ("localhost", "CLIENT&sslmode=verify-full&sslrootcert=DIR/root.crt", None),
                ("127.0.0.1", "CLIENT&sslmode=verify-full&sslrootcert=DIR/root.crt", Some("certificate")),
                ("localhost", "CLIENT&sslmode=verify-ca&sslrootcert=DIR/impostor.crt", Some("certificate")),
                ("localhost", "CLIENT&sslcertmode=disable", Some("client certificate")),
            ],
        ),
        (
            "hostnossl all app all trust",
            &format!("{SELF_SIGNED} -c ssl_max_protocol_version=TLSv1.2"),
            &[
                ("127.0.0.1", "", None),
                ("127.0.0.1", "ssl_min_protocol_version=TLSv1.3", None),
                ("127.0.0.1", "sslmode=require&ssl_min_protocol_version=TLSv1.3", Some("handshake")),
                ("127.0.0.1", "sslmode=require", Some("pg_hba.conf")),
                ("127.0.0.1", "ssl=true&sslmode=disable", Some("pg_hba.conf")),
                ("127.0.0.1", "sslrootcert=DIR/twin.crt", Some("certificate")),
            ],
        ),
    ];
    for (admitted, settings, cases) in servers {
        restart(&mut cluster, admitted, settings).await;
        for (host, options, refusal) in cases {
            let options = options.replace("CLIENT", "sslcert=DIR/client.crt&sslkey=DIR/client.key");
            let options = options.replace("DIR", directory.to_str().unwrap());
            let url = format!("postgres://app@{host}:{port}/postgres?hostaddr=127.0.0.1&{options}");
            match refusal {
                None => assert_connects(&mut project, &url, &[]),
                Some(words) => assert_contains(&check(&mut project, &url, &[]).unwrap_err(), &[words]),
            }
        }
    }
}
