//! The commands that run a throwaway RabbitMQ node. The benchmark uses this file too.

use std::path::Path;
use std::process::{Command, Stdio};

/// The ports of a node, which are all on loopback.
pub struct Ports {
    pub amqp: u16,
    /// Erlang's port mapper, which a node cannot start without.
    pub epmd: u16,
    /// Where other Erlang nodes connect.
    pub distribution: u16,
}

/// The node would otherwise start a port mapper of its own, which listens on every interface and outlives it.
pub fn port_mapper(ports: &Ports) -> Command {
    let mut command = Command::new("epmd");
    command.args(["-address", "127.0.0.1", "-port", &ports.epmd.to_string()]);
    command
}

/// Keeps all of the node's files in `directory`. `settings` are added to `rabbitmq.conf`.
pub fn node(directory: &Path, ports: &Ports, settings: &str) -> std::io::Result<Command> {
    let settings =
        format!("listeners.tcp.1 = 127.0.0.1:{}\nlog.file = false\nlog.console = true\n{settings}\n", ports.amqp);
    std::fs::write(directory.join("rabbitmq.conf"), settings)?;
    let mut command = Command::new("rabbitmq-server");
    for (variable, name) in [
        ("HOME", ""),
        ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
        ("RABBITMQ_CONF_ENV_FILE", "rabbitmq-env.conf"),
        ("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config"),
        ("RABBITMQ_ENABLED_PLUGINS_FILE", "enabled_plugins"),
        ("RABBITMQ_MNESIA_BASE", "data"),
        ("RABBITMQ_LOG_BASE", "log"),
    ] {
        command.env(variable, directory.join(name));
    }
    command.env("ERL_EPMD_PORT", ports.epmd.to_string()).env("RABBITMQ_DIST_PORT", ports.distribution.to_string());
    command.env("ERL_FLAGS", "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}");
    command.env("RABBITMQ_NODENAME", "rabbit@localhost").env("RABBITMQ_SCHEDULER_BIND_TYPE", "u");
    // This makes the script replace itself with the node, so that a signal reaches the node.
    command.env("RUNNING_UNDER_SYSTEMD", "true").current_dir(directory).stdin(Stdio::null());
    Ok(command)
}
