//! Database URLs as frameworks and hosts write them.

mod libpq;

use std::path::Path;

use crate::log::{after, summaries};
use crate::support::Engine::{Mysql, Postgres, Sqlite};
use crate::support::{COUNTERS, Project, assert_contains, pooler};

/// Runs `check` with this URL and these variables, and returns its error if it fails.
pub fn check(project: &mut Project, url: &str, variables: &[(&str, &str)]) -> Result<(), String> {
    project.configure(&format!("database.url = '''{url}'''"));
    let mut command = project.command(&["check"]);
    let output = command.env("HOME", project.path("")).envs(variables.iter().copied()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

/// Runs `openssl` in `directory`. `line` is split at whitespace.
pub fn openssl(directory: &Path, line: &str) {
    let mut command = std::process::Command::new("openssl");
    let output = command.args(line.split_whitespace()).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
}

/// Makes `NAME.crt` and `NAME.key` as the databases' manuals do: an authority's certificate with only a common name.
pub fn self_signed(directory: &Path, name: &str, common_name: &str) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    openssl(directory, &format!("req -x509 {key} -days 2 -subj /CN={common_name} -keyout {name}.key -out {name}.crt"));
}

/// Makes `NAME.crt` in X.509 version 1, signed by `root.crt`, and `NAME.key`.
pub fn version_1(directory: &Path, name: &str, common_name: &str) {
    let output_of = |arguments: &[&str]| {
        let output = std::process::Command::new("openssl").args(arguments).current_dir(directory).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    };
    // From 3.2 on, OpenSSL has to be told to leave out the extensions that make a certificate version 3.
    let version = if output_of(&["req", "-help"]).contains("-x509v1") { "-x509v1" } else { "" };
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let issuer = "-CA root.crt -CAkey root.key -config /dev/null";
    let files = format!("-keyout {name}.key -out {name}.crt");
    openssl(directory, &format!("req {version} {key} {issuer} -days 2 -subj /CN={common_name} {files}"));
    assert_contains(&output_of(&["x509", "-text", "-in", &format!("{name}.crt")]), &["Version: 1"]);
}

/// Fills in `USER`, `PASSWORD`, `HOST` and `NAME` from the project's own URL.
fn like_own(project: &Project, template: &str) -> String {
    let own = url::Url::parse(&project.db.url).unwrap();
    let host = format!("127.0.0.1:{}", own.port().unwrap());
    let parts =
        [("USER", own.username()), ("PASSWORD", own.password().unwrap()), ("HOST", &host), ("NAME", &own.path()[1..])];
    parts.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, value))
}

