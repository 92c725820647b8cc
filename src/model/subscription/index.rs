//! Finds the subscriptions that may select an event, without asking each of them.
//!
//! The index only rules subscriptions out, by table, by tenant, or by an equality in their filter.
//! `Subscription::admit` has the last word on the rest.

use std::sync::Arc;

use foldhash::HashMap;

use super::Subscription;
use crate::config::{Literal, Operand};
use crate::event::Event;
use crate::value::Equality;

/// Below this many subscriptions, evaluating their common operand first costs more than it saves.
const SMALLEST_GROUP: usize = 3;

#[derive(Clone, Copy)]
pub struct Candidate {
    /// The subscription's position in the index.
    pub position: usize,
    /// The index has already evaluated all of its CEL filter.
    pub has_passed_filter: bool,
}

pub struct SubscriptionIndex<'a> {
    subscriptions: Vec<&'a Subscription>,
    tables: HashMap<Arc<str>, TableIndex<'a>>,
}

/// The subscriptions that list one table. Each is in exactly one of the three parts.
#[derive(Default)]
struct TableIndex<'a> {
    tenant_equality: Equality,
    by_tenant: HashMap<String, Vec<Candidate>>,
    by_operand: Vec<OperandGroup<'a>>,
    others: Vec<Candidate>,
}

/// Subscriptions whose filters compare the same operand, each with its own literal of the same type.
struct OperandGroup<'a> {
    operand: Operand<'a>,
    is_text: bool,
    by_literal: HashMap<Literal, Vec<Candidate>>,
    all: Vec<Candidate>,
}

impl<'a> SubscriptionIndex<'a> {
    pub fn new(subscriptions: Vec<&'a Subscription>) -> Self {
        Self { subscriptions, tables: HashMap::default() }
    }

    /// Fills `candidates` with the subscriptions that may select an event of a polled table.
    pub fn find(&mut self, event: &Event, candidates: &mut Vec<Candidate>) {
        debug_assert!(event.logged.is_none(), "the log has events that go to a sink whatever their tenant");
        if event.is_table_wide() {
            let all = (0..self.subscriptions.len()).map(|position| Candidate { position, has_passed_filter: false });
            return *candidates = all.collect();
        }
        if !self.tables.contains_key(&event.aggregate) {
            self.tables.insert(event.aggregate.clone(), TableIndex::new(&self.subscriptions, &event.aggregate));
        }
        let table = &self.tables[&event.aggregate];
        candidates.clone_from(&table.others);
        if let Some(tenant) = &event.tenant {
            candidates.extend(table.by_tenant.get(&*table.tenant_equality.canonical(tenant)).into_iter().flatten());
        }
        for group in &table.by_operand {
            // No filter applies to a compensation, and an event without its values is not decided by them.
            let has_values = event.erasure.is_none() && event.unindexed_fields().is_empty();
            let is_worthwhile = group.all.len() >= SMALLEST_GROUP && event.compensates.is_none() && has_values;
            match is_worthwhile.then(|| group.operand.evaluate(event)).flatten() {
                Some(value) if matches!(value, Literal::Text(_)) == group.is_text => {
                    candidates.extend(group.by_literal.get(&value).into_iter().flatten());
                }
                _ => candidates.extend(&group.all),
            }
        }
    }
}

impl<'a> TableIndex<'a> {
    fn new(subscriptions: &[&'a Subscription], aggregate: &str) -> Self {
        let mut index = Self::default();
        for (position, subscription) in subscriptions.iter().enumerate() {
            let table = subscription.filter_for(aggregate);
            let candidate = Candidate { position, has_passed_filter: false };
            if !table.is_listed {
                continue;
            }
            if index.by_tenant.is_empty() {
                index.tenant_equality = table.tenant_equality;
            }
            if let Some(tenant) = subscription.tenants.last().filter(|_| table.tenant_equality == index.tenant_equality)
            {
                index
                    .by_tenant
                    .entry(table.tenant_equality.canonical(tenant).into_owned())
                    .or_default()
                    .push(candidate);
            } else if let Some((operand, literal)) = subscription.filter.as_ref().and_then(|it| it.required_equality())
            {
                let group = index.group(operand, matches!(literal, Literal::Text(_)));
                group
                    .by_literal
                    .entry(literal)
                    .or_default()
                    .push(Candidate { position, has_passed_filter: operand.is_whole_filter() });
                group.all.push(candidate);
            } else {
                index.others.push(candidate);
            }
        }
        index
    }

    fn group(&mut self, operand: Operand<'a>, is_text: bool) -> &mut OperandGroup<'a> {
        let groups = &mut self.by_operand;
        let found = groups.iter().position(|group| group.operand == operand && group.is_text == is_text);
        let position = found.unwrap_or_else(|| {
            groups.push(OperandGroup { operand, is_text, by_literal: HashMap::default(), all: Vec::new() });
            groups.len() - 1
        });
        &mut groups[position]
    }
}
