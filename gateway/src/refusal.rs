//! Why a connection or request was refused, with messages for the guest and the audit log.

use std::fmt::Display;
use std::sync::Arc;

use hyper::StatusCode;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// The status to reply with, if the guest uses HTTP.
    pub status: StatusCode,
    pub reason: String,
    pub rule: Option<Arc<str>>,
    pub remedy: Option<Remedy>,
    pub retry_after_s: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Remedy {
    /// Add this rule.
    Allow(String),
    RemoveRule,
    AskOperator,
}

impl Refusal {
    pub fn forbidden(reason: impl Into<String>) -> Self {
        let (status, reason) = (StatusCode::FORBIDDEN, reason.into());
        Self { status, reason, rule: None, remedy: None, retry_after_s: None }
    }

    pub fn unlisted(what: impl Display, rule: impl Display) -> Self {
        let remedy = Some(Remedy::Allow(rule.to_string()));
        Self { remedy, ..Self::forbidden(format!("no rule allows {what}")) }
    }

    pub fn denied(what: impl Display, rule: Arc<str>) -> Self {
        let refusal = Self::forbidden(format!("the rule \"{rule}\" denies {what}"));
        Self { rule: Some(rule), remedy: Some(Remedy::RemoveRule), ..refusal }
    }

    pub fn barred(what: impl Display, kind: &str) -> Self {
        Self {
            remedy: Some(Remedy::AskOperator),
            ..Self::forbidden(format!("{what} is at {kind}"))
        }
    }

    pub fn above_ceiling(what: impl Display) -> Self {
        Self::forbidden(format!(
            "the tenant's ceiling, which the operator sets, does not allow {what}"
        ))
    }

    pub fn limit(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::TOO_MANY_REQUESTS, ..Self::forbidden(reason) }
    }

    /// The destination is allowed, but cannot be reached.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, ..Self::forbidden(reason) }
    }

    /// The reason, with the rule to add. A connection that is not HTTP is only reset, so the audit
    /// record is the only place where its user can learn the fix.
    pub fn for_audit(&self) -> String {
        match &self.remedy {
            Some(Remedy::Allow(rule)) => format!("{}; add \"{rule}\" to allow it", self.reason),
            _ => self.reason.clone(),
        }
    }

    pub fn explain(&self, sandbox: &str) -> String {
        let route = format!("(PUT /v1/sandboxes/{sandbox}/network, or `kindling network set`)");
        let remedy = match &self.remedy {
            Some(Remedy::Allow(rule)) => {
                format!("To allow it, add \"{rule}\" to `allow` in the sandbox's policy {route}.\n")
            }
            Some(Remedy::RemoveRule) => {
                format!("To allow it, remove that from `deny` in the sandbox's policy {route}.\n")
            }
            Some(Remedy::AskOperator) => {
                "Only the host's operator can allow it, through `gateway.open`.\n".into()
            }
            None => String::new(),
        };
        format!("Kindling's gateway stopped this request: {}.\n{remedy}", self.reason)
    }
}
