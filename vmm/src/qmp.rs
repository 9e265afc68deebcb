//! A small client for QEMU's control protocol: a JSON object on each line.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::error::VmmError;
use crate::requests::count_request;
use crate::{names, socket};

const MAX_LINE_BYTES: u64 = 64 * 1024;

pub struct Qmp {
    stream: BufReader<UnixStream>,
    /// Whether a `MIGRATION` event has arrived. It may precede the reply to the command that caused
    /// it.
    has_migration_event: bool,
}

impl Qmp {
    pub async fn connect(root: &File) -> Result<Self> {
        let stream = socket::connect(root, names::CONTROL).context("cannot reach QEMU")?;
        let mut qmp = Self { stream: BufReader::new(stream), has_migration_event: false };
        while qmp.read().await?.get("QMP").is_none() {}
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        count_request();
        let request = json!({"execute": command, "arguments": arguments});
        self.stream.write_all(request.to_string().as_bytes()).await?;
        loop {
            let mut message = self.read().await?;
            if let Some(error) = message.get("error") {
                bail!(VmmError::new(format!("QEMU refused {command}: {}", error["desc"])));
            }
            if let Some(value) = message.get_mut("return") {
                return Ok(value.take());
            }
        }
    }

    /// Waits until no migration is under way, and returns how the last one ended.
    pub async fn migration_end(&mut self) -> Result<Value> {
        loop {
            self.has_migration_event = false;
            let found = self.call("query-migrate", json!({})).await?;
            if let None | Some("completed" | "failed" | "cancelled") = found["status"].as_str() {
                return Ok(found);
            }
            self.await_migration_event().await?;
        }
    }

    pub async fn await_migration_event(&mut self) -> Result<()> {
        while !self.has_migration_event {
            self.read().await?;
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        (&mut self.stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        ensure!(!line.is_empty(), "QEMU closed its control socket");
        let message: Value = serde_json::from_slice(&line).context("QEMU is not understood")?;
        self.has_migration_event |= message["event"] == "MIGRATION";
        Ok(message)
    }
}
