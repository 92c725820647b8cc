//! The transactions up to some place, in the terms that hold on each server of a replication.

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
    /// MariaDB's last of each domain, with its server.
    domains: BTreeMap<u32, (u32, u64)>,
    /// MySQL's numbers from each source, as first and last of stretches that neither overlap nor touch.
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
    /// As either server writes them. `None` for MySQL's tagged ones, which the driver cannot ask for.
    pub fn parse(text: &str) -> Option<Self> {
        let mut all = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let Some((source, stretches)) = part.split_once(':') else {
                let [domain, server, number] = Vec::from_iter(part.split('-')).try_into().ok()?;
                all.domains.insert(domain.parse().ok()?, (server.parse().ok()?, number.parse().ok()?));
                continue;
            };
            let source = u128::from_str_radix(&source.replace('-', ""), 16).ok()?;
            for stretch in stretches.split(':') {
                let (first, last) = stretch.split_once('-').unwrap_or((stretch, stretch));
                let first = first.parse().ok()?;
                all.add_stretch(source, first, last.parse().ok().filter(|last| *last >= first)?);
            }
        }
        Some(all)
    }

    pub fn add(&mut self, gtid: Gtid) {
        match gtid {
            Gtid::Mariadb { domain, server, number } => _ = self.domains.insert(domain, (server, number)),
            Gtid::Mysql { source, number } => self.add_stretch(source, number, number),
        }
    }

    fn add_stretch(&mut self, source: u128, first: u64, last: u64) {
        let stretches = self.sources.entry(source).or_default();
        let from = stretches.partition_point(|(_, end)| end.saturating_add(1) < first);
        let to = stretches.partition_point(|(start, _)| *start <= last.saturating_add(1)).max(from);
        let joined = stretches.drain(from..to).fold((first, last), |all, it| (all.0.min(it.0), all.1.max(it.1)));
        stretches.insert(from, joined);
    }

    /// Takes in what MariaDB says, at the start of a file, of the files before it.
    pub fn add_list(&mut self, mut list: Bytes) -> Option<()> {
        for _ in 0..list.little(4)? & 0x0fff_ffff {
            self.add(Gtid::Mariadb {
                domain: list.little(4)? as u32,
                server: list.little(4)? as u32,
                number: list.little(8)?,
            });
        }
        Some(())
    }

    /// Likewise for MySQL. A set with tags begins with a count that no event could hold.
    pub fn add_set(&mut self, mut set: Bytes) -> Option<()> {
        for _ in 0..set.little(8).filter(|count| *count < 1 << 32)? {
            let source = u128::from_be_bytes(set.take(16)?.try_into().ok()?);
            for _ in 0..set.little(8)? {
                self.add_stretch(source, set.little(8)?, set.little(8)?.checked_sub(1)?);
            }
        }
        Some(())
    }

    /// MariaDB's may be fewer, if numbers were skipped.
    pub fn count(&self) -> u128 {
        let stretches = self.sources.values().flatten().map(|(first, last)| u128::from(last - first) + 1);
        self.domains.values().map(|(_, number)| u128::from(*number)).chain(stretches).sum()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        let covers = |source, &(first, last): &(u64, u64)| {
            other.sources.get(source).is_some_and(|all| all.iter().any(|it| it.0 <= first && last <= it.1))
        };
        self.domains.iter().all(|(domain, own)| other.domains.get(domain).is_some_and(|it| it.1 >= own.1))
            && self.sources.iter().all(|(source, own)| own.iter().all(|stretch| covers(source, stretch)))
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut comma = "";
        for (&domain, &(server, number)) in &self.domains {
            write!(f, "{}{}", std::mem::replace(&mut comma, ","), Gtid::Mariadb { domain, server, number })?;
        }
        for (&source, stretches) in &self.sources {
            write!(f, "{}{}", std::mem::replace(&mut comma, ","), uuid(source))?;
            stretches.iter().try_for_each(|(first, last)| write!(f, ":{first}-{last}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "0a000000-0000-0000-0000-0000000000ff";

    #[test]
    fn stretches_join_in_any_order() {
        let all = Gtids::parse(&format!("{SOURCE}:9:1-3:7,\n{SOURCE}:4:8:12-20:13")).unwrap();
        assert_eq!(all.to_string(), format!("{SOURCE}:1-4:7-9:12-20"));
        for (stretch, is_within) in [("2-4:15", true), ("4-7", false), ("21", false)] {
            assert_eq!(Gtids::parse(&format!("{SOURCE}:{stretch}")).unwrap().is_within(&all), is_within, "{stretch}");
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
