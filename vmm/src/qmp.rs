//! A small client for QEMU's control protocol: a JSON object on each line.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::{names, socket};

const MAX_LINE_BYTES: u64 = 64 * 1024;

pub struct Qmp {
    stream: BufReader<UnixStream>,
    /// From the latest event, which may come before the reply to the command that caused it.
    migration_status: Value,
}

impl Qmp {
    pub async fn connect(root: &File) -> Result<Self> {
        let stream = socket::connect(root, names::CONTROL).context("cannot reach QEMU")?;
        let mut qmp = Self { stream: BufReader::new(stream), migration_status: Value::Null };
        while qmp.read().await?.get("QMP").is_none() {}
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments});
        self.stream.write_all(request.to_string().as_bytes()).await?;
        loop {
            let message = self.read().await?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {}", error["desc"]);
            }
            if message.get("return").is_some() {
                return Ok(());
            }
        }
    }

    pub async fn migration_end(&mut self) -> Result<()> {
        while self.migration_status != "completed" {
            ensure!(self.migration_status != "failed", "QEMU could not move the VM's state");
            self.read().await?;
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        (&mut self.stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        ensure!(!line.is_empty(), "QEMU closed its control socket");
        let message: Value = serde_json::from_slice(&line).context("QEMU is not understood")?;
        if message["event"] == "MIGRATION" {
            self.migration_status = message["data"]["status"].clone();
        }
        Ok(message)
    }
}
