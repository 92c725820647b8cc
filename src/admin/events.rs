//! Lists events for the command line.

use jiff::Timestamp;

use super::search::{PAGE, Selector, aggregate};
use super::{EventView, Operator, TableAdmin};
use crate::error::{Code, Error, Result, excerpt};
use crate::problem::suggest;
use crate::store::{BatchLimit, EventFilter, IdCursor};

/// Merges lists that each have the newest event first. Sorting by time would not preserve the order within each.
pub(super) fn newest_first<T>(lists: Vec<Vec<T>>, view: fn(&T) -> &EventView) -> impl Iterator<Item = T> {
    let mut lists = Vec::from_iter(lists.into_iter().map(|list| list.into_iter().peekable()));
    let time = move |item: &T| view(item).created_at.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
    std::iter::from_fn(move || {
        let heads = lists.iter_mut().filter_map(|list| Some((time(list.peek()?), list)));
        heads.max_by_key(|(time, _)| *time)?.1.next()
    })
}

impl Operator<'_> {
    /// Lists the matching events of all captures, newest first.
    pub async fn list(&self, selector: &Selector, limit: usize, with_payloads: bool) -> Result<Vec<EventView>> {
        let mut lists = Vec::new();
        for admin in self.admins_for(selector)? {
            lists.push(admin.list(selector, limit, with_payloads).await?);
        }
        let views = Vec::from_iter(newest_first(lists, |view| view).take(limit));
        if views.is_empty() {
            self.check_table(selector).await?;
        }
        Ok(views)
    }

    /// Says that the selector's table is not in the model, if so, and suggests another.
    pub(super) fn unknown_table(&self, selector: &Selector) -> Option<String> {
        let model = &self.sources.settings.model;
        let name = selector.table.as_ref().filter(|name| model.table_named(&aggregate(model, name)).is_none())?;
        let qualified = if name.contains('.') { name.clone() } else { format!("{}.{name}", model.default_schema) };
        let hint = suggest(&qualified, model.tables.iter().filter(|it| it.has_events()).map(|it| &*it.aggregate));
        Some(format!("there is no table `{}`: {hint}", excerpt(name)))
    }

    /// Fails if the selector's table is neither in the model nor in any event, which other programs can write too.
    pub(super) async fn check_table(&self, selector: &Selector) -> Result<()> {
        let Some(message) = self.unknown_table(selector) else { return Ok(()) };
        let selection = EventFilter { aggregate: selector.table.clone(), ..EventFilter::default() };
        for admin in &self.admins {
            let one = BatchLimit { events: 1, ..PAGE };
            if !admin.capture.stores.admin.next_rows(&selection, IdCursor::Below(i64::MAX), one).await?.is_empty() {
                return Ok(());
            }
        }
        Err(Error::new(Code::NotFound, message))
    }
}

impl TableAdmin<'_> {
    pub(super) async fn list(&self, selector: &Selector, limit: usize, with_payloads: bool) -> Result<Vec<EventView>> {
        let mut search = self.search(selector, IdCursor::Below(i64::MAX));
        let mut views = Vec::new();
        while views.len() < limit
            && let Some(page) = search.next_page().await?
        {
            let wanted = page.into_iter().take(limit - views.len());
            views.extend(wanted.map(|(event, progress)| search.view(event, &progress, with_payloads)));
        }
        Ok(views)
    }
}
