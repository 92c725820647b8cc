//! The command line: parses the arguments and runs the subcommand.

mod backfill;
mod changes;
mod check;
mod demo;
mod erase;
mod events;
mod init;
mod loading;
mod log;
mod logging;
mod migrate;
mod sinks;
mod status;
mod table;
mod tail;
mod verify;

use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::admin::Operator;
use crate::api::auth::{self, Identity};
use crate::config::{DURATION_FORM, parse_duration};
use crate::deployment::Deployment;
use crate::model::system_tables::MissingTables;
use crate::problem::without_controls;
use crate::server::{Server, Signals};

/// Reliable change events and reversible writes for the database you already have.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a small shop, and watch its writes arrive as signed events
    Demo {
        /// The address of the API [default: 127.0.0.1:8080, or a free port]
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
        /// Keep the shop's files here [default: a temporary directory]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Exit once the events have arrived
        #[arg(long)]
        once: bool,
    },
    /// Write afterword.toml and afterword.rules for a database
    Init {
        /// postgres://user@host/database, likewise mysql:// or sqlserver://, or sqlite:file.db
        #[arg(long, value_name = "URL", default_value = "sqlite:afterword.db")]
        database: String,
        /// Where the events come from
        #[arg(long, default_value = "api")]
        capture: init::Capture,
    },
    /// Report every problem with the configuration, and change nothing
    Check {
        #[command(flatten)]
        file: ConfigFile,
        /// Fail on warnings too
        #[arg(long)]
        strict: bool,
    },
    /// Create the outbox, the system tables, the publication and the slot that the rules need
    Migrate {
        #[command(flatten)]
        file: ConfigFile,
        /// Write the SQL to standard output instead of running it
        #[arg(long)]
        print: bool,
        /// Add the grants that `serve` needs to run as this role; on MySQL, USER@HOST
        #[arg(long, value_name = "ROLE", requires = "print")]
        grant_to: Option<String>,
    },
    /// Run the API and deliver events
    Serve(ConfigFile),
    /// Print a JWT signed with `jwt-secret`
    Token(TokenArgs),
    /// Show each sink's backlog and dead letters, held events, the live instances, and the log's lag
    Status {
        #[command(flatten)]
        file: ConfigFile,
        /// Print one JSON document
        #[arg(long)]
        json: bool,
    },
    /// List, show, replay or discard events
    Events(events::Events),
    /// List, pause, resume, retry or retire sinks
    Sinks(sinks::Sinks),
    /// Remove a row's values from everything that Afterword stores
    Erase(erase::Erase),
    /// Print new events as they are delivered, and consume nothing
    Tail(ConfigFile),
    /// List, show, undo, approve or reject change sets
    Changes(changes::Changes),
    /// Read a table again, start the log capture again, or remove its slot
    Log(log::Log),
    /// Print a script that completes commands and flags in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

#[derive(Args)]
struct ConfigFile {
    /// The configuration
    #[arg(short, long, value_name = "FILE", env = "AFTERWORD_CONFIG", global = true, default_value = "afterword.toml")]
    config: PathBuf,
}

impl ConfigFile {
    async fn load(&self) -> anyhow::Result<Deployment> {
        loading::load_quietly(&self.config).await
    }
}

#[derive(Args)]
struct Operating {
    /// Who is recorded as having done this
    #[arg(long, value_name = "NAME", env = "USER", hide_env_values = true, default_value = "an operator")]
    user: String,
}

#[derive(Args)]
struct TokenArgs {
    #[command(flatten)]
    file: ConfigFile,
    /// The user
    #[arg(long, value_name = "S")]
    sub: String,
    /// The user's tenant
    #[arg(long, value_name = "T")]
    tenant: Option<String>,
    /// A role; repeat it for more
    #[arg(long, value_name = "R")]
    role: Vec<String>,
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = parse_lifetime)]
    expires_in: Duration,
}

fn parse_lifetime(text: &str) -> Result<Duration, String> {
    parse_duration(text).ok_or_else(|| format!("write {DURATION_FORM}"))
}

