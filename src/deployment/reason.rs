//! The reasons for which a deployment is loaded.

use crate::model::system_tables::MissingTables;
use crate::problem::ErrorScope;

/// Why a deployment is being loaded. That decides which errors it tolerates, and whether it adds to the schema history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadReason {
    /// A CLI command. Any error is fatal.
    Command(MissingTables),
    /// `afterword check`: a `Command` that also tests the role's privileges.
    Check,
    /// A command about change sets, which must work whenever a running server would.
    ChangeSetCommand,
    /// Server startup. If rules that were served before no longer match a table, only that table is denied.
    Startup,
    /// SIGHUP. Any error is fatal, and the operator confirms what the rules now allow.
    Sighup,
    /// The schema changed under a running server. Tables that no longer match their rules are denied.
    SchemaChange,
}

impl LoadReason {
    pub(super) fn missing_tables(self) -> MissingTables {
        if let Self::Command(missing) = self { missing } else { MissingTables::Refuse }
    }

    pub(super) fn is_serving(self) -> bool {
        matches!(self, Self::Startup | Self::Sighup | Self::SchemaChange)
    }

    /// `are_rules_known` says whether these rules were served before, and is `None` if no schema history is stored.
    pub(super) fn tolerates(self, error: &ErrorScope, are_rules_known: Option<bool>) -> bool {
        match (self, error) {
            (Self::Command(_) | Self::Check | Self::Sighup, _) | (_, ErrorScope::Everything) => false,
            (Self::SchemaChange, _) => true,
            (Self::Startup, ErrorScope::MissingColumn(_)) => are_rules_known != Some(false),
            (Self::ChangeSetCommand | Self::Startup, _) => are_rules_known == Some(true),
        }
    }
}