#[tokio::test]
async fn the_urls_of_frameworks_and_hosts_connect() {
    let postgres = [
        "postgresql://USER:PASSWORD@HOST/NAME?schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0",
        "postgresql+psycopg://USER:PASSWORD@HOST/NAME?options=-c+work_mem%3D8MB",
        "postgresql+asyncpg://USER:PASSWORD@/NAME?host=HOST&host=HOST&ssl=require",
        "postgis://USER:PASSWORD@HOST/NAME?conn_max_age=600&currentSchema=public",
        "postgresql://USER:PASSWORD@HOST/NAME?pool=5&timeout=5000&encoding=unicode&prepared_statements=false",
        "pdo-pgsql://USER:PASSWORD@HOST/NAME?serverVersion=16&charset=utf8",
        "jdbc:postgresql://HOST/NAME?user=USER&password=PASSWORD&targetServerType=primary&ApplicationName=my+shop",
        "postgres://USER:PASSWORD@HOST/NAME?sslmode=require&channel_binding=require&supa=base-pooler.x",
        " POSTGRES://USER:PASSWORD@HOST/NAME?target_session_attrs=prefer-standby&keepalives_count=3&gssencmode=disable\
         &client_encoding=LATIN1&\n",
    ];
    let mysql = [
        "mysql://USER:PASSWORD@HOST/NAME?connection_limit=5&sslaccept=accept_invalid_certs",
        "mysql+pymysql://USER:PASSWORD@HOST/NAME?charset=utf8mb4",
        "mysql2://USER:PASSWORD@HOST/NAME?encoding=utf8mb4&reconnect=true&pool=5",
        "mysql://USER:PASSWORD@HOST/NAME?serverVersion=10.11.2-MariaDB&charset=utf8mb4&sslmode=disable",
        "jdbc:mysql://HOST/NAME?user=USER&password=PASSWORD&useSSL=false&allowPublicKeyRetrieval=true\
         &serverTimezone=UTC&connectTimeout=60000",
    ];
    let sqlite = [
        "file:./test.db?connection_limit=1",
        "sqlite:///test.db",
        "sqlite+aiosqlite:///./test.db?timeout=5",
        "sqlite3:test.db",
        "sqlite:///%kernel.project_dir%/test.db",
        "jdbc:sqlite:test.db",
        "sqlite://DIRECTORY/test.db",
        "sqlite:///DIRECTORY/test.db?mode=rwc",
    ];
    for (engine, urls) in [(Postgres, &postgres[..]), (Mysql, &mysql), (Sqlite, &sqlite)] {
        let mut project = Project::new(engine, COUNTERS, "counters { emit-events: insert }").await.migrated();
        for url in urls {
            let directory = project.directory.path().to_str().unwrap().replace(' ', "%20");
            let url = if engine == Sqlite { url.replace("DIRECTORY", &directory) } else { like_own(&project, url) };
            assert_eq!(check(&mut project, &url, &[]), Ok(()), "{url}");
        }
    }
}

