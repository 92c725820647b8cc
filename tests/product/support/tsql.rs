//! Translates the tests' SQL into T-SQL, and connects to the server in `AFTERWORD_TEST_SQLSERVER`.

use std::sync::{LazyLock, Mutex};

use percent_encoding::percent_decode_str;
use regex::Regex;
use reqwest::Url;
use tiberius::{AuthMethod, ColumnData, Config, EncryptionLevel};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

/// Regex replacements for a CREATE TABLE or ALTER TABLE. They are applied in order.
const DDL_REWRITES: [(&str, &str); 16] = [
    // A unique constraint would allow only one NULL.
    (
        r"text CONSTRAINT (\w+) UNIQUE\)",
        "nvarchar(255)); CREATE UNIQUE INDEX $1 ON customers (email) WHERE email IS NOT NULL",
    ),
    (r"\btext((?: NOT NULL)? (?:PRIMARY|UNIQUE|REFERENCES))", "nvarchar(255)$1"),
    (r"\b(code|doc) text\b", "$1 nvarchar(255)"),
    (r"\btext\b", "nvarchar(max)"),
    (r"\bboolean\b", "bit"),
    (r"\btimestamp\(", "datetime2("),
    (r"\btimestamp\b", "datetime2(6)"),
    (r"\btimestamptz\b", "datetimeoffset(6)"),
    (r"\bCURRENT_TIMESTAMP\b", "SYSUTCDATETIME()"),
    // Before SQL Server 2022, ISJSON returns 0 for a scalar.
    (r"(\w+) jsonb?\b", "$1 nvarchar(max) CHECK (ISJSON($1) >= 0)"),
    (r"\buuid\b", "uniqueidentifier"),
    (r"GENERATED ALWAYS AS IDENTITY", "IDENTITY"),
    (r"integer GENERATED ALWAYS AS (\(.*?\)) STORED", "AS $1 PERSISTED"),
    (r"ADD COLUMN", "ADD"),
    (r"ALTER TABLE (\w+) RENAME COLUMN (\w+) TO (\w+)", "EXEC sp_rename '$1.$2', '$3', 'COLUMN'"),
    (r"ALTER TABLE (\w+) RENAME TO (\w+)", "EXEC sp_rename '$1', '$2', 'OBJECT'"),
];
/// Regex replacements for every statement.
const REWRITES: [(&str, &str); 8] = [
    (r"^\s*BEGIN\s*$", "BEGIN TRANSACTION"),
    (r"\bNOT dead\b", "dead = 0"),
    (r"\b(WHERE|AND) (dead|sent)$", "$1 $2 = 1"),
    (r"\btrue\b", "1"),
    (r"\bfalse\b", "0"),
    (r"\bplan\b", "\"plan\""),
    (r"([\w.]+ IS NULL),", "CASE WHEN $1 THEN 1 ELSE 0 END,"),
    (
        r"(?s)INSERT INTO (?:(__outbox) (\(id,.*)|(\w+) (\(id\)) OVERRIDING SYSTEM VALUE(.*))",
        "SET IDENTITY_INSERT $1$3 ON; INSERT INTO $1$3 $2$4$5; SET IDENTITY_INSERT $1$3 OFF",
    ),
];

