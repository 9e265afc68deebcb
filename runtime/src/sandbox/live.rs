//! A sandbox's VM, and all that lasts exactly as long as that does.

use std::sync::Arc;

use kindling_gateway::{Owner, Policy};
use kindling_model::Sandbox;
use parking_lot::Mutex;

use crate::Result;
use crate::admission::Ticket;
use crate::history::History;
use crate::journal::Record;
use crate::snapshot::Blueprint;
use crate::vm::Instance;

pub struct Live {
    pub instance: Instance,
    pub blueprint: Arc<Blueprint>,
    /// The create's `env`, which neither the template nor a placeholder may hide.
    pub env: Vec<(String, String)>,
    pub history: Arc<History>,
    pub ticket: Mutex<Option<Ticket>>,
}

impl Live {
    /// For a guest from a template.
    pub fn new(instance: Instance, blueprint: Arc<Blueprint>, record: &Record) -> Arc<Self> {
        Self::with(History::empty(), instance, blueprint, record)
    }

    /// For a guest that has been a sandbox before, and so has commands.
    pub fn inherit(instance: Instance, blueprint: Arc<Blueprint>, record: &Record) -> Arc<Self> {
        Self::with(History::recall(&instance), instance, blueprint, record)
    }

    fn with(
        history: Arc<History>,
        instance: Instance,
        blueprint: Arc<Blueprint>,
        record: &Record,
    ) -> Arc<Self> {
        let env = record.details.env.clone();
        Arc::new(Self { instance, blueprint, env, history, ticket: Mutex::default() })
    }

    /// Gives the guest its way out. A policy that no longer parses allows nothing.
    pub fn open_network(&self, sandbox: &Sandbox) {
        self.open_network_with(sandbox, Policy::parse(&sandbox.network).unwrap_or_default());
    }

    pub fn open_network_with(&self, Sandbox { id, tenant, secrets, .. }: &Sandbox, policy: Policy) {
        let owner = Owner { tenant: tenant.clone(), sandbox: id.clone(), secrets: secrets.clone() };
        if let Some(egress) = &self.instance.egress {
            egress.claim(owner, policy);
        }
    }

    /// For a guest that has stood still. It may be slow to read the first claim, so the clock is
    /// set again once it has answered.
    pub async fn catch_up(self: Arc<Self>) -> Result<()> {
        self.instance.claim(self.env.clone());
        self.instance.await_answer().await?;
        self.instance.claim(self.env.clone());
        Ok(())
    }

    /// A relative path begins at the template's folder. With none, or after `~`, it is left
    /// relative, and the agent begins it at the user's home.
    pub fn locate(&self, path: &str) -> String {
        if path == "~" || path.starts_with("~/") {
            return path.replacen('~', ".", 1);
        }
        match self.blueprint.recipe.defaults.workdir.as_ref().filter(|_| !path.starts_with('/')) {
            Some(folder) => format!("{}/{path}", folder.trim_end_matches('/')),
            None => path.into(),
        }
    }
}