/// Runs the `afterword` command with the process's arguments.
pub fn main() -> ExitCode {
    // Install the signal handlers first: parsing the arguments takes long enough for a signal to arrive.
    let is_server = std::env::args_os().nth(1).is_some_and(|command| command == "serve");
    let handlers = Signals::catch_early(is_server).context("cannot handle signals");
    let command = Cli::parse().command;
    let outcome = handlers.and_then(|()| logging::start(is_server)).and_then(|()| {
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(run(command));
        // A write to a blocked pipe must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<StdoutClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", without_controls(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Demo { listen, dir, once } => demo::run(listen, dir, once).await,
        Command::Init { database, capture } => init::run(&database, capture).await,
        Command::Check { file, strict } => check::run(&file.config, strict).await,
        Command::Migrate { file, print, grant_to } => {
            let deployment = loading::load(&file.config, MissingTables::Allow).await?;
            if print { migrate::print(&deployment, grant_to.as_deref()).await } else { migrate::run(&deployment).await }
        }
        Command::Serve(file) => {
            let signals = Signals::listen()?;
            let Some(loaded) = signals.stop.run_until_cancelled(loading::load_to_serve(&file.config)).await else {
                return Ok(());
            };
            Server::bind(loaded?).await?.run(&signals).await
        }
        Command::Status { file, json } => status::run(&file.config, json).await,
        Command::Events(args) => events::run(args).await,
        Command::Sinks(args) => sinks::run(args).await,
        Command::Erase(args) => erase::run(args).await,
        Command::Tail(file) => tail::run(&file.load().await?).await,
        Command::Log(args) => log::run(args).await,
        Command::Changes(args) => changes::run(args).await,
        Command::Token(args) => token(&args),
        Command::Completions { shell } => completions(shell),
    }
}

/// The reader closed standard output, as `| head` does. The command still exits with success.
#[derive(Debug)]
struct StdoutClosed;

impl std::fmt::Display for StdoutClosed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// Prints a line to standard output. Unlike `println!`, it does not panic on a closed pipe.
fn say(text: impl std::fmt::Display) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(anyhow::Error::msg(StdoutClosed)),
        written => written.context("cannot write to standard output"),
    }
}

/// Asks on the terminal, and fails with `refusal` unless the answer is yes. Without a terminal, the error says to add
/// `--yes` for `purpose`.
async fn confirm(question: &str, refusal: &str, purpose: &str) -> anyhow::Result<()> {
    anyhow::ensure!(std::io::stdin().is_terminal(), "{refusal}: add `--yes` {purpose}");
    eprint!("{question} [y/N] ");
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose()).await??;
    anyhow::ensure!(matches!(&*answer.unwrap_or_default().trim().to_lowercase(), "y" | "yes"), "{refusal}");
    Ok(())
}

/// Runs work that pauses sinks for a moment. If a signal stops it, those sinks are resumed.
async fn until_interrupted<T>(
    deployment: &Deployment,
    user: &str,
    work: impl Future<Output = crate::error::Result<T>>,
) -> anyhow::Result<T> {
    if let Some(result) = Signals::listen()?.stop.run_until_cancelled(work).await {
        return Ok(result?);
    }
    Operator::as_viewer(&deployment.sources, None).await?.resume_after_interruption(user).await?;
    anyhow::bail!("it was interrupted: run the command again to finish it")
}

fn random_secret() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(BASE64_STANDARD.encode(bytes))
}

fn completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "afterword", &mut script);
    say(String::from_utf8(script)?.trim_end())
}

fn token(args: &TokenArgs) -> anyhow::Result<()> {
    let (config, rules) = loading::load_files(&args.file.config)?;
    let auth = config.auth.context("tokens are signed with `jwt-secret`, and there is no [auth]")?;
    let identity = Identity { subject: &args.sub, tenant: args.tenant.as_deref(), roles: &args.role };
    say(auth::issue(&auth, &rules, &identity, args.expires_in)?)
}
