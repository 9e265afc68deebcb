//! The logins that Docker has stored for registries.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use kindling_client::model::{RegistryAuth, SecretValue};
use kindling_image::{Reference, text_of};

pub fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// What `docker login` stored for the image's registry, in its file or with a helper.
pub fn find(reference: &Reference) -> Result<Option<RegistryAuth>> {
    let home = || std::env::home_dir().unwrap_or_default().join(".docker");
    let path =
        std::env::var_os("DOCKER_CONFIG").map_or_else(home, PathBuf::from).join("config.json");
    let Some(bytes) = read_if_there(&path)? else { return Ok(None) };
    let text = text_of(&bytes).with_context(|| format!("cannot use {}", path.display()))?;
    let (hidden, none) = (|text| Some(SecretValue(text)), RegistryAuth::default());
    match docker_credential::get_credential_from_reader(text.as_bytes(), &reference.login()) {
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(Some(RegistryAuth { identity_token: hidden(token), ..none }))
        }
        Ok(DockerCredential::UsernamePassword(name, password)) => {
            Ok(Some(RegistryAuth { username: Some(name), password: hidden(password), ..none }))
        }
        // A helper fails when it has nothing for the registry.
        Err(Failure::NoCredentialConfigured | Failure::HelperFailure { .. }) => Ok(None),
        Err(Failure::ConfigReadError) if text.trim().is_empty() => Ok(None),
        Err(Failure::ConfigReadError) => {
            bail!("{} is not JSON, as Docker writes it", path.display())
        }
        Err(error) => {
            eprintln!("kindling: pulling without credentials: {error}");
            Ok(None)
        }
    }
}
