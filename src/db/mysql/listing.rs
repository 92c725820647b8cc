//! Reads raw rows from `information_schema`, for the URL's database and any others that the rules name.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Mysql;
use super::connection::Flavour;
use super::session::{RowFormat, Session};
use super::values::quoted;
use crate::db::sql::{Dialect, quote};
use crate::error::{Code, Error, Result};
use crate::value::Value;

const SCHEMAS: &str = "SELECT SCHEMA_NAME, database() FROM information_schema.SCHEMATA \
    WHERE SCHEMA_NAME NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys') ORDER BY 1";

/// The caller appends a schema's name to each of these queries, whose rows begin with a table's name. None uses a join,
/// which would make the server open every table.
const TABLES: &str = "SELECT TABLE_NAME, TABLE_TYPE, ENGINE FROM information_schema.TABLES WHERE TABLE_SCHEMA = ";
pub const COLUMNS: &str = "SELECT TABLE_NAME, LPAD(ORDINAL_POSITION, 5, '0'), COLUMN_NAME, COLUMN_TYPE, COLUMN_COMMENT, \
    IS_NULLABLE, COLUMN_DEFAULT, IF(GENERATION_EXPRESSION = 'ROW END', 'ROW END GENERATED', EXTRA), \
    COLLATION_NAME, PRIVILEGES, GENERATION_EXPRESSION FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ";
/// MariaDB has no expression indexes, and ignores the versioned SQL comment.
const INDEXES: &str = "SELECT TABLE_NAME, INDEX_NAME, LPAD(SEQ_IN_INDEX, 2, '0'), COLUMN_NAME, NON_UNIQUE, \
    CONCAT('' /*!80013 , EXPRESSION */) FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = ";
pub const KEY_COLUMNS: &str = "SELECT TABLE_NAME, CONSTRAINT_NAME, LPAD(ORDINAL_POSITION, 2, '0'), COLUMN_NAME, \
    REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE \
    WHERE REFERENCED_TABLE_NAME IS NOT NULL AND TABLE_SCHEMA = ";
const KEY_ACTIONS: &str = "SELECT TABLE_NAME, CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE \
    FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = ";
pub const TRIGGERS: &str = "SELECT EVENT_OBJECT_TABLE, EVENT_MANIPULATION, ACTION_STATEMENT \
    FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = ";
/// A definition is empty without the privilege SHOW VIEW.
const VIEWS: &str = "SELECT TABLE_NAME, VIEW_DEFINITION FROM information_schema.VIEWS WHERE TABLE_SCHEMA = ";
/// MariaDB stores a JSON column as text with a `json_valid` check.
const JSON_CHECKS: &str = "SELECT TABLE_NAME, CHECK_CLAUSE FROM information_schema.CHECK_CONSTRAINTS \
    WHERE CHECK_CLAUSE LIKE 'json_valid(%' AND CONSTRAINT_SCHEMA = ";
const ENGINES: &str = "SELECT ENGINE FROM information_schema.ENGINES WHERE TRANSACTIONS = 'YES'";

/// Result rows as text, sorted.
pub type Rows = Vec<Vec<Option<String>>>;

pub struct Listing {
    pub flavour: Flavour,
    /// One row per schema: its name, and the name of the URL's database.
    pub names: Rows,
    pub engines: Rows,
    pub schemas: Vec<Schema>,
}

#[derive(Hash)]
pub struct Schema {
    pub name: String,
    pub tables: Rows,
    pub columns: Rows,
    pub indexes: Rows,
    pub key_columns: Rows,
    pub key_actions: Rows,
    pub json_checks: Rows,
    pub triggers: Rows,
    pub views: Rows,
    /// If false, `triggers` may be incomplete.
    pub sees_all_triggers: bool,
    /// One row per cascading foreign key that references this schema from anywhere on the server: parent table, child
    /// schema, child table, actions. `None` if they were not listed, as without the PROCESS privilege.
    pub cascades: Option<Rows>,
    /// The tables that have columns on which the user has no privilege.
    pub partly_listed: Vec<String>,
}

pub fn text(cell: &Option<String>) -> &str {
    cell.as_deref().unwrap_or_default()
}