/// Makes each statement its own batch, as CREATE VIEW and CREATE TRIGGER require. A script with `GO` is already T-SQL.
pub fn batches(script: &str) -> Vec<String> {
    type Rules<const N: usize> = LazyLock<[(Regex, &'static str); N]>;
    static FOR_DDL: Rules<16> = LazyLock::new(|| DDL_REWRITES.map(|(from, to)| (Regex::new(from).unwrap(), to)));
    static FOR_ALL: Rules<8> = LazyLock::new(|| REWRITES.map(|(from, to)| (Regex::new(from).unwrap(), to)));

    if script.contains("\nGO") {
        return script.split("\nGO").filter(|batch| !batch.trim().is_empty()).map(str::to_owned).collect();
    }
    let mut batches = Vec::new();
    for statement in script.split(';').filter(|statement| !statement.trim().is_empty()) {
        let mut text = statement.to_owned();
        if text.contains("{key}") {
            // Unlike an IDENTITY column, a sequence default also accepts explicit keys.
            let series = format!("series_{:x}", fastrand::u64(..));
            batches.push(format!("CREATE SEQUENCE {series} AS int START WITH 1"));
            text = text.replace("{key}", &format!("int DEFAULT (NEXT VALUE FOR {series}) PRIMARY KEY"));
        }
        let is_ddl = text.contains("CREATE TABLE") || text.contains("ALTER TABLE");
        for (pattern, replacement) in FOR_DDL.iter().filter(|_| is_ddl).chain(&*FOR_ALL) {
            text = pattern.replace_all(&text, *replacement).into_owned();
        }
        batches.push(text);
    }
    batches
}

/// The databases of finished tests, which the next `create_database` drops.
pub static TO_DROP: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub struct Connection {
    client: tiberius::Client<Compat<TcpStream>>,
    isolation: &'static str,
}

pub fn url_of(database: &str) -> String {
    let server = std::env::var("AFTERWORD_TEST_SQLSERVER").expect("AFTERWORD_TEST_SQLSERVER names no server");
    let mut url = Url::parse(&server).unwrap();
    url.set_path(database);
    url.into()
}

/// Creates a database, and returns its URL.
pub async fn create_database() -> String {
    // Babelfish fails one of two concurrent CREATE DATABASE statements.
    static LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _guard = LOCK.lock().await;
    let mut master = Connection::open(&url_of("master")).await;
    let name = format!("afterword_test_{:x}", fastrand::u64(..));
    let finished = std::mem::take(&mut *TO_DROP.lock().unwrap());
    for old in finished {
        if master.try_rows(&format!("DROP DATABASE {old}")).await.is_err() {
            TO_DROP.lock().unwrap().push(old);
        }
    }
    master.try_rows(&format!("CREATE DATABASE {name}")).await.unwrap();
    if !master.is_babelfish().await {
        master.try_rows(&format!("ALTER DATABASE {name} SET ALLOW_SNAPSHOT_ISOLATION ON")).await.unwrap();
    }
    url_of(&name)
}

pub async fn is_babelfish() -> bool {
    Connection::open(&url_of("master")).await.is_babelfish().await
}

impl Connection {
    pub async fn open(url: &str) -> Self {
        let url = Url::parse(url).unwrap();
        let mut config = Config::new();
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        config.host(url.host_str().unwrap());
        config.port(url.port().unwrap_or(1433));
        config.database(&url.path()[1..]);
        config.authentication(AuthMethod::sql_server(decoded(url.username()), decoded(url.password().unwrap())));
        config.command_timeout(None);
        config.trust_cert();
        let is_plain = url.query_pairs().any(|(name, value)| name == "encrypt" && value == "false");
        config.encryption(if is_plain { EncryptionLevel::NotSupported } else { EncryptionLevel::Required });
        let stream = TcpStream::connect(config.get_addr()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { client: tiberius::Client::connect(config, stream.compat_write()).await.unwrap(), isolation: "" }
    }

    async fn is_babelfish(&mut self) -> bool {
        self.try_rows("SELECT @@VERSION").await.unwrap()[0].contains("Babelfish")
    }

    /// Runs the script, and returns the rows of its last statement.
    pub async fn run(&mut self, script: &str, isolation: &'static str) -> Vec<String> {
        let is_new = std::mem::replace(&mut self.isolation, isolation) != isolation;
        let setting =
            is_new.then(|| format!("SET DEADLOCK_PRIORITY HIGH; SET TRANSACTION ISOLATION LEVEL {isolation}"));
        let mut rows = Vec::new();
        for batch in setting.into_iter().chain(batches(script)) {
            rows = self.try_rows(&batch).await.unwrap_or_else(|error| panic!("{error} in {batch:.2000}"));
        }
        rows
    }

    async fn try_rows(&mut self, batch: &str) -> tiberius::Result<Vec<String>> {
        let rows = self.client.simple_query(batch).await?.into_results().await?.pop().unwrap_or_default();
        Ok(rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(cell_text)).join("|")).collect())
    }
}

fn cell_text(cell: ColumnData) -> String {
    let text = match cell {
        ColumnData::Bit(cell) => cell.map(|it| u8::from(it).to_string()),
        ColumnData::I32(cell) => cell.map(|it| it.to_string()),
        ColumnData::I64(cell) => cell.map(|it| it.to_string()),
        ColumnData::Numeric(cell) => cell.map(|it| it.to_string()),
        ColumnData::Guid(cell) => cell.map(|it| it.to_string()),
        ColumnData::String(cell) => cell.map(String::from),
        other => Some(format!("{other:?}")).filter(|text| !text.ends_with("(None)")),
    };
    text.unwrap_or("null".into())
}
