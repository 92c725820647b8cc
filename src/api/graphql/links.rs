//! The names of the links between tables, for what uses them outside the API.

use super::change_sets::Additions;
use super::names::{Member, Names};
use crate::model::{ForeignKeyId, Model, Table};

pub struct Links(Names);

pub struct LinkTarget {
    pub foreign_key: ForeignKeyId,
    pub is_to_children: bool,
}

impl Links {
    pub fn new(model: &Model) -> Self {
        Self(super::names(model, &Additions::for_model(model)))
    }

    pub fn of(&self, table: &Table) -> impl Iterator<Item = (&str, LinkTarget)> {
        let members = self.0.tables.get(&table.id).into_iter().flat_map(|names| &names.members);
        members.filter_map(|(name, member)| match *member {
            Member::Column(_) => None,
            Member::Parent(foreign_key) => Some((&**name, LinkTarget { foreign_key, is_to_children: false })),
            Member::Children(foreign_key) => Some((&**name, LinkTarget { foreign_key, is_to_children: true })),
        })
    }
}
