//! Says how to change a setting or a role on the server at hand. Hosted services do not allow `ALTER SYSTEM`.

/// Selects the role by which a hosted service is recognised. A superuser can run `ALTER SYSTEM` anywhere.
pub const SERVICE_ROLE: &str = "SELECT min(rolname::text) FROM pg_roles WHERE current_setting('is_superuser') = 'off'
    AND rolname IN ('alloydbsuperuser', 'azure_pg_admin', 'cloudsqlsuperuser', 'neon_superuser', 'rds_superuser', 'supabase_admin')";

#[derive(Clone, Copy, PartialEq)]
pub enum Hosting {
    Own,
    AlloyDb,
    Azure,
    CloudSql,
    Neon,
    Rds,
    Supabase,
}

impl Hosting {
    pub fn from_service_role(role: Option<&str>) -> Self {
        match role {
            Some("alloydbsuperuser") => Self::AlloyDb,
            Some("azure_pg_admin") => Self::Azure,
            Some("cloudsqlsuperuser") => Self::CloudSql,
            Some("neon_superuser") => Self::Neon,
            Some("rds_superuser") => Self::Rds,
            Some("supabase_admin") => Self::Supabase,
            _ => Self::Own,
        }
    }

    /// For a setting that takes effect at a restart.
    pub fn set_and_restart(self, name: &str, value: &str) -> String {
        match self {
            Self::Own => format!("run `ALTER SYSTEM SET {name} = {value};` and restart the server"),
            _ => format!("{}, and restart the server", self.set(name, value)),
        }
    }

    pub fn enable_logical_decoding(self) -> String {
        match self {
            Self::AlloyDb => self.set_and_restart("alloydb.logical_decoding", "on"),
            Self::CloudSql => self.set_and_restart("cloudsql.logical_decoding", "on"),
            Self::Neon => "enable logical replication in the settings of the Neon project".into(),
            Self::Rds => self.set_and_restart("rds.logical_replication", "1"),
            Self::Own | Self::Azure | Self::Supabase => self.set_and_restart("wal_level", "logical"),
        }
    }

    pub fn limit_slot_size(self) -> String {
        let change = match self {
            Self::Own => "run `ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();`".into(),
            // The services take a plain number, in the setting's own unit of megabytes.
            _ => self.set("max_slot_wal_keep_size", "51200") + ",",
        };
        format!("{change} with a size that the disk has")
    }

    /// Returns the statement that lets a role read the log. `role` is quoted as an identifier.
    pub fn grant_replication(self, role: &str) -> String {
        match self {
            Self::Rds => format!("GRANT rds_replication TO {role};"),
            _ => format!("ALTER ROLE {role} REPLICATION;"),
        }
    }

    fn set(self, name: &str, value: &str) -> String {
        let place = match self {
            Self::Rds => "the RDS parameter group (on Aurora, the cluster's)",
            Self::AlloyDb | Self::CloudSql => "the instance's database flags",
            Self::Azure => "Azure's server parameters",
            Self::Own | Self::Neon | Self::Supabase => "the service's PostgreSQL configuration",
        };
        format!("set `{name}` to {value} in {place}")
    }
}
