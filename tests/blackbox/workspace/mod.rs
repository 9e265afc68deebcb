//! Work inside a sandbox: background commands, terminals, files and ports.

mod commands;
mod files;
mod job;
mod paths;
mod ports;
mod terminals;

use kindling_client::model::{Event, FileInfo};
use kindling_client::{Events, Pieces, Place};

use crate::harness::Daemon;

pub fn whole(bytes: impl Into<Vec<u8>>) -> Pieces {
    let (sender, pieces) = tokio::sync::mpsc::channel(1);
    sender.try_send(Ok(bytes.into())).map(|()| pieces).unwrap()
}

/// Reads stdout until it holds `words`.
async fn read_until(events: &mut Events, words: &str) {
    let mut seen = String::new();
    while !seen.contains(words) {
        match tokio::time::timeout(crate::harness::DEADLINE, events.next()).await {
            Ok(Ok(Some(Event::Stdout(bytes)))) => seen += &String::from_utf8_lossy(&bytes),
            Ok(Ok(Some(Event::Start(_)))) => {}
            other => panic!("no {words:?} in {seen:?}, then {other:?}"),
        }
    }
}

impl Daemon {
    pub async fn put(&self, id: &str, path: &str, bytes: impl Into<Vec<u8>>) -> FileInfo {
        self.write_file(Place::new(id, path), None, whole(bytes)).await.unwrap()
    }

    pub async fn fetch(&self, id: &str, path: &str) -> Vec<u8> {
        self.read_file(Place::new(id, path)).await.unwrap().bytes().await.unwrap()
    }
}
