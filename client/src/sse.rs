//! Reads server-sent events.

use serde::de::DeserializeOwned;

use crate::model::{Chunk, ErrorBody, Event, FileChange, LifeEvent};
use crate::{Error, Reply, Result};

pub struct Events {
    reply: Reply,
    parser: Parser,
    exited: bool,
}

impl Events {
    pub(crate) fn new(reply: Reply) -> Self {
        Self { reply, parser: Parser::default(), exited: false }
    }

    /// The id of the last event read. Pass it to `attach` to resume the stream.
    pub fn last_id(&self) -> u64 {
        self.parser.last_id
    }

    /// The next event, or `None` after the exit. Any other ending is an error.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            while let Some((name, data)) = self.parser.next() {
                if let Some(event) = decode(&name, &data)? {
                    self.exited = matches!(event, Event::Exit(_));
                    return Ok(Some(event));
                }
            }
            match self.reply.piece().await? {
                Some(piece) => self.parser.feed(&piece),
                None if self.exited => return Ok(None),
                None => return Err(Error::Reply("it ends before the command does".into())),
            }
        }
    }
}

/// A stream of the changes in a watched directory.
pub struct Changes(Reply, Parser);

impl Changes {
    pub(crate) fn new(reply: Reply) -> Self {
        Self(reply, Parser::default())
    }

    /// Returns `None` once the folder is gone.
    pub async fn next(&mut self) -> Result<Option<FileChange>> {
        loop {
            while let Some((name, data)) = self.1.next() {
                if name == b"change" {
                    return json(&data).map(Some);
                }
                decode(&name, &data)?;
            }
            let Some(piece) = self.0.piece().await? else { return Ok(None) };
            self.1.feed(&piece);
        }
    }
}

/// A stream of sandbox lifecycle events.
pub struct LifeEvents(Reply, Parser);

impl LifeEvents {
    pub(crate) fn new(reply: Reply) -> Self {
        Self(reply, Parser::default())
    }

    /// Returns `None` once the daemon stops. Skips event kinds that this client does not know.
    pub async fn next(&mut self) -> Result<Option<LifeEvent>> {
        loop {
            while let Some((name, data)) = self.1.next() {
                if name == b"lost" {
                    return Err(Error::Reply(
                        "some events are lost; list the sandboxes again".into(),
                    ));
                }
                if let Ok(event) = json(&data) {
                    return Ok(Some(event));
                }
            }
            let Some(piece) = self.0.piece().await? else { return Ok(None) };
            self.1.feed(&piece);
        }
    }
}

fn json<T: DeserializeOwned>(data: &[u8]) -> Result<T> {
    serde_json::from_slice(data).map_err(|error| Error::Reply(error.to_string()))
}

/// Returns `None` for an unknown event, which a newer server may send.
fn decode(name: &[u8], data: &[u8]) -> Result<Option<Event>> {
    let bytes = || json::<Chunk>(data)?.into_bytes().map_err(|e| Error::Reply(e.to_string()));
    Ok(Some(match name {
        b"start" => Event::Start(json(data)?),
        b"stdout" => Event::Stdout(bytes()?),
        b"stderr" => Event::Stderr(bytes()?),
        b"lost" => Event::Lost(json(data)?),
        b"exit" => Event::Exit(json(data)?),
        b"error" => return Err(Error::SandboxLost(json::<ErrorBody>(data)?.error)),
        _ => return Ok(None),
    }))
}

#[derive(Default)]
struct Parser {
    buffer: Vec<u8>,
    read: usize,
    name: Vec<u8>,
    data: Vec<u8>,
    id: u64,
    last_id: u64,
}

impl Parser {
    fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.read));
        self.buffer.extend(bytes);
    }

    /// The name and the data of the next whole event.
    fn next(&mut self) -> Option<(Vec<u8>, Vec<u8>)> {
        loop {
            let rest = &self.buffer[self.read..];
            let len = rest.iter().position(|byte| *byte == b'\n')?;
            self.read += len + 1;
            let line = rest[..len].trim_ascii_end();
            if let Some(name) = line.strip_prefix(b"event:") {
                self.name = name.trim_ascii().into();
            } else if let Some(data) = line.strip_prefix(b"data:") {
                self.data.extend(data.trim_ascii());
            } else if let Some(id) = line.strip_prefix(b"id:") {
                self.id = String::from_utf8_lossy(id).trim().parse().unwrap_or(self.id);
            } else if line.is_empty() && !self.data.is_empty() {
                self.last_id = self.id;
                return Some((std::mem::take(&mut self.name), std::mem::take(&mut self.data)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn output_survives_any_split(
            chunks in prop::collection::vec(prop_oneof![any::<Vec<u8>>(), ".*".prop_map(Into::into)], 0..8),
            end in "\r?\n",
            step in 1..50usize,
        ) {
            let mut text = String::new();
            for chunk in &chunks {
                let data = serde_json::to_string(&Chunk::new(chunk.clone())).unwrap();
                text += &format!(":{end}{end}id: 1{end}event: stdout{end}data: {data}{end}{end}");
            }
            let (mut parser, mut events) = (Parser::default(), Vec::new());
            for piece in text.as_bytes().chunks(step) {
                parser.feed(piece);
                while let Some((name, data)) = parser.next() {
                    events.extend(decode(&name, &data).unwrap());
                }
            }
            prop_assert_eq!(events, chunks.into_iter().map(Event::Stdout).collect::<Vec<_>>());
        }
    }
}
