//! Secrets, as far as a caller may see them.

use sha2::{Digest, Sha256};
use std::sync::Arc;

use kindling_gateway::{Gateway, RotationError, Scope, Secret};
use kindling_model::{self as model, PutSecret, SandboxId, SecretValue, TenantName};

use crate::config::{Config, Limits};
use crate::error::{Error, Result, require};
use crate::lifecycle::Directory;
use crate::microvms::MicroVms;
use crate::tenants::{Caller, Tenants};

const RULE_PREFIX: &str = "e2b-rule-";

/// A header that the gateway sets in a sandbox's HTTPS requests to a host.
pub struct HeaderRule {
    pub host: String,
    pub header: String,
    /// In it, `${e2b.secrets.NAME}` stands for a stored value.
    pub text: String,
}

impl HeaderRule {
    /// It depends only on the host and the header, so a change to other rules leaves this one in force.
    /// The gateway takes the first match by name, so wildcards sort last, and the longest of them first.
    fn name(&self) -> String {
        let rank = if self.host.starts_with('*') { 999 - self.host.len().min(998) } else { 0 };
        let digest = Sha256::digest(format!("{} {}", self.host, self.header.to_lowercase()));
        format!("{RULE_PREFIX}{rank:03}-{}", hex::encode(&digest[..8]))
    }

    fn to_secret(&self, scope: &Scope, tenant: &TenantName) -> Result<Secret> {
        let Self { host, header, text } = self;
        let put = PutSecret {
            value: SecretValue(text.clone()),
            hosts: vec![host.clone()],
            header: Some(header.clone()),
            ..PutSecret::default()
        };
        let explain = |why| Error::Invalid(format!("the rule for {header:?} on {host:?}: {why}"));
        Secret::header_rule(&self.name(), scope.clone(), tenant.to_string(), put).map_err(explain)
    }
}

pub struct Secrets {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) directory: Arc<Directory<MicroVms>>,
    pub(crate) tenants: Arc<Tenants>,
    pub(crate) config: Arc<Config>,
    /// A node has the secrets of the other nodes' sandboxes too.
    pub(crate) is_in_fleet: bool,
}

impl Secrets {
    /// Replaces every field of a secret that has the same scope and name.
    pub async fn put(&self, caller: &Caller, name: &str, put: PutSecret) -> Result<()> {
        let (scope, tenant) = self.scope(caller, put.scope.as_deref())?;
        self.check_key(tenant.as_ref())?;
        if !self.gateway.vault().has(&scope, Some(name)) {
            self.check_room(&scope, tenant.as_ref(), 1)?;
        }
        let tenant = tenant.map(|name| name.to_string());
        let secret = Secret::new(name, scope.clone(), tenant, put).map_err(Error::Invalid)?;
        self.gateway.vault().put(secret).await?;
        // Its sandbox may have been deleted meanwhile.
        self.delete_if_orphaned(scope).await
    }

    /// Stores a tenant's value that has no hosts, and is sent only through header rules.
    pub async fn put_value(&self, caller: &Caller, name: &str, value: SecretValue) -> Result<()> {
        let (scope, tenant) = self.scope(caller, None)?;
        caller.check_key()?;
        match self.gateway.vault().get(&scope, name) {
            Some(old) if !old.is_stored_value() => {
                return Err(Error::Conflict(format!("{name} is a secret of Kindling's own API")));
            }
            Some(_) => {}
            None => self.check_room(&scope, tenant.as_ref(), 1)?,
        }
        let secret = Secret::stored_value(name, caller.tenant().to_string(), value)
            .map_err(Error::Invalid)?;
        Ok(self.gateway.vault().put(secret).await?)
    }

    /// The name of the tenant's note that is deleted with this secret.
    pub fn note_name(name: &str) -> String {
        format!("secret {name}")
    }

    /// What [`Self::put_value`] has stored, by name.
    pub fn values(&self, caller: &Caller) -> Vec<model::Secret> {
        let all = self.gateway.vault().list(Some(caller.tenant().as_str()));
        all.iter().filter(|it| it.is_stored_value()).map(|it| it.about.clone()).collect()
    }

    /// Refuses rules that [`Self::set_header_rules`] would refuse for any sandbox.
    pub fn check_header_rules(&self, caller: &Caller, rules: &[HeaderRule]) -> Result<()> {
        let most = self.config.limits.entries;
        require(rules.len() <= most, || {
            format!("the rules set over {most} headers, which is limits.entries")
        })?;
        let scope = Scope::Tenant(caller.tenant().to_string());
        rules.iter().try_for_each(|rule| rule.to_secret(&scope, caller.tenant()).map(drop))
    }

    /// Fails if this many rules, in place of those that the sandbox has, would be over a limit.
    pub fn check_room_for_rules(&self, caller: &Caller, id: SandboxId, count: usize) -> Result<()> {
        let (entry, scope) = (self.directory.find(caller, id)?, Scope::Sandbox(id.to_string()));
        match count.saturating_sub(self.header_rules_of(&scope).len()) {
            0 => Ok(()),
            more => self.check_room(&scope, Some(entry.owner.tenant()), more),
        }
    }

