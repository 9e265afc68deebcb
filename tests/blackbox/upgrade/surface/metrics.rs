//! The metrics' names, types and labels.

use kindling_client::model::CreateSandbox;

use super::Surface;
use crate::harness::{Daemon, assert_refused};

pub async fn read(daemon: &Daemon) -> Surface {
    // Some are shown only once they have counted something.
    let id = daemon.new_sandbox().await;
    daemon.pause(&id).await.unwrap();
    daemon.delete(&id).await.unwrap();
    let unknown = CreateSandbox { template: Some("none".into()), ..CreateSandbox::default() };
    assert_refused(daemon.create(&unknown).await, 404, "none");

    let reply = daemon.send("GET", "/metrics", &[], "").await.unwrap().bytes().await.unwrap();
    let mut lines = Surface::new();
    for line in String::from_utf8(reply).unwrap().lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            lines.insert(format!("metric {name_and_type}"));
        } else if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#'))
        {
            let labels = labels.split(',').filter_map(|pair| pair.split_once('='));
            lines.extend(labels.map(|(label, _)| format!("metric {name} label {label}")));
        }
    }
    lines
}
