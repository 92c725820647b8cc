//! Remembers the tenant column of recently written rows, for tables whose old rows in the log lack that column.
//!
//! A new partition or table lacks REPLICA IDENTITY FULL for its first seconds, so its updates and deletes omit the old
//! tenant. Its rows are new too, so the stream has just shown their tenants.

use foldhash::{HashMap, HashSet};

use super::OldAndNew;
use crate::event::Op;
use crate::source::log::protocol::Image;

const MAX_BYTES: usize = 8 << 20;
/// The approximate memory of an entry, excluding its strings.
const ENTRY_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct RecentTenants {
    tables: HashSet<String>,
    /// Maps a relation id and a row's key to its tenant. The values are JSON.
    tenants: HashMap<(u32, Vec<String>), String>,
    bytes: usize,
}

impl RecentTenants {
    pub fn watch(&mut self, table: &str) {
        self.tables.insert(table.to_owned());
    }

    pub fn watches(&self, table: &str) -> bool {
        !self.tables.is_empty() && self.tables.contains(table)
    }

    /// Records the new row's tenant. Returns the old row's key and tenant, if that is known and the change needs it.
    pub fn restore_old_tenant(
        &mut self,
        relation: u32,
        (key, tenant): (&[usize], usize),
        op: Op,
        (old, new): OldAndNew,
    ) -> Option<Image> {
        let key_of = |row: &Image| {
            let values = key.iter().map(|&at| row.json(at).map(str::to_owned));
            Some((relation, values.collect::<Option<Vec<_>>>()?))
        };
        // An update that keeps its key has no old row.
        let keyed = old.or(new).filter(|_| op != Op::Insert);
        let earlier = keyed.and_then(key_of).and_then(|row| self.tenants.remove(&row));
        let now = new.and_then(|new| new.json(tenant));
        if let Some((row, now)) = new.and_then(key_of).zip(now) {
            if self.bytes > MAX_BYTES {
                (self.tenants, self.bytes) = Default::default();
            }
            self.bytes += row.1.iter().map(String::len).sum::<usize>() + now.len() + ENTRY_OVERHEAD;
            self.tenants.insert(row, now.to_owned());
        }
        let (keyed, earlier) = keyed.zip(earlier)?;
        let is_needed = old.map_or(now != Some(&earlier), |old| old.json(tenant).is_none());
        is_needed.then(|| keyed.reduced_to(key, (tenant, &earlier)))
    }
}
