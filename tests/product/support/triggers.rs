//! Row triggers in the words of each database.

use std::sync::atomic::{AtomicUsize, Ordering};

use regex::Regex;

use super::Engine;

fn unique_name() -> String {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    format!("trigger_{:05}", MADE.fetch_add(1, Ordering::Relaxed))
}

/// `when` is such as `AFTER INSERT ON t`. A BEFORE trigger stops the write that fired it.
pub fn trigger(engine: Engine, when: &str, work: &str) -> String {
    let name = unique_name();
    let stop = if when.starts_with("BEFORE") { "SELECT RAISE(IGNORE);" } else { "" };
    engine.pick(
        format!("CREATE TRIGGER {name} {when} BEGIN {work}; {stop} END;"),
        format!(
            "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {work}; RETURN NULL; END$$;
             CREATE TRIGGER {name} {when} FOR EACH ROW EXECUTE FUNCTION {name}();"
        ),
        format!("CREATE TRIGGER {name} {when} FOR EACH ROW {work};"),
        statement_trigger(&name, when, work),
    )
}

/// For a statement that writes one row. Babelfish would let it set itself off.
fn statement_trigger(name: &str, when: &str, work: &str) -> String {
    let (event, table) = when.split_once(" ON ").unwrap();
    let (event, column) = event.split_once(" OF ").map_or((event, None), |(event, column)| (event, Some(column)));
    let of_column = column.map(|column| format!(" AND UPDATE({column})")).unwrap_or_default();
    let work = Regex::new(r"NEW\.(\w+)").unwrap().replace_all(work, "(SELECT $1 FROM inserted)");
    let work = Regex::new(r"OLD\.(\w+)").unwrap().replace_all(&work, "(SELECT $1 FROM deleted)");
    let event = event.replace("BEFORE", "INSTEAD OF");
    format!("CREATE TRIGGER {name} ON {table} {event} AS IF TRIGGER_NESTLEVEL() = 1{of_column} {work};")
}

/// A trigger that stores `value` in a column of the row that an INSERT or an UPDATE writes. The table's key is `id`.
pub fn rewriting(engine: Engine, op: &str, table: &str, column: &str, value: &str) -> String {
    let name = unique_name();
    let head = format!("CREATE TRIGGER {name} BEFORE {op} ON {table} FOR EACH ROW");
    match engine {
        Engine::Postgres => format!(
            "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.{column} := {value}; RETURN NEW; END$$;
             {head} EXECUTE FUNCTION {name}();"
        ),
        Engine::Mysql => format!("{head} SET NEW.{column} = {value};"),
        Engine::Sqlite | Engine::SqlServer => {
            let work = format!("UPDATE {table} SET {column} = {value} WHERE id = NEW.id");
            trigger(engine, &format!("AFTER {op} ON {table}"), &work)
        }
    }
}

/// The present time, to less than a second.
pub fn now(engine: Engine) -> &'static str {
    engine.pick("strftime('%Y-%m-%d %H:%M:%f', 'now')", "now()", "now(6)", "sysutcdatetime()")
}

/// Triggers by which `items.n` adds up in `orders.total`.
pub fn keeping_totals(engine: Engine, items: &str) -> String {
    let changes = [("INSERT", "NEW.n", "NEW"), ("UPDATE", "NEW.n - OLD.n", "NEW"), ("DELETE", "0 - OLD.n", "OLD")];
    let keep = |(op, change, row)| {
        let work = format!("UPDATE orders SET total = total + {change} WHERE id = {row}.order_id");
        trigger(engine, &format!("AFTER {op} ON {items}"), &work)
    };
    changes.map(keep).concat()
}
