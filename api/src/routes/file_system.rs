//! The file routes serve both sandboxes and volumes. This tells which a request is for.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use kindling_model::SandboxId;
use kindling_runtime::Caller;
use kindling_runtime::guest::Files;
use utoipa::openapi::RefOr;
use utoipa_axum::router::UtoipaMethodRouter;

use crate::App;
use crate::auth::Who;
use crate::error::{ApiError, Result};
use crate::extract::{Name, parse_id};

const SANDBOX: &str = "/v1/sandboxes/{id}";
const VOLUMES: &str = "/v1/volumes";

pub struct FileSystem {
    caller: Caller,
    of: Holder,
}

enum Holder {
    Sandbox(SandboxId),
    Volume(String),
}

impl<S: Send + Sync> FromRequestParts<S> for FileSystem {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Who(caller) = Who::from_request_parts(parts, state).await?;
        let Name(name) = Name::from_request_parts(parts, state).await?;
        let of = match parts.uri.path().starts_with(VOLUMES) {
            true => Holder::Volume(name),
            false => Holder::Sandbox(parse_id(&name)?),
        };
        Ok(Self { caller, of })
    }
}

impl FileSystem {
    /// Opens it for reading. A sandbox is woken.
    pub async fn open(self, app: &App, user: Option<String>) -> Result<Files> {
        Ok(match self.of {
            Holder::Sandbox(id) => app.runtime.guests.files(&self.caller, id, user).await?,
            Holder::Volume(name) => app.runtime.volumes.files(&self.caller, &name, user).await?,
        })
    }

    /// A volume is saved if `change` succeeds, and otherwise stays as it was.
    pub async fn change<T>(
        self,
        app: &App,
        user: Option<String>,
        change: impl AsyncFnOnce(Files) -> kindling_runtime::Result<T>,
    ) -> Result<T> {
        let Holder::Volume(name) = &self.of else {
            return Ok(change(self.open(app, user).await?).await?);
        };
        let (files, changes) =
            app.runtime.volumes.files_to_change(&self.caller, name, user).await?;
        let result = change(files).await?;
        changes.save().await?;
        Ok(result)
    }
}

/// The same routes, under a volume's path in place of a sandbox's.
pub fn for_volumes<S>(
    (schemas, mut paths, router): UtoipaMethodRouter<S>,
) -> UtoipaMethodRouter<S> {
    for (path, mut item) in std::mem::take(&mut paths.paths) {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten()
        {
            operation.operation_id.iter_mut().for_each(|id| id.push_str("_in_volume"));
            for parameter in operation.parameters.iter_mut().flatten() {
                if let RefOr::T(parameter) = parameter
                    && parameter.name == "id"
                {
                    parameter.name = "name".into();
                }
            }
        }
        paths.paths.insert(path.replace(SANDBOX, &format!("{VOLUMES}/{{name}}")), item);
    }
    (schemas, paths, router)
}
