//! `afterword tail`: prints new events without consuming them.

use std::sync::Arc;
use std::time::Duration;

use super::say;
use crate::admin::{Operator, Tail};
use crate::deployment::Deployment;
use crate::event::{Additions, Event, Format};
use crate::server::Signals;
use crate::source::log::Preview;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Escapes DEL and the C1 controls, which JSON strings may contain raw. Lower controls can only be white space.
fn escape_controls(json: &str) -> String {
    let escape = |it: char| if it.is_control() && it > ' ' { format!("\\u{:04x}", u32::from(it)) } else { it.into() };
    json.chars().map(escape).collect()
}

fn print(deployment: &Deployment, events: Vec<Event>) -> anyhow::Result<()> {
    let subscription = &deployment.sources.settings.subscription;
    for mut event in events.into_iter().filter(|event| !subscription.lacks_tenant_of(event)).map(Arc::new) {
        if subscription.admit(&mut event) {
            say(escape_controls(&Format::CloudEvents(Additions::default()).encode(&event)))?;
        }
    }
    Ok(())
}

async fn follow_tables(deployment: &Deployment, mut tails: Vec<Tail<'_>>) -> anyhow::Result<()> {
    loop {
        let mut is_idle = true;
        for tail in &mut tails {
            let (events, has_more) = tail.next().await.unwrap_or_else(|error| {
                tracing::warn!(cause = error.to_string(), "waiting for the database");
                Default::default()
            });
            print(deployment, events)?;
            is_idle &= !has_more;
        }
        if is_idle {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

async fn follow_log(deployment: &Deployment, preview: Option<Preview>) -> anyhow::Result<()> {
    let Some(mut preview) = preview else { return Ok(()) };
    loop {
        print(deployment, preview.next(&deployment.sources.settings).await?)?;
    }
}

pub async fn run(deployment: &Deployment) -> anyhow::Result<()> {
    let signals = Signals::listen()?;
    let follow = async {
        Operator::new(&deployment.sources).await?;
        let mut tails = Vec::new();
        for table in &deployment.sources.polled {
            tails.push(Tail::start(table).await?);
        }
        let preview = match deployment.sources.log() {
            Some(log) => Some(Preview::start(log, &deployment.sources.settings).await?),
            None => None,
        };
        eprintln!("Waiting for new events. Ctrl-C stops.");
        tokio::try_join!(follow_tables(deployment, tails), follow_log(deployment, preview)).map(drop)
    };
    tokio::select! {
        failed = follow => failed,
        () = signals.stop.cancelled() => Ok(()),
        () = signals.reload.notified() => Ok(()),
    }
}