pub async fn query_sorted(session: &mut Session, statements: &[String]) -> Result<Vec<Rows>> {
    let sorted = |rows: Vec<Vec<Value>>| {
        let mut rows: Rows = rows.into_iter().map(|row| row.into_iter().map(Value::into_text).collect()).collect();
        rows.sort_unstable();
        rows
    };
    Ok(session.run(statements, RowFormat::TEXTS).await?.into_iter().map(|reply| sorted(reply.rows)).collect())
}

/// Runs one query. Returns `None` if the user lacks the privilege for it.
pub async fn try_query(session: &mut Session, statement: String) -> Result<Option<Rows>> {
    match query_sorted(session, &[statement]).await {
        Err(Error { code: Code::AccessDenied, .. }) => Ok(None),
        replies => Ok(replies?.pop()),
    }
}

/// Parses a line of `SHOW GRANTS` into its privileges and the object that they apply to.
fn grant(line: &str) -> Option<(&str, String)> {
    let (privileges, rest) = line.trim_start_matches("GRANT ").rsplit_once(" ON ")?;
    Some((privileges, rest.split(" TO ").next()?.replace(['`', '"', '\\'], "")))
}

/// Returns whether the `SHOW GRANTS` lines grant the privilege globally or on the whole of `schema`.
pub fn is_granted(lines: &[String], privilege: &str, schema: &str) -> bool {
    lines.iter().filter_map(|line| grant(line)).any(|(privileges, scope)| {
        (scope == "*.*" || scope.strip_suffix(".*") == Some(schema))
            && privileges.split(',').any(|granted| [privilege, "ALL PRIVILEGES"].contains(&granted.trim()))
    })
}

/// Returns whether the user can see other users' statements.
pub async fn has_process_privilege(session: &mut Session) -> Result<bool> {
    Ok(is_granted(&own_grants(session).await?, "PROCESS", "*"))
}

/// Returns the lines of `SHOW GRANTS`, which include the privileges of the active roles.
pub async fn own_grants(session: &mut Session) -> Result<Vec<String>> {
    let rows = query_sorted(session, &["SHOW GRANTS".to_owned()]).await?.concat();
    Ok(rows.into_iter().flatten().flatten().collect())
}

impl Listing {
    pub async fn read(session: &mut Session, named: &[String]) -> Result<Self> {
        let is_wanted = |name: &str, default: &str| {
            named.iter().map(String::as_str).chain([default]).any(|it| it.eq_ignore_ascii_case(name))
        };
        Self::read_matching(session, is_wanted, None).await
    }

    pub async fn read_matching(
        session: &mut Session,
        is_wanted: impl Fn(&str, &str) -> bool,
        table: Option<&str>,
    ) -> Result<Self> {
        let mut general =
            query_sorted(session, &[SCHEMAS, ENGINES, "SHOW GRANTS"].map(str::to_owned)).await?.into_iter();
        let [names, engines, grants] = [(); 3].map(|()| general.next().unwrap_or_default());
        let grants = Vec::from_iter(grants.into_iter().flatten().flatten());
        let mut schemas = Vec::new();
        for row in names.iter().filter(|row| is_wanted(text(&row[0]), text(&row[1]))) {
            schemas.push(Schema::read(session, text(&row[0]), table, &grants).await?);
        }
        Ok(Self { flavour: session.flavour, names, engines, schemas })
    }

    pub fn digest(&self) -> i64 {
        let mut hasher = DefaultHasher::new();
        self.schemas.hash(&mut hasher);
        hasher.finish().cast_signed()
    }
}

