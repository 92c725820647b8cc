//! `afterword sinks verify`: compares a search sink's indexes with their tables.

use std::path::Path;

use anyhow::{anyhow, bail};
use clap::Args;

use super::{loading, say};
use crate::documents::{Difference, Finding, Verified};
use crate::problem::{suggest, without_controls};
use crate::runtime::instance::Instance;

#[derive(Args)]
pub struct Verify {
    /// A `meilisearch` or `opensearch` sink
    name: String,
    /// Write the documents that differ again, and delete those that have no row
    #[arg(long)]
    repair: bool,
}

pub async fn run(Verify { name, repair }: Verify, path: &Path) -> anyhow::Result<()> {
    let deployment = loading::load_quietly(path).await?;
    let Some(indexer) = deployment.indexers.get(&name) else {
        bail!("there is no search sink `{name}`: {}", suggest(&name, deployment.indexers.keys().map(String::as_str)));
    };
    // A closed pipe ends the list, but must not turn the exit status into a success.
    let mut report = |finding: Finding| _ = say(without_controls(&describe(finding)));
    let verified = indexer.verify(&Instance::start()?, repair, &mut report).await;
    let Verified { documents, differences, refused } = verified.map_err(|failure| anyhow!(failure.cause))?;
    match (differences, refused) {
        (0, _) => say(format!("ok: documents {documents}, differences 0")),
        _ if !repair => bail!("documents {documents}, differences {differences}: run this again with `--repair`"),
        (_, 0) => say(format!("ok: documents {documents}, repaired {differences}")),
        _ => bail!("documents {documents}, repaired {}, refused {refused}", differences - refused),
    }
}

fn describe(finding: Finding) -> String {
    match finding {
        Finding::Differs { index, id, difference: Difference::Missing } => format!("missing    {index} {id}"),
        Finding::Differs { index, id, difference: Difference::Extra } => format!("extra      {index} {id}"),
        Finding::Differs { index, id, difference: Difference::Different } => format!("different  {index} {id}"),
        Finding::Refused { cause } => cause.to_owned(),
    }
}