    /// Replaces a sandbox's header rules, which are secrets in its own scope.
    pub async fn set_header_rules(
        &self,
        caller: &Caller,
        id: SandboxId,
        rules: &[HeaderRule],
    ) -> Result<()> {
        let (owner, scope, vault) = (
            self.directory.find(caller, id)?.owner.clone(),
            Scope::Sandbox(id.to_string()),
            self.gateway.vault(),
        );
        self.check_room_for_rules(caller, id, rules.len())?;
        let mut stale: Vec<_> =
            self.header_rules_of(&scope).iter().map(|it| it.about.name.clone()).collect();
        for rule in rules {
            owner.check_key()?;
            let secret = rule.to_secret(&scope, owner.tenant())?;
            stale.retain(|name| *name != secret.about.name);
            vault.put(secret).await?;
        }
        for name in stale {
            vault.delete(scope.clone(), Some(name)).await?;
        }
        self.delete_if_orphaned(scope).await
    }

    pub fn header_rules(&self, id: SandboxId) -> Vec<HeaderRule> {
        let describe = |it: &Arc<Secret>| HeaderRule {
            host: it.about.hosts.concat(),
            header: it.about.header.clone(),
            text: it.rule_text().into(),
        };
        self.header_rules_of(&Scope::Sandbox(id.to_string())).iter().map(describe).collect()
    }

    fn header_rules_of(&self, scope: &Scope) -> Vec<Arc<Secret>> {
        self.gateway.vault().in_scope(scope).into_iter().filter(|it| it.is_header_rule()).collect()
    }

    /// Changes only the value.
    pub async fn rotate(
        &self,
        caller: &Caller,
        name: &str,
        scope: Option<&str>,
        value: SecretValue,
    ) -> Result<()> {
        let (scope, tenant) = self.scope(caller, scope)?;
        self.check_key(tenant.as_ref())?;
        let rotated = self.gateway.vault().rotate(scope.clone(), name.into(), value).await?;
        rotated.map_err(|error| match error {
            RotationError::NoSuchSecret => not_found(name, &scope),
            RotationError::InvalidValue(message) => Error::Invalid(message),
        })
    }

    pub async fn delete(&self, caller: &Caller, name: &str, scope: Option<&str>) -> Result<()> {
        let (scope, tenant) = self.scope(caller, scope)?;
        let existed = self.gateway.vault().delete(scope.clone(), Some(name.into())).await?;
        if let (Scope::Tenant(_), Some(tenant)) = (&scope, tenant) {
            self.tenants.notes.delete(&tenant, &Self::note_name(name)).await?;
        }
        if existed { Ok(()) } else { Err(not_found(name, &scope)) }
    }

    pub fn list(&self, caller: &Caller) -> Vec<model::Secret> {
        let all = self.gateway.vault().list(caller.visible_tenant().map(TenantName::as_str));
        all.iter().map(|secret| secret.about.clone()).collect()
    }

    /// Deletes the secrets of sandboxes that no longer exist.
    pub(crate) async fn delete_orphans(&self) -> Result<()> {
        for scope in self.gateway.vault().scopes() {
            self.delete_if_orphaned(scope).await?;
        }
        Ok(())
    }

    async fn delete_if_orphaned(&self, scope: Scope) -> Result<()> {
        if let Scope::Sandbox(id) = &scope
            && !self.is_in_fleet
            && !id.parse().is_ok_and(|id| self.directory.contains(id))
        {
            self.gateway.vault().delete(scope, None).await?;
        }
        Ok(())
    }

    fn check_key(&self, tenant: Option<&TenantName>) -> Result<()> {
        tenant.map_or(Ok(()), |name| self.tenants.owner(name).check_key())
    }

    fn check_room(&self, scope: &Scope, tenant: Option<&TenantName>, more: usize) -> Result<()> {
        let (vault, Limits { secrets, entries, .. }) = (self.gateway.vault(), &self.config.limits);
        let message = match tenant {
            Some(tenant) if vault.list(Some(tenant.as_str())).len() + more > *secrets => {
                format!(
                    "the tenant {tenant} would have over {secrets} secrets, which is limits.secrets"
                )
            }
            _ if matches!(scope, Scope::Sandbox(_)) && vault.count(scope) + more > *entries => {
                format!("{scope} would have over {entries} secrets, which is limits.entries")
            }
            _ => return Ok(()),
        };
        Err(Error::Limit(message))
    }

    /// Returns the scope, and the tenant that it belongs to.
    fn scope(&self, caller: &Caller, text: Option<&str>) -> Result<(Scope, Option<TenantName>)> {
        let scope = match text {
            None | Some("tenant") => Scope::Tenant(caller.tenant().to_string()),
            Some(text) => text.parse().map_err(Error::Invalid)?,
        };
        let tenant = match &scope {
            Scope::Sandbox(id) => {
                Some(self.directory.find(caller, id.parse()?)?.owner.tenant().clone())
            }
            Scope::Tenant(text) => {
                let is_known = |name: &_| caller.sees(name) && self.tenants.find(name).is_some();
                let missing = || Error::NotFound(format!("there is no tenant {text:?}"));
                Some(text.parse().ok().filter(is_known).ok_or_else(missing)?)
            }
            Scope::Installation if caller.is_admin() => None,
            Scope::Installation => return Err(Error::admin_only("the installation's secrets")),
        };
        Ok((scope, tenant))
    }
}

fn not_found(name: &str, scope: &Scope) -> Error {
    Error::NotFound(format!("there is no secret {name:?} in the scope {scope}"))
}
