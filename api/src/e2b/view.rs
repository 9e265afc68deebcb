//! A sandbox as E2B shows it.

use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{Sandbox, State};
use kindling_runtime::{Caller, Dossier, Error, Lease};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::{Purpose, outward};
use crate::App;
use crate::error::Result;

/// The SDKs allow features by this. It is the last before file metadata.
const ENVD_VERSION: &str = "0.5.7";

/// The end of a sandbox that has none. The SDKs insist on one.
const FAR_OFF: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// For this long after its timeout a sandbox counts as paused already. If it runs on, that failed.
const PAUSING: Duration = Duration::from_secs(60);

/// What is kept in a lease's notes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// A request to the sandbox resumes it.
    pub resumes: bool,
    /// Its ports need no token.
    pub is_public: bool,
    pub host_mask: Option<String>,
    /// These three as they were given.
    pub internet: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
}

impl Notes {
    pub fn of(lease: Option<&Lease>) -> Self {
        match lease {
            Some(lease) => Self::deserialize(&lease.notes).unwrap_or_default(),
            None => Self { resumes: true, ..Self::default() },
        }
    }
}

pub struct View {
    pub dossier: Dossier,
    pub is_paused: bool,
}

impl View {
    /// E2B has no failed sandboxes: they are gone.
    pub fn of(dossier: Dossier) -> Option<Self> {
        let is_pausing = |lease: &Lease| {
            let (now, end) = (Timestamp::now(), lease.ends_at(State::Running));
            lease.suspends && end.is_some_and(|end| (now - PAUSING..=now).contains(&end))
        };
        let is_paused = match dossier.sandbox.state {
            State::Failed => return None,
            State::Running => dossier.lease.as_ref().is_some_and(is_pausing),
            State::Paused | State::Suspended => true,
        };
        Some(Self { dossier, is_paused })
    }

    pub fn find(app: &App, caller: &Caller, id: &str) -> Result<Self> {
        let dossier = app.runtime.dossier(caller, id)?;
        let failure = dossier.sandbox.failure.clone().unwrap_or_else(|| "it failed".into());
        Ok(Self::of(dossier).ok_or(Error::SandboxLost(failure))?)
    }

    pub fn notes(&self) -> Notes {
        Notes::of(self.dossier.lease.as_ref())
    }

    /// Its lease; or for a sandbox of the native API, one that changes nothing but for its term.
    pub fn lease(&self) -> Lease {
        let new = || Lease { notes: json!(self.notes()), ..Lease::default() };
        self.dossier.lease.clone().unwrap_or_else(new)
    }

    pub fn state(&self) -> &'static str {
        if self.is_paused { "paused" } else { "running" }
    }

    pub fn listed(&self) -> Value {
        let Dossier { sandbox, lease, size, .. } = &self.dossier;
        let is_suspended = sandbox.state == State::Suspended;
        let term_end = lease.as_ref().and_then(|lease| match is_suspended {
            true => Some(lease.rested_at),
            false => lease.ends_at(State::Running),
        });
        let end = term_end.into_iter().chain(sandbox.expires_at).min();
        let retained = lease.as_ref().filter(|_| is_suspended);
        json!({
            "sandboxID": outward(&sandbox.id),
            "templateID": sandbox.template,
            "alias": sandbox.template,
            "clientID": "kindling",
            "envdVersion": ENVD_VERSION,
            "state": self.state(),
            "startedAt": sandbox.created_at,
            "endAt": end.unwrap_or(sandbox.created_at + FAR_OFF),
            "cpuCount": size.vcpus,
            "memoryMB": size.memory_mib,
            "diskSizeMB": size.disk_mib,
            "metadata": sandbox.metadata,
            "pausedRetentionSeconds": lease.as_ref().and_then(|lease| lease.retention_s),
            "expiresAt": retained.and_then(|lease| lease.ends_at(State::Suspended)),
        })
    }

    pub fn detail(&self, app: &App) -> Value {
        let (mut detail, notes) = (self.listed(), self.notes());
        let suspends = self.dossier.lease.as_ref().is_some_and(|lease| lease.suspends);
        detail["envdAccessToken"] =
            app.e2b.tokens.issue(Purpose::Access, &self.dossier.sandbox.id).into();
        detail["domain"] = json!(app.e2b.domain);
        detail["allowInternetAccess"] = json!(notes.internet);
        detail["lifecycle"] = json!({
            "autoResume": notes.resumes,
            "onTimeout": if suspends { "pause" } else { "kill" },
        });
        detail["network"] = json!({
            "allowPublicTraffic": notes.is_public,
            "allowOut": notes.allow_out,
            "denyOut": notes.deny_out,
        });
        if let Some(mask) = notes.host_mask {
            detail["network"]["maskRequestHost"] = mask.into();
        }
        detail
    }
}

/// All that an SDK needs to work in a sandbox.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Handle {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: &'static str,
    envd_access_token: String,
    traffic_access_token: Option<String>,
    domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u8>,
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
}

impl Handle {
    pub fn new(app: &App, Sandbox { id, template, .. }: Sandbox, is_public: bool) -> Self {
        let token = |purpose| app.e2b.tokens.issue(purpose, &id);
        Self {
            sandbox_id: outward(&id),
            template_id: template,
            client_id: "kindling",
            envd_version: ENVD_VERSION,
            envd_access_token: token(Purpose::Access),
            traffic_access_token: (!is_public).then(|| token(Purpose::Traffic)),
            domain: app.e2b.domain.clone(),
            cpu_count: None,
            memory_mb: None,
        }
    }
}
