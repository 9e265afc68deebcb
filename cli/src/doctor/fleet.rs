//! The findings about a control's or a node's ties to its fleet.

use std::time::Duration;

use anyhow::{Context, Result};
use kindling_metastore::Metastore;
use kindling_peer::protocol::Call;
use kindling_peer::{Credential, Peers, placement};
use kindling_runtime::Config;

use super::finding::Finding::{self, Bad, Good, Warning};
use crate::fleet_args::Role;
use crate::member;

const ASK_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn findings(role: Role, config: &Config) -> Vec<(&'static str, Finding)> {
    let of = |outcome: Result<Finding>| outcome.unwrap_or_else(|error| Bad(format!("{error:#}")));
    let mut findings =
        vec![("admin key", of(member::admin_key().map(|_| Good("it is set".into()))))];
    match member::metastore(1, config).and_then(|store| Ok((store, member::credential()?))) {
        Ok((store, credential)) => {
            let database = of(database(&store, &credential).await);
            let is_usable = matches!(database, Good(_));
            findings.push(("database", database));
            if is_usable {
                findings.push(("nodes", of(nodes(&store, &credential).await)));
            }
        }
        Err(error) => findings.push(("database", Bad(format!("{error:#}")))),
    }
    if role == Role::Node {
        findings.push(("bucket", of(bucket(config))));
    }
    findings
}

async fn database(store: &Metastore, credential: &Credential) -> Result<Finding> {
    Ok(match store.fleet_id(&credential.check()).await? {
        Some(id) => Good(format!("it has the fleet {id}, and KINDLING_FLEET_KEY is that fleet's")),
        None => Warning("it is empty; the first control or node founds the fleet".into()),
    })
}

async fn nodes(store: &Metastore, credential: &Credential) -> Result<Finding> {
    let (mut nodes, peers, call) =
        (store.nodes().await?, Peers::new(credential), Call::Has { id: String::new() });
    nodes.retain(placement::is_serving);
    let answers = nodes.iter().map(|node| peers.call::<bool>(node, &call, ASK_TIMEOUT));
    Ok(match futures_util::future::join_all(answers).await.into_iter().find_map(Result::err) {
        Some(error) => Bad(format!("{error}; check its --advertise, and the firewall")),
        None if nodes.is_empty() => Warning("none is ready; start `kindling node`".into()),
        None => Good(format!("{} can be reached from here", nodes.len())),
    })
}

/// It writes nothing, so it does not show that the credentials allow writes.
fn bucket(config: &Config) -> Result<Finding> {
    let url = &config.artifacts.as_ref().context("a node needs a bucket; set artifacts.url")?.url;
    kindling_runtime::backup::check_bucket(url)?;
    Ok(Good(format!("{url} can be read")))
}
