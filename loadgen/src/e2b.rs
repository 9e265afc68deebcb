//! The part of E2B's API that a load test needs, in a form that every compatible server accepts.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kindling_client::model::{CreateSandbox, Source};
use kindling_client::{Client, Reply};
use serde_json::{Value, json};

use crate::created::{Created, MARK};

const JSON: (&str, &str) = ("content-type", "application/json");
const HEAD_BYTES: usize = 5;
const END_STREAM_FLAG: u8 = 2;

/// A client for E2B's API. The API key is sent only to the control plane.
#[derive(Clone)]
pub struct E2b {
    api: Client,
    sandboxes: Client,
    key: String,
}

impl E2b {
    pub fn new(api_url: &str, sandbox_url: &str, key: &str) -> Result<Self> {
        let api = Client::keyless(api_url)?;
        let sandboxes =
            if sandbox_url == api_url { api.clone() } else { Client::keyless(sandbox_url)? };
        Ok(Self { api, sandboxes, key: key.trim().into() })
    }

    /// If the server does not report where the sandbox came from, the create counts as a pool miss.
    pub(crate) async fn create(&self, request: &CreateSandbox) -> Result<Created> {
        let body = json!({
            "templateID": request.template,
            "metadata": request.metadata,
            "timeout": request.ttl_s,
            "secure": true,
        });
        let reply = success(self.call("POST", "/sandboxes", body.to_string()).await?).await?;
        let (phases, sandbox) = (reply.phases(), reply.json::<Value>().await?);
        let is_hit = phases.iter().any(|(name, _)| name == "take");
        Ok(Created {
            id: sandbox["sandboxID"].as_str().context("the reply has no sandboxID")?.into(),
            token: sandbox["envdAccessToken"].as_str().unwrap_or_default().into(),
            source: if is_hit { Source::Pool } else { Source::Restore },
            phases,
        })
    }

    /// Runs a program to completion, and fails unless it exits with 0.
    pub(crate) async fn run(
        &self,
        sandbox: &Created,
        argv: &[String],
        mut stdout: impl FnMut(&[u8]),
    ) -> Result<()> {
        let start =
            json!({"process": {"cmd": argv[0], "args": argv[1..]}, "stdin": false}).to_string();
        let body = [&[0][..], &(start.len() as u32).to_be_bytes(), start.as_bytes()].concat();
        let headers = [
            ("content-type", "application/connect+json"),
            ("connect-protocol-version", "1"),
            ("e2b-sandbox-id", &sandbox.id),
            ("e2b-sandbox-port", "49983"),
            ("x-access-token", &sandbox.token),
        ];
        let reply = self.sandboxes.send("POST", "/process.Process/Start", &headers, body).await?;
        let (mut reply, mut unread, mut code) = (success(reply).await?, Vec::new(), None);
        while let Some(piece) = reply.piece().await? {
            unread.extend(piece);
            while let Some((flag, message)) = take_frame(&mut unread)? {
                if flag & END_STREAM_FLAG != 0 && !message["error"].is_null() {
                    bail!("the command failed: {}", message["error"]["message"]);
                }
                if let Some(text) = message["event"]["data"]["stdout"].as_str() {
                    stdout(&BASE64_STANDARD.decode(text).context("the output is not base64")?);
                }
                // A code of 0 may be left out.
                if let Some(end) = message["event"].get("end") {
                    code = Some(end["exitCode"].as_i64().unwrap_or(0));
                }
            }
        }
        let code = code.context("the reply ends before the command does")?;
        ensure!(code == 0, "the command exited with {code}");
        Ok(())
    }

    /// Returns whether the sandbox existed.
    pub(crate) async fn delete(&self, id: &str) -> Result<bool> {
        ensure!(
            id.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)),
            "{id:?} is not a valid id"
        );
        let reply = self.call("DELETE", &format!("/sandboxes/{id}"), String::new()).await?;
        if reply.status == 404 {
            return Ok(false);
        }
        Ok(success(reply).await?.bytes().await.map(|_| true)?)
    }

    /// Lists the sandboxes that have this mark. The mark is checked here too, since a server that
    /// ignored the filter would list other people's sandboxes.
    pub(crate) async fn marked(&self, mark: &str) -> Result<Vec<String>> {
        let path = format!("/sandboxes?metadata={MARK}%3D{mark}");
        let all: Vec<Value> =
            success(self.call("GET", &path, String::new()).await?).await?.json().await?;
        let own = all.iter().filter(|it| it["metadata"][MARK] == mark);
        Ok(own.filter_map(|it| it["sandboxID"].as_str().map(Into::into)).collect())
    }

    async fn call(&self, method: &str, path: &str, body: String) -> Result<Reply> {
        Ok(self.api.send(method, path, &[("x-api-key", &self.key), JSON], body).await?)
    }
}

async fn success(reply: Reply) -> Result<Reply> {
    let status = reply.status;
    if (200..300).contains(&status) {
        return Ok(reply);
    }
    let body = reply.json::<Value>().await.unwrap_or_default();
    bail!("{status}: {}", body["message"].as_str().unwrap_or("the server gives no reason"))
}

fn take_frame(unread: &mut Vec<u8>) -> Result<Option<(u8, Value)>> {
    let Some((&[flag, ref len @ ..], rest)) = unread.split_first_chunk::<HEAD_BYTES>() else {
        return Ok(None);
    };
    let Some(body) = rest.get(..u32::from_be_bytes(*len) as usize) else { return Ok(None) };
    let message = serde_json::from_slice(body).context("a frame is not JSON")?;
    unread.drain(..HEAD_BYTES + body.len());
    Ok(Some((flag, message)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_taken_whole_across_any_split() {
        let bytes = b"\0\0\0\0\x07{\"a\":1}\x02\0\0\0\x02{}";
        for step in 1..bytes.len() {
            let (mut unread, mut frames) = (Vec::new(), Vec::new());
            for piece in bytes.chunks(step) {
                unread.extend(piece);
                frames.extend(std::iter::from_fn(|| take_frame(&mut unread).unwrap()));
            }
            assert_eq!(frames, [(0, json!({"a": 1})), (END_STREAM_FLAG, json!({}))]);
        }
    }
}
