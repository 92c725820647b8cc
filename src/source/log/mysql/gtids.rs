//! Parses, prints and compares sets of GTIDs (global transaction ids), in both MySQL's and MariaDB's format. Unlike a
//! file and offset, a GTID set identifies the same point in the binlog on a primary and on all of its replicas.

use std::collections::BTreeMap;
use std::fmt;

use super::bytes::Bytes;

#[derive(Clone, Copy)]
pub enum Gtid {
    Mariadb { domain: u32, server: u32, number: u64 },
    Mysql { source: u128, number: u64 },
}

#[derive(Clone, Default)]
pub struct Gtids {
    /// MariaDB: the server id and sequence number of the last transaction in each replication domain.
    domains: BTreeMap<u32, (u32, u64)>,
    /// MySQL: for each source UUID, sorted inclusive ranges of transaction numbers that neither overlap nor touch.
    sources: BTreeMap<u128, Vec<(u64, u64)>>,
}

pub fn uuid(bits: u128) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let hex = format!("{bits:032x}");
        write!(f, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    })
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Mariadb { domain, server, number } => write!(f, "{domain}-{server}-{number}"),
            Self::Mysql { source, number } => write!(f, "{}:{number}", uuid(source)),
        }
    }
}

impl Gtids {
    /// Parses either server's text format. Returns `None` for MySQL's tagged GTIDs, which the driver cannot request.
    pub fn parse(text: &str) -> Option<Self> {
        let mut all = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let Some((source, ranges)) = part.split_once(':') else {
                let [domain, server, number] = Vec::from_iter(part.split('-')).try_into().ok()?;
                all.domains.insert(domain.parse().ok()?, (server.parse().ok()?, number.parse().ok()?));
                continue;
            };
            let source = u128::from_str_radix(&source.replace('-', ""), 16).ok()?;
            for range in ranges.split(':') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let first = first.parse().ok()?;
                all.add_range(source, first, last.parse().ok().filter(|last| *last >= first)?);
            }
        }
        Some(all)
    }

    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::Mariadb { domain, server, number } => _ = self.domains.insert(domain, (server, number)),
            Gtid::Mysql { source, number } => self.add_range(source, number, number),
        }
    }

    fn add_range(&mut self, source: u128, first: u64, last: u64) {
        let ranges = self.sources.entry(source).or_default();
        let from = ranges.partition_point(|(_, end)| end.saturating_add(1) < first);
        let to = ranges.partition_point(|(start, _)| *start <= last.saturating_add(1)).max(from);
        let joined = ranges.drain(from..to).fold((first, last), |all, it| (all.0.min(it.0), all.1.max(it.1)));
        ranges.insert(from, joined);
    }

    /// Adds the contents of MariaDB's GTID_LIST event, which starts each file and covers the files before it.
    pub fn add_list(&mut self, mut list: Bytes) -> Option<()> {
        for _ in 0..list.uint_le(4)? & 0x0fff_ffff {
            let domain = list.uint_le(4)? as u32;
            let server = list.uint_le(4)? as u32;
            self.add(Gtid::Mariadb { domain, server, number: list.uint_le(8)? });
        }
        Some(())
    }

    /// Adds the contents of MySQL's PREVIOUS_GTIDS event. Fails on a tagged set, which starts with an impossible count.
    pub fn add_set(&mut self, mut set: Bytes) -> Option<()> {
        for _ in 0..set.uint_le(8).filter(|count| *count < 1 << 32)? {
            let source = u128::from_be_bytes(set.take(16)?.try_into().ok()?);
            for _ in 0..set.uint_le(8)? {
                self.add_range(source, set.uint_le(8)?, set.uint_le(8)?.checked_sub(1)?);
            }
        }
        Some(())
    }

    /// Returns the number of transactions. On MariaDB this is an upper bound, since sequence numbers can be skipped.
    pub fn count(&self) -> u128 {
        let ranges = self.sources.values().flatten().map(|(first, last)| u128::from(last - first) + 1);
        self.domains.values().map(|(_, number)| u128::from(*number)).chain(ranges).sum()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        let covers = |source, &(first, last): &(u64, u64)| {
            other.sources.get(source).is_some_and(|all| all.iter().any(|it| it.0 <= first && last <= it.1))
        };
        self.domains.iter().all(|(domain, own)| other.domains.get(domain).is_some_and(|it| it.1 >= own.1))
            && self.sources.iter().all(|(source, own)| own.iter().all(|range| covers(source, range)))
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut comma = "";
        for (&domain, &(server, number)) in &self.domains {
            write!(f, "{}{}", std::mem::replace(&mut comma, ","), Gtid::Mariadb { domain, server, number })?;
        }
        for (&source, ranges) in &self.sources {
            write!(f, "{}{}", std::mem::replace(&mut comma, ","), uuid(source))?;
            ranges.iter().try_for_each(|(first, last)| write!(f, ":{first}-{last}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "0a000000-0000-0000-0000-0000000000ff";

    #[test]
    fn ranges_merge_in_any_order() {
        let all = Gtids::parse(&format!("{SOURCE}:9:1-3:7,\n{SOURCE}:4:8:12-20:13")).unwrap();
        assert_eq!(all.to_string(), format!("{SOURCE}:1-4:7-9:12-20"));
        for (range, is_within) in [("2-4:15", true), ("4-7", false), ("21", false)] {
            assert_eq!(Gtids::parse(&format!("{SOURCE}:{range}")).unwrap().is_within(&all), is_within, "{range}");
        }
        assert!(Gtids::parse(&format!("{SOURCE}:tag:1")).is_none());
    }

    #[test]
    fn each_domain_must_have_got_as_far() {
        let all = Gtids::parse("0-1-9,3-2-4").unwrap();
        for (text, is_within) in [("", true), ("0-7-9", true), ("0-1-2,3-2-5", false), ("1-1-1", false)] {
            assert_eq!(Gtids::parse(text).unwrap().is_within(&all), is_within, "{text}");
        }
    }
}
