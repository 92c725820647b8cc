//! Remembers the tenants of rows whose next change would not name the old one. No I/O.
//!
//! A new partition or table lacks REPLICA IDENTITY FULL for its first seconds. Its rows are new too, so the stream has
//! just shown their tenants.

use foldhash::{HashMap, HashSet};

use crate::event::Op;
use crate::source::log::protocol::Image;

const MAX_BYTES: usize = 8 << 20;
/// About what an entry takes beside its texts.
const ENTRY_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct RecentTenants {
    tables: HashSet<String>,
    /// By relation and key, as JSON.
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

    /// Notes the new row's tenant. Gives the old row with its tenant, if that is known and the change needs it.
    pub fn complete(
        &mut self,
        relation: u32,
        (key, tenant): (&[usize], usize),
        op: Op,
        (old, new): (Option<&Image>, Option<&Image>),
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
