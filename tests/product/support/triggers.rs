//! Builds row triggers in each database's dialect.

use std::sync::atomic::{AtomicUsize, Ordering};

use regex::Regex;

use super::Engine;

fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("trigger_{:05}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Returns a trigger that runs `work`. `when` is such as `AFTER INSERT ON t`. A BEFORE trigger cancels the write.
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

/// Emulates a row trigger on SQL Server, for one-row writes. The nesting check stops Babelfish from recursing.
fn statement_trigger(name: &str, when: &str, work: &str) -> String {
    let (event, table) = when.split_once(" ON ").unwrap();
    let (event, column) = event.split_once(" OF ").map_or((event, None), |(event, column)| (event, Some(column)));
    let of_column = column.map(|column| format!(" AND UPDATE({column})")).unwrap_or_default();
    let work = Regex::new(r"NEW\.(\w+)").unwrap().replace_all(work, "(SELECT $1 FROM inserted)");
    let work = Regex::new(r"OLD\.(\w+)").unwrap().replace_all(&work, "(SELECT $1 FROM deleted)");
    let event = event.replace("BEFORE", "INSTEAD OF");
    format!("CREATE TRIGGER {name} ON {table} {event} AS IF TRIGGER_NESTLEVEL() = 1{of_column} {work};")
}

/// Returns a trigger that sets `column` to `value` in the inserted or updated row. The table's key must be `id`.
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

/// Returns SQL for the current time, with sub-second precision.
pub fn now(engine: Engine) -> &'static str {
    engine.pick("strftime('%Y-%m-%d %H:%M:%f', 'now')", "now()", "now(6)", "sysutcdatetime()")
}

/// Returns triggers that keep `orders.total` equal to the sum of `n` in the table `items`.
pub fn keeping_totals(engine: Engine, items: &str) -> String {
    let changes = [("INSERT", "NEW.n", "NEW"), ("UPDATE", "NEW.n - OLD.n", "NEW"), ("DELETE", "0 - OLD.n", "OLD")];
    let keep = |(op, change, row)| {
        let work = format!("UPDATE orders SET total = total + {change} WHERE id = {row}.order_id");
        trigger(engine, &format!("AFTER {op} ON {items}"), &work)
    };
    changes.map(keep).concat()
}
