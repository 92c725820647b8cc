//! Says how to change a setting on the server at hand, and checks how long RDS keeps the binlog. Hosted services allow
//! neither `SET PERSIST` nor an option file.

use std::collections::HashMap;

use crate::db::mysql::connection::Flavour;
use crate::source::log::protocol::Finding;

/// Selects a row if the server is on RDS and the user can see its table of settings.
pub const RDS_TABLE: &str = "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = 'mysql' AND TABLE_NAME = 'rds_configuration'";
pub const RDS_RETENTION: &str = "SELECT value FROM mysql.rds_configuration WHERE name = 'binlog retention hours'";

#[derive(Clone, Copy, PartialEq)]
pub enum Hosting {
    Own(Flavour),
    Aurora,
    Azure,
    CloudSql,
    Rds,
}

impl Hosting {
    pub fn detect(variables: &HashMap<String, String>, flavour: Flavour, has_rds_table: bool) -> Self {
        let contains = |name: &str, part: &str| variables.get(name).is_some_and(|value| value.contains(part));
        if variables.contains_key("aurora_version") {
            Self::Aurora
        } else if has_rds_table || contains("basedir", "/rdsdbbin/") {
            Self::Rds
        } else if contains("version", "-google") {
            Self::CloudSql
        } else if contains("version", "-azure") {
            Self::Azure
        } else {
            Self::Own(flavour)
        }
    }

    /// For a setting that each session copies when it connects.
    pub fn set(self, name: &str, value: &str) -> String {
        let change = match self {
            Self::Own(Flavour::Mysql) => format!("run `SET PERSIST {name} = '{value}'`"),
            Self::Own(Flavour::Mariadb) => {
                format!("run `SET GLOBAL {name} = '{value}'`, put it in the option file too")
            }
            _ if value.is_empty() => format!("clear `{name}` {}", self.place()),
            _ => format!("set `{name}` to {value} {}", self.place()),
        };
        format!("{change}, and have the writers reconnect")
    }

    pub fn turn_on_and_restart(self, options: &str) -> String {
        let verb = if matches!(self, Self::Own(_)) { "put" } else { "turn on" };
        format!("{verb} {options} {}, and restart it", self.place())
    }

    pub fn enable_binlog(self) -> String {
        match self {
            Self::Own(_) => self.turn_on_and_restart("`log_bin` and a `server_id`"),
            Self::Aurora => format!("set `binlog_format` to ROW {}, and restart the writer", self.place()),
            Self::Azure => self.turn_on_and_restart("`log_bin`"),
            Self::CloudSql => "enable point-in-time recovery for the instance".into(),
            Self::Rds => "enable automated backups for the instance, with a retention period above 0".into(),
        }
    }

    fn place(self) -> &'static str {
        match self {
            Self::Own(_) => "under [mysqld] in its option file",
            Self::Aurora => "in the Aurora cluster's parameter group",
            Self::Azure => "in Azure's server parameters",
            Self::CloudSql => "in the instance's database flags",
            Self::Rds => "in the RDS parameter group",
        }
    }

    /// `hours` is the result of `RDS_RETENTION`: empty if the setting is NULL, and `None` if the user may not read it.
    pub fn check_retention(self, hours: Option<&str>, user: &str) -> Option<Finding> {
        const RISK: &str = "RDS deletes the binlog as soon as it can, and changes are lost while Afterword is stopped";
        const FIX: &str = "run `CALL mysql.rds_set_configuration('binlog retention hours', 168)` as the master user";
        match (self, hours) {
            (Self::Aurora | Self::Rds, Some("")) => {
                Some(Finding::warning(format!("`binlog retention hours` is not set, so {RISK}"), FIX))
            }
            (Self::Aurora | Self::Rds, None) => Some(Finding::warning(
                format!("the user may not read `binlog retention hours`; unless that is set, {RISK}"),
                format!("{FIX}, and `GRANT SELECT ON mysql.rds_configuration TO {user}` so that it can be checked"),
            )),
            _ => None,
        }
    }
}
