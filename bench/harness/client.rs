//! A minimal HTTP client. It shares the cores with the server under test, so it has to be as cheap as pgbench's client.

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::Server;

pub struct Client {
    stream: BufReader<TcpStream>,
    head: String,
    response: Vec<u8>,
}

impl Client {
    pub async fn connect(server: &Server) -> Result<Self> {
        let stream = TcpStream::connect(&server.address).await?;
        stream.set_nodelay(true)?;
        let head = format!(
            "HTTP/1.1\r\nhost: {0}\r\norigin: http://{0}\r\nauthorization: Bearer {1}\r\ncontent-type: application/json\r\n",
            server.address, server.token
        );
        Ok(Self { stream: BufReader::new(stream), head, response: Vec::new() })
    }

    /// Sends a GraphQL request, and fails on an error response. `query` must need no escaping, and `variables` is JSON.
    pub async fn send(&mut self, query: &str, variables: &str) -> Result<&str> {
        let answer = self.post("/graphql", &format!(r#"{{"query":"{query}","variables":{variables}}}"#)).await?;
        ensure!(answer.starts_with(r#"{"data":"#), "{answer}");
        Ok(answer)
    }

    pub async fn post(&mut self, path: &str, body: &str) -> Result<&str> {
        let request = format!("POST {path} {}content-length: {}\r\n\r\n{body}", self.head, body.len());
        self.stream.write_all(request.as_bytes()).await?;
        let mut line = String::new();
        while line != "\r\n" {
            line.clear();
            ensure!(self.stream.read_line(&mut line).await? > 0, "the server hung up");
            if let Some(length) = line.strip_prefix("content-length: ") {
                self.response.resize(length.trim().parse()?, 0);
            }
        }
        self.stream.read_exact(&mut self.response).await?;
        Ok(std::str::from_utf8(&self.response)?)
    }
}