#[tokio::test]
async fn a_refusal_names_the_option_and_never_a_password() {
    let mut project = Project::new(Sqlite, "", "").await;
    for (url, words) in [
        ("postgres://app:hunter2@127.0.0.1:1/shop?colour=red&Size=9", "no option `colour` or `Size`"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?sslmode=hunter2", "`sslmode` is none of"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?gssencmode=require", "`gssencmode` asks for GSSAPI"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?require_auth=scram-sha-256", "`require_auth` is not supported"),
        ("postgres://app@127.0.0.1:1/shop?sslidentity=a.p12&sslpassword=hunter2", "`sslpassword` is not supported"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?sslfactory=org.example.Mine", "`sslfactory` is none of"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?readOnly=true", "`readOnly` is not supported"),
        ("postgres://app:hunter2@127.0.0.1:1/shop?sslnegotiation=direct", "needs `sslmode=require`"),
        ("postgres://app:a?hunter2@127.0.0.1:1/shop", "percent-encoding"),
        ("postgres://app:12?hunter2&a=b@127.0.0.1:1/shop", "option number 1"),
        ("postgres://app:a@b/hunter2@127.0.0.1:1/shop", "percent-encoding"),
        ("postgres://app:hunter2%ff@127.0.0.1:1/shop", "`%25`"),
        ("postgres+hunter2://app@127.0.0.1:1/shop", "begins with none of"),
        ("jdbc:postgresql://127.0.0.1:1/shop?user=app&password=a&hunter2", "option number 3"),
        ("jdbc:postgresql://127.0.0.1:1/shop?colour=red&user=app@host&password=hunter2@", "no option `colour`"),
        ("mysql://app:hunter2@127.0.0.1:1/shop?init_command=SET+a", "no option `init_command`"),
        ("mysql://app:hunter2@127.0.0.1:1,127.0.0.1:2/shop", "several hosts"),
        ("mysql://app:hunter2@127.0.0.1:1", "names no database"),
        ("sqlserver://127.0.0.1:1;database=shop;Colour=red;user=app;password=hunter2", "no option `Colour`"),
        ("sqlserver://127.0.0.1:1;database=shop;user=app;password=a;hunter2=b", "option number 4"),
        ("sqlserver://127.0.0.1:1;database=shop;user=app;password=hunter2=", "braces"),
        ("jdbc:sqlserver://127.0.0.1:1;databaseName=shop;integratedSecurity=true", "needs a SQL login"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2", "`odbc_connect` is not supported"),
        ("sqlite:test.db?mode=ro", "`mode` is not supported"),
        ("sqlite+pysqlcipher://:hunter2@/test.db", "begins with none of"),
        ("sqlite:///:memory:", "names no file"),
    ] {
        let error = check(&mut project, url, &[]).unwrap_err();
        assert!(error.contains(words) && !error.contains("hunter2"), "{url}: {error}");
    }

    let absolute = project.path("test.db");
    let relative = project.directory.path().join(absolute.strip_prefix("/").unwrap());
    std::fs::create_dir_all(relative.parent().unwrap()).unwrap();
    std::fs::copy(&absolute, relative).unwrap();
    let error = check(&mut project, &format!("sqlite://{}", absolute.display()), &[]).unwrap_err();
    assert_contains(&error, &["it could mean"]);
}

/// The trigger finds its table only through the search path.
const IN_SCHEMA: &str = r#"CREATE SCHEMA "App"; SET search_path = "App"; CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE items (id mood PRIMARY KEY); INSERT INTO items VALUES ('glad'); CREATE TABLE seen (id mood);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NEW; END';
    CREATE TRIGGER note AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION note()"#;

#[tokio::test]
async fn the_urls_schema_is_the_default_for_init_the_api_the_log_and_the_state() {
    let mut project = Project::logged(IN_SCHEMA, "items { capture: log; emit-events: insert }").await;
    let url = like_own(&project, "postgresql+psycopg://USER:PASSWORD@HOST/NAME?schema=App");
    let missing = url.replace("=App", "=app");
    assert_contains(&check(&mut project, &missing, &[]).unwrap_err(), &["schema does not exist"]);

    let fresh = Project::without_files(Sqlite, "").await;
    fresh.succeed(&["init", "--database", &url]);
    assert_contains(&fresh.read("afterword.rules"), &["outbox-table: App.__outbox"]);
    let fresh = Project::without_files(Sqlite, "").await;
    fresh.succeed(&["init", "--database", "sqlite:///new.db?timeout=5"]);
    assert!(fresh.path("new.db").is_file());

    let state = Project::without_files(Postgres, "CREATE SCHEMA state").await;
    let state_url =
        like_own(&state, "jdbc:postgresql://HOST/NAME?user=USER&password=PASSWORD&currentSchema=none,state");
    let app = project.with(&format!("database.url = '{url}'\nlog.state-url = '{state_url}'")).serve().await;
    assert_eq!(summaries(app.logged_events().await), ["read glad {id:glad}"]);
    app.write_one(r#"items(insert: {id: "sad"})"#).await;
    assert_eq!(after(&app, "SELECT 1", 1).await, ["insert sad {id:sad}"]);
    assert_eq!((app.db.count("seen").await, state.db.count("state.__afterword_format").await), (1, 1));
}

#[tokio::test]
async fn the_urls_schema_holds_behind_a_pooler() {
    let project = Project::new(Postgres, IN_SCHEMA, "items { emit-events: insert }").await;
    project.db.run(&format!("ALTER DATABASE {} SET extra_float_digits = 1", project.db.name())).await;
    let (_pooler, url) = pooler(&project.db).await;
    let app = project.with(&format!("database.url = '{url}?schema=App&pgbouncer=true'")).serve().await;
    app.write_one(r#"items(insert: {id: "sad"})"#).await;
    assert_eq!(app.receiver.await_accepted(1).await[0]["type"], "afterword.App.items.insert");
    let found = app.query(r#"{ items(filter: {id: {_eq: "sad"}}) { total } }"#).await.data();
    assert_eq!((found["items"]["total"].as_u64(), app.db.count("seen").await), (Some(1), 1));
}
