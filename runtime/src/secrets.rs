//! Secrets, as far as a caller may see them.

use std::sync::Arc;

use kindling_gateway::{Gateway, RotationError, Scope, Secret};
use kindling_model::{self as model, PutSecret, SecretValue, TenantName};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::lifecycle::Directory;
use crate::microvms::MicroVms;
use crate::tenants::{Caller, Tenants};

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
            self.check_room(&scope, tenant.as_ref())?;
        }
        let tenant = tenant.map(|name| name.to_string());
        let secret = Secret::new(name, scope.clone(), tenant, put).map_err(Error::Invalid)?;
        self.gateway.vault().put(secret).await?;
        // Its sandbox may have been deleted meanwhile.
        self.delete_if_orphaned(scope).await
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
        let (scope, _) = self.scope(caller, scope)?;
        let existed = self.gateway.vault().delete(scope.clone(), Some(name.into())).await?;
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

    fn check_room(&self, scope: &Scope, tenant: Option<&TenantName>) -> Result<()> {
        let (vault, limits) = (self.gateway.vault(), &self.config.limits);
        let message = match tenant {
            Some(tenant) if vault.list(Some(tenant.as_str())).len() >= limits.secrets => {
                format!(
                    "the tenant {tenant} has {} secrets, which is limits.secrets",
                    limits.secrets
                )
            }
            _ if matches!(scope, Scope::Sandbox(_)) && vault.count(scope) >= limits.entries => {
                format!("{scope} has {} secrets, which is limits.entries", limits.entries)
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
