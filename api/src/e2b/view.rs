//! A sandbox as E2B shows it.

use std::time::Duration;

use jiff::Timestamp;
use kindling_model::{Pairs, Sandbox, SandboxId, State, e2b_variables};
use kindling_runtime::journal::RunTimeout;
use kindling_runtime::lifecycle::SandboxDetails;
use kindling_runtime::{Caller, Error};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::Purpose;
use crate::App;
use crate::error::Result;

/// The SDKs enable features by this version.
pub const ENVD_VERSION: &str = "0.6.4";

/// The end time reported for a sandbox with no timeout, since the SDKs require one.
const FAR_FUTURE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// For this long after its timeout a sandbox counts as paused already. If it is still running then,
/// the suspend has failed.
const PAUSE_GRACE: Duration = Duration::from_secs(60);

/// E2B's own settings for a sandbox, which are stored with its timeout.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct E2bSettings {
    /// Whether a request to the sandbox resumes it.
    pub resumes: bool,
    /// Whether its ports can be reached without a token.
    pub is_public: bool,
    pub host_mask: Option<String>,
    /// This field and the next two are stored as the client sent them.
    pub internet: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
}

impl E2bSettings {
    pub fn of(timeout: Option<&RunTimeout>) -> Self {
        match timeout {
            Some(timeout) => Self::deserialize(&timeout.notes).unwrap_or_default(),
            None => Self { resumes: true, ..Self::default() },
        }
    }
}

pub struct View {
    pub details: SandboxDetails,
    /// Paused in E2B's sense. A sandbox that the host suspended does not count, and wakes on use.
    pub is_paused: bool,
}

impl View {
    /// Returns `None` for a failed sandbox, since E2B has no such state.
    pub fn of(details: SandboxDetails) -> Option<Self> {
        let is_pausing = |timeout: &RunTimeout| {
            let now = Timestamp::now();
            timeout.suspends && (now - PAUSE_GRACE..=now).contains(&timeout.deadline())
        };
        let (state, timeout) = (details.sandbox.state, details.run_timeout.as_ref());
        let is_paused = match state {
            State::Failed => return None,
            State::Running => timeout.is_some_and(is_pausing),
            State::Paused => true,
            State::Suspended => !timeout.is_some_and(|it| it.counts_while_suspended(state)),
        };
        Some(Self { details, is_paused })
    }

    pub fn find(app: &App, caller: &Caller, id: SandboxId) -> Result<Self> {
        let details = app.runtime.lifecycle.sandboxes.details(caller, id)?;
        let failure = details.sandbox.failure.clone().unwrap_or_else(|| "it failed".into());
        Ok(Self::of(details).ok_or(Error::SandboxLost(failure))?)
    }

    pub fn e2b_settings(&self) -> E2bSettings {
        E2bSettings::of(self.details.run_timeout.as_ref())
    }

    /// The sandbox's timeout. A sandbox of the native API gets one that leaves its other behaviour
    /// unchanged.
    pub fn timeout(&self) -> RunTimeout {
        let new = || RunTimeout { notes: json!(self.e2b_settings()), ..RunTimeout::default() };
        self.details.run_timeout.clone().unwrap_or_else(new)
    }

    /// Whether a request to it may wake it. One that would boot needs a connect.
    pub fn resumes(&self) -> bool {
        self.e2b_settings().resumes
            && !self.details.run_timeout.as_ref().is_some_and(|it| it.boots_at_next_wake)
    }

    /// The sandbox's own variables, after those that E2B sets.
    pub fn variables(self) -> Pairs {
        e2b_variables(self.details.id, &self.details.sandbox.template)
            .into_iter()
            .chain(self.details.env)
            .collect()
    }

    pub fn state(&self) -> &'static str {
        if self.is_paused { "paused" } else { "running" }
    }

    pub fn listed(&self) -> Value {
        let SandboxDetails { sandbox, run_timeout: timeout, size, volumes, .. } = &self.details;
        let is_suspended = self.is_paused && sandbox.state == State::Suspended;
        let timeout_end =
            timeout.as_ref().map(|it| if is_suspended { it.stopped_at() } else { it.deadline() });
        let end = timeout_end.into_iter().chain(sandbox.expires_at).min();
        let retained = timeout.as_ref().filter(|_| is_suspended);
        let mounts: Vec<_> =
            volumes.iter().map(|it| json!({"name": it.name, "path": it.path})).collect();
        json!({
            "sandboxID": self.details.id.e2b_form(),
            "templateID": sandbox.template,
            "alias": sandbox.template,
            "clientID": "kindling",
            "envdVersion": ENVD_VERSION,
            "state": self.state(),
            "startedAt": sandbox.created_at,
            "endAt": end.unwrap_or(sandbox.created_at + FAR_FUTURE),
            "cpuCount": size.vcpus,
            "memoryMB": size.memory_mib,
            "diskSizeMB": size.disk_mib,
            "metadata": sandbox.metadata,
            "volumeMounts": mounts,
            "pausedRetentionSeconds": timeout.as_ref().and_then(|timeout| timeout.retention_s),
            "expiresAt": retained.and_then(|timeout| timeout.due_at(State::Suspended)),
        })
    }

    pub fn detail(&self, app: &App) -> Value {
        let (mut detail, notes) = (self.listed(), self.e2b_settings());
        let suspends = self.details.run_timeout.as_ref().is_some_and(|timeout| timeout.suspends);
        detail["envdAccessToken"] = app.e2b.tokens.issue(Purpose::Access, self.details.id).into();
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
        for rule in app.runtime.secrets.header_rules(self.details.id) {
            let of_host = &mut detail["network"]["rules"][rule.host];
            if of_host.is_null() {
                *of_host = json!([{}]);
            }
            of_host[0]["transform"]["headers"][rule.header] = rule.text.into();
        }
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
    pub fn new(app: &App, Sandbox { id, template, .. }: Sandbox, is_public: bool) -> Result<Self> {
        let id: SandboxId = id.parse()?;
        let token = |purpose| app.e2b.tokens.issue(purpose, id);
        Ok(Self {
            sandbox_id: id.e2b_form(),
            template_id: template,
            client_id: "kindling",
            envd_version: ENVD_VERSION,
            envd_access_token: token(Purpose::Access),
            traffic_access_token: (!is_public).then(|| token(Purpose::Traffic)),
            domain: app.e2b.domain.clone(),
            cpu_count: None,
            memory_mb: None,
        })
    }
}
