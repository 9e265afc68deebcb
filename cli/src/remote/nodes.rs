//! `kindling nodes`.

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::Node;

use super::lifecycle::report_drain;
use super::show;
use crate::fleet_args::NodeAction;

/// Also returns the exit status.
pub async fn run(client: &Client, action: Option<NodeAction>, json: bool) -> Result<(String, u8)> {
    Ok(match action {
        None | Some(NodeAction::Ls) => {
            (show::json_or_text(json, &client.nodes().await?[..], table)?, 0)
        }
        Some(NodeAction::Drain { id, undo: true }) => {
            client.end_node_drain(&id).await.map(|()| (String::new(), 0))?
        }
        Some(NodeAction::Drain { id, undo: false }) => {
            let drained = client.drain_node(&id).await?;
            let (text, status) = report_drain(&drained, "Moved or suspended");
            (show::json_or_text(json, &drained, |_| text.clone())?, status)
        }
    })
}

fn table(nodes: &[Node]) -> String {
    let row = |node: &Node| {
        [
            node.id.clone(),
            node.state.as_str().into(),
            format!("{}/{}", node.sandboxes, node.max_sandboxes),
            format!("{}/{}", node.memory_mib, node.max_memory_mib),
            node.ready_vms.to_string(),
            node.store_free_mib.to_string(),
            node.version.clone(),
            node.address.clone(),
        ]
    };
    let head = [
        "ID",
        "STATE",
        "SANDBOXES",
        "MEMORY MIB",
        "READY VMS",
        "STORE FREE MIB",
        "VERSION",
        "ADDRESS",
    ];
    show::table(head, nodes.iter().map(row))
}
