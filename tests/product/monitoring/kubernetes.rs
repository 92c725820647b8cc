//! The probes and the configuration of `examples/kubernetes`.

use std::collections::HashMap;

use regex::Regex;

use crate::support::{
    Engine, JWT_SECRET, Project, Reply, Server, WEBHOOK_SECRET, assert_contains, client, eventually, try_mutation,
};

/// Stands in for the cluster: it mounts the secret, runs the two containers, and makes the manifest's probes.
#[tokio::test]
async fn the_kubernetes_manifest_fits_its_configuration_and_its_probes_pass() {
    let read = |name| std::fs::read_to_string(format!("{}/examples/kubernetes/{name}", env!("CARGO_MANIFEST_DIR")));
    let [manifest, mut configuration, rules] =
        ["afterword.yaml", "afterword.toml", "afterword.rules"].map(|name| read(name).unwrap());
    let find_all = |pattern: &str| {
        let pattern = Regex::new(pattern).unwrap();
        Vec::from_iter(pattern.captures_iter(&manifest).map(|found| [1, 2].map(|at| found[at].to_owned())))
    };
    let project = Project::without_files(Engine::Postgres, "CREATE TABLE orders (id {key})").await;
    let [_, mount] = find_all(r"name: (secrets), mountPath: ([^,]+)").remove(0);
    configuration = configuration.replace(&mount, project.directory.path().to_str().unwrap());
    let mut urls = HashMap::new();
    for [name, port] in find_all(r"name: (\w+), containerPort: (\d+)") {
        let (listen, address) = (format!("0.0.0.0:{port}"), Server::new("KILL").address());
        assert_contains(&configuration, &[&listen]);
        configuration = configuration.replace(&listen, &address);
        urls.insert(name, format!("http://{address}"));
    }
    assert!(!configuration.contains("0.0.0.0"), "{configuration}");
    for (name, text) in [
        ("afterword.toml", &*configuration),
        ("afterword.rules", &rules),
        ("database-url", &project.db.url),
        ("jwt-secret", JWT_SECRET),
        ("webhook-url", &project.receiver.url),
        ("webhook-secret", WEBHOOK_SECRET),
    ] {
        project.write(name, text);
    }
    let project = project.migrated();
    let mut process = project.spawn();

    let client = client();
    let probes = find_all(r#"httpGet: \{ path: "?([^",]+)"?, port: (\w+)"#);
    assert_eq!(probes.len(), 3);
    for [path, port] in probes {
        eventually(&path, async || {
            process.assert_running();
            client.get(format!("{}{path}", urls[&port])).send().await.ok()?.error_for_status().ok()
        })
        .await;
    }
    assert!(try_mutation(&client, &urls["api"], "orders(insert: {})").await);
    assert_eq!(project.receiver.await_accepted(1).await[0]["type"], "afterword.public.orders.insert");
    assert_eq!(client.get(format!("{}/metrics", urls["api"])).send().await.unwrap().status(), 404);
    let metrics = Reply::fetch(client.get(format!("{}/metrics", urls["metrics"]))).await;
    assert_eq!(metrics.status, 200);
    assert_contains(&metrics.text, &["afterword_database_up 1", "afterword_backlog_events{sink="]);
}
