//! Secrets and the audit log, as far as a caller may see them.

use kindling_gateway::{AuditFilter, Scope, Secret, Vault};
use kindling_model::{self as model, AuditRecord, List, PutSecret};

use crate::{Caller, Error, Result, Runtime};

impl Runtime {
    pub async fn put_secret(&self, caller: &Caller, name: &str, put: PutSecret) -> Result<()> {
        let (scope, tenant) = self.scope(caller, put.scope.as_deref())?;
        let most = self.config().limits.secrets;
        if let Some(tenant) = tenant.as_deref().filter(|_| !self.vault().has(&scope, Some(name)))
            && self.vault().list(Some(tenant)).len() >= most
        {
            let message =
                format!("the tenant {tenant} has {most} secrets, which is limits.secrets");
            return Err(Error::Limit(message));
        }
        let most = self.config().limits.entries;
        if matches!(scope, Scope::Sandbox(_))
            && !self.vault().has(&scope, Some(name))
            && self.vault().count(&scope) >= most
        {
            return Err(Error::Limit(format!(
                "{scope} has {most} secrets, which is limits.entries"
            )));
        }
        let secret = Secret::new(name, scope.clone(), tenant, put).map_err(Error::Invalid)?;
        self.vault().put(secret).await?;
        // Its sandbox may have been deleted meanwhile.
        self.drop_if_orphaned(scope).await
    }

    pub async fn delete_secret(
        &self,
        caller: &Caller,
        name: &str,
        scope: Option<&str>,
    ) -> Result<()> {
        let (scope, _) = self.scope(caller, scope)?;
        let missing = Error::NotFound(format!("there is no secret {name:?} in the scope {scope}"));
        self.vault().delete(scope, Some(name.into())).await?.then_some(()).ok_or(missing)
    }

    pub fn secrets(&self, caller: &Caller) -> Vec<model::Secret> {
        self.vault().list(caller.horizon()).iter().map(|secret| secret.about.clone()).collect()
    }

    pub async fn audit(
        &self,
        caller: &Caller,
        mut filter: AuditFilter,
    ) -> Result<List<AuditRecord>> {
        if filter.tenant.as_ref().is_some_and(|tenant| !caller.sees(tenant)) {
            return Ok(Vec::new().into());
        }
        filter.tenant = caller.horizon().map(Into::into).or(filter.tenant);
        Ok(self.workshop.gateway.audit().list(filter).await?)
    }

    /// Refuses a name that stands for nothing, which would otherwise show only as a server's 401.
    pub(crate) fn check_secrets(&self, caller: &Caller, names: &[String]) -> Result<()> {
        let scopes = || [Scope::Tenant(caller.tenant().into()), Scope::Installation];
        let exists = |name: &str| scopes().iter().any(|scope| self.vault().has(scope, Some(name)));
        match names.iter().find(|name| !exists(name)) {
            Some(name) => Err(Error::NotFound(format!("there is no secret {name:?}"))),
            None => Ok(()),
        }
    }

    /// A sandbox's secrets go with it.
    pub(crate) async fn drop_if_orphaned(&self, scope: Scope) -> Result<()> {
        if matches!(&scope, Scope::Sandbox(id) if !self.directory.contains_key(id)) {
            self.vault().delete(scope, None).await?;
        }
        Ok(())
    }

    pub(crate) fn vault(&self) -> &Vault {
        self.workshop.gateway.vault()
    }

    /// Returns the scope, and the tenant whose it is.
    fn scope(&self, caller: &Caller, text: Option<&str>) -> Result<(Scope, Option<String>)> {
        let scope = match text {
            None | Some("tenant") => Scope::Tenant(caller.tenant().into()),
            Some(text) => text.parse().map_err(Error::Invalid)?,
        };
        let tenant = match &scope {
            Scope::Sandbox(id) => Some(self.sandbox(caller, id)?.tenant),
            Scope::Tenant(name) if caller.sees(name) && self.tenants.has(name) => {
                Some(name.clone())
            }
            Scope::Tenant(name) => {
                return Err(Error::NotFound(format!("there is no tenant {name:?}")));
            }
            Scope::Installation if caller.is_admin() => None,
            Scope::Installation => return Err(Error::admin_only("the installation's secrets")),
        };
        Ok((scope, tenant))
    }
}
