//! Search engines that one test owns: Meilisearch and OpenSearch.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::server::free_port;
use super::{Server, client, eventually};

/// The master key of every Meilisearch.
pub const SEARCH_KEY: &str = "hunter2-hunter2-hunter2";

/// These halve the time that OpenSearch takes to start.
const JVM_OPTIONS: &str = "-Xms256m -Xmx512m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData \
    -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote -Dlog4j2.disable.jmx=true";
const LOG_SETTINGS: &str = "appender.errors.type = Console\nappender.errors.name = errors\n\
    appender.errors.target = SYSTEM_ERR\nrootLogger.level = warn\nrootLogger.appenderRef.errors.ref = errors\n";

pub struct SearchEngine {
    pub server: Server,
    /// The `type` of its sink.
    pub kind: &'static str,
    /// Further options for Meilisearch's command line.
    options: String,
}

impl SearchEngine {
    /// Starts a Meilisearch that requires `SEARCH_KEY`. `options` are added to its command line.
    pub async fn meilisearch(options: &str) -> Self {
        let mut engine = Self { server: Server::new("KILL"), kind: "meilisearch", options: options.to_owned() };
        engine.start().await;
        engine
    }

    /// Starts an OpenSearch with `settings` added to `opensearch.yml`. A start takes eight seconds of CPU time.
    /// The distribution has no security plugin, and so neither logins nor TLS.
    pub async fn opensearch(settings: &str) -> Self {
        let server = Server::new("KILL");
        let settings = format!(
            "network.host: 127.0.0.1\nhttp.port: {}\ntransport.port: {}\ndiscovery.type: single-node\n\
             cluster.routing.allocation.disk.threshold_enabled: false\n{settings}",
            server.port,
            free_port()
        );
        // A home of its own lets the server load only the module that serves HTTP.
        let home = opensearch_home();
        server.run_unprivileged("mkdir config modules plugins tmp");
        for name in ["bin", "lib", "agent"] {
            std::os::unix::fs::symlink(home.join(name), server.path(name)).unwrap();
        }
        let module = home.join("modules/transport-netty4");
        assert!(server.command("cp -R").arg(module).arg("modules").status().unwrap().success());
        std::fs::write(server.path("config/opensearch.yml"), settings).unwrap();
        std::fs::write(server.path("config/log4j2.properties"), LOG_SETTINGS).unwrap();
        let mut engine = Self { server, kind: "opensearch", options: String::new() };
        engine.start().await;
        engine
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.address())
    }

    /// Starts the engine on its stored data, and waits until it serves requests.
    pub async fn start(&mut self) {
        let (command, health) = match self.kind {
            "meilisearch" => (self.meilisearch_command(), "health"),
            _ => (self.opensearch_command(), "_cluster/health?wait_for_status=yellow"),
        };
        let url = format!("{}/{health}", self.url());
        let process = self.server.start(command).await;
        eventually("the search engine to be ready", async || {
            process.assert_running();
            client().get(&url).send().await.ok()?.error_for_status().ok()
        })
        .await;
    }

    pub fn kill(&mut self) {
        self.server.crash();
    }

    pub async fn restart(&mut self) {
        self.kill();
        self.start().await;
    }

    fn meilisearch_command(&self) -> Command {
        self.server.command(&format!(
            "meilisearch --no-analytics --http-addr {} --master-key {SEARCH_KEY} --log-level WARN \
             --max-indexing-memory 256Mb {}",
            self.server.address(),
            self.options
        ))
    }

    /// Runs Java directly, because OpenSearch's own script starts five other virtual machines first.
    fn opensearch_command(&self) -> Command {
        let bundled = ["jdk/bin/java", "../../lib/jvm/bin/java"].map(|path| opensearch_home().join(path));
        let java = bundled.into_iter().find(|path| path.exists()).unwrap_or("java".into());
        let mut command = self.server.unprivileged_command(&format!("{} {JVM_OPTIONS}", java.display()));
        for (property, path) in
            [("opensearch.path.home", ""), ("opensearch.path.conf", "config"), ("java.io.tmpdir", "tmp")]
        {
            command.arg(format!("-D{property}={}", self.server.path(path).display()));
        }
        command.arg(format!("-javaagent:{}", opensearch_home().join("agent/opensearch-agent.jar").display()));
        command.arg("-cp").arg(opensearch_home().join("lib/*"));
        command.args(["-Dopensearch.distribution.type=tar", "org.opensearch.bootstrap.OpenSearch"]);
        command.stdin(std::process::Stdio::null());
        command
    }
}

/// Returns the directory of the installation whose `bin/opensearch` is on the PATH.
fn opensearch_home() -> PathBuf {
    let path = std::env::var_os("PATH").unwrap();
    let script = std::env::split_paths(&path).find_map(|directory| directory.join("opensearch").canonicalize().ok());
    let script = script.expect("opensearch is not on the PATH; run the tests with scripts/test");
    script.parent().and_then(Path::parent).unwrap().to_owned()
}