impl Schema {
    async fn read(session: &mut Session, name: &str, table: Option<&str>, grants: &[String]) -> Result<Self> {
        let queries = [TABLES, COLUMNS, INDEXES, KEY_COLUMNS, KEY_ACTIONS, TRIGGERS, VIEWS].into_iter();
        let queries = queries.chain((session.flavour == Flavour::Mariadb).then_some(JSON_CHECKS));
        let column = |query| if query == TRIGGERS { "EVENT_OBJECT_TABLE" } else { "TABLE_NAME" };
        let only = |query| table.map(|table| format!(" AND {} = {}", column(query), quoted(table))).unwrap_or_default();
        let queries = Vec::from_iter(queries.map(|query| [query, &quoted(name), &only(query)].concat()));
        let mut replies = query_sorted(session, &queries).await?.into_iter();
        let [tables, columns, indexes, key_columns, mut key_actions, triggers, views, json_checks] =
            [(); 8].map(|()| replies.next().unwrap_or_default());
        add_unlisted_actions(session, name, &key_columns, &mut key_actions).await?;

        let mut partly_listed = Vec::new();
        let column_grants = Vec::from_iter(
            grants.iter().filter_map(|line| grant(line)).filter(|(privileges, _)| privileges.contains('(')),
        );
        for table in tables.iter().map(|row| text(&row[0])) {
            let probe = format!("SELECT * FROM {} LIMIT 0", Mysql::table(name, table));
            if column_grants.iter().any(|(_, scope)| *scope == format!("{name}.{table}"))
                && try_query(session, probe).await?.is_none()
            {
                partly_listed.push(table.to_owned());
            }
        }
        let lists_cascades = table.is_none() && is_granted(grants, "PROCESS", "*");
        let cascades = if lists_cascades { try_query(session, cascades(session.flavour, name)).await? } else { None };
        Ok(Self {
            name: name.to_owned(),
            sees_all_triggers: is_granted(grants, "TRIGGER", name),
            tables,
            columns,
            indexes,
            key_columns,
            key_actions,
            json_checks,
            triggers,
            views,
            cascades,
            partly_listed,
        })
    }
}

/// Returns the query for `Schema::cascades`. InnoDB lists every database's foreign keys, whatever the user's grants.
pub fn cascades(flavour: Flavour, schema: &str) -> String {
    let part = |(column, side): (&str, i8)| decoded_name(flavour, &format!("SUBSTRING_INDEX({column}, '/', {side})"));
    let [parent_schema, parent, child_schema, child] =
        [("REF_NAME", 1), ("REF_NAME", -1), ("FOR_NAME", 1), ("FOR_NAME", -1)].map(part);
    let view = if flavour == Flavour::Mariadb { "INNODB_SYS_FOREIGN" } else { "INNODB_FOREIGN" };
    format!(
        "SELECT {parent}, {child_schema}, {child}, CAST(TYPE AS char) FROM information_schema.{view} \
         WHERE TYPE & 15 > 0 AND {parent_schema} = {}",
        quoted(schema)
    )
}

/// Returns the text of a name in InnoDB's own lists, which MariaDB encodes as it does a file's name.
pub fn decoded_name(flavour: Flavour, name: &str) -> String {
    match flavour {
        Flavour::Mariadb => format!("CONVERT(CONVERT(CAST({name} AS binary) USING filename) USING utf8mb4)"),
        Flavour::Mysql => name.to_owned(),
    }
}

/// MariaDB lists a foreign key's actions only to a user who may write to its table, so this parses the missing ones
/// from `SHOW CREATE TABLE`. If that is denied too, the keys are assumed to cascade.
async fn add_unlisted_actions(session: &mut Session, schema: &str, keys: &Rows, actions: &mut Rows) -> Result<()> {
    let is_listed = |keys: &&[Vec<Option<String>>]| actions.binary_search_by(|row| row[0].cmp(&keys[0][0])).is_ok();
    for keys in Vec::from_iter(keys.chunk_by(|a, b| a[0] == b[0]).filter(|keys| !is_listed(keys))) {
        let definition =
            try_query(session, format!("SHOW CREATE TABLE {}", Mysql::table(schema, text(&keys[0][0])))).await?;
        let definition = definition.and_then(|rows| rows.concat().pop()?).unwrap_or_default();
        for key in keys {
            let start = format!("CONSTRAINT {} FOREIGN KEY", quote(text(&key[1])));
            let line = definition.lines().find(|line| line.trim_start().starts_with(&start));
            let action = |event| {
                ["CASCADE", "SET NULL"]
                    .into_iter()
                    .find(|it| line.is_none_or(|line| line.contains(&format!(" ON {event} {it}"))))
            };
            actions.push([&key[..2], &["DELETE", "UPDATE"].map(|event| action(event).map(str::to_owned))].concat());
        }
    }
    actions.sort_unstable();
    Ok(())
}
