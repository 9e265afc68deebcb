//! A folder or an S3 bucket, as a set of named objects.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use kindling_keys::{Connector, hide};
use kindling_snapfs::entries;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use url::Url;

use crate::Fault;

/// An object is at most a few MiB, so a request that takes longer has found the bucket too slow.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const RETRIES: usize = 3;
const RETRY_TIME: Duration = Duration::from_secs(5);

const CREDENTIALS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

/// Runs all requests. It starts with the first, so a host that has no artifacts lacks its threads.
static REQUESTS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    let builder = builder.worker_threads(4).max_blocking_threads(32).thread_name("bucket");
    // The first request may come from a thread of low priority, and guests wait for later ones.
    let builder = builder.on_thread_start(|| _ = rustix::process::setpriority_process(None, 0));
    builder.enable_all().build().expect("a runtime starts")
});

/// AWS's usual environment variables.
pub type Variables = BTreeMap<String, String>;

/// `s3://bucket/prefix` or `file:///path`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Location(Url);

impl Location {
    pub fn of_folder(path: &std::path::Path) -> Result<Self> {
        Url::from_file_path(path)
            .map(Self)
            .map_err(|()| anyhow!("{} is not absolute", path.display()))
    }

    pub fn join(&self, name: &str) -> Self {
        let mut url = self.0.clone();
        url.path_segments_mut().expect("it has a path").pop_if_empty().push(name);
        Self(url)
    }
}

impl FromStr for Location {
    type Err = anyhow::Error;

    /// No error quotes the text, which may hold a credential by mistake.
    fn from_str(text: &str) -> Result<Self> {
        let is_known = |url: &Url| match url.scheme() {
            "s3" => {
                url.has_host() && url.port().is_none() && Path::from_url_path(url.path()).is_ok()
            }
            _ => text.starts_with("file:///"),
        };
        let mut url = text
            .parse()
            .ok()
            .filter(is_known)
            .context("the URL must be s3://BUCKET/PREFIX or file:///PATH")?;
        let has_extras = !url.username().is_empty()
            || url.password().or(url.query()).or(url.fragment()).is_some();
        ensure!(
            !has_extras,
            "the URL must have no login or query; credentials come from AWS_* variables"
        );
        url.path_segments_mut().expect("it has a path").pop_if_empty();
        Ok(Self(url))
    }
}

impl TryFrom<String> for Location {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Location> for String {
    fn from(location: Location) -> Self {
        location.0.into()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Totals since the bucket was opened.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub uploaded_bytes: u64,
    pub downloaded_bytes: u64,
    pub deleted_objects: u64,
    pub failed_requests: u64,
}

pub struct Bucket {
    pub location: Location,
    store: Arc<dyn ObjectStore>,
    root: Path,
    credentials: Vec<String>,
    uploaded_bytes: AtomicU64,
    downloaded_bytes: AtomicU64,
    deleted_objects: AtomicU64,
    failed_requests: AtomicU64,
}

impl Bucket {
    /// The variables of this process.
    pub fn own_variables() -> Variables {
        let all = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        all.filter(|(name, _)| name.starts_with("AWS_")).collect()
    }

    /// Sends no request, and creates nothing.
    pub fn open(location: Location, variables: &Variables) -> Result<Self> {
        let credentials: Vec<_> = CREDENTIALS
            .iter()
            .filter_map(|it| variables.get(*it))
            .map(|it| it.trim().to_owned())
            .collect();
        let store: Arc<dyn ObjectStore> = match location.0.host_str() {
            None => Arc::new(LocalFileSystem::new().with_fsync(true)),
            Some(name) => Arc::new(s3(name, variables)?.build().map_err(|error| {
                let why = hide(&error.to_string(), credentials.iter().map(String::as_str));
                anyhow!("the AWS_* variables are not valid: {why}")
            })?),
        };
        let root = Path::from_url_path(location.0.path())?;
        let [uploaded_bytes, downloaded_bytes, deleted_objects, failed_requests] =
            Default::default();
        Ok(Self {
            location,
            store,
            root,
            credentials,
            uploaded_bytes,
            downloaded_bytes,
            deleted_objects,
            failed_requests,
        })
    }

    /// For a folder: makes it, readable only by this user, and removes the files that a killed
    /// writer left. Nothing may be writing to it.
    pub(crate) fn prepare_folder(&self) -> Result<()> {
        fn remove_drafts(folder: &std::path::Path) {
            for path in entries(folder) {
                if path.is_dir() {
                    remove_drafts(&path);
                } else if path
                    .file_name()
                    .is_some_and(|name| name.as_encoded_bytes().contains(&b'#'))
                {
                    let _ = fs::remove_file(path);
                }
            }
        }
        if let (None, Ok(folder)) = (self.location.0.host(), self.location.0.to_file_path()) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            made.with_context(|| format!("cannot make {}", folder.display()))?;
            remove_drafts(&folder);
        }
        Ok(())
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (store, path, len) = (self.store.clone(), self.path(name), bytes.len());
        self.run("write to", async move { store.put(&path, bytes.into()).await })?;
        self.uploaded_bytes.fetch_add(len as u64, Relaxed);
        Ok(())
    }

    /// `None` if the object does not exist. One that is longer than `max_bytes` reads as empty.
    pub fn get(&self, name: &str, max_bytes: u64) -> Result<Option<Bytes>> {
        let (store, path) = (self.store.clone(), self.path(name));
        let bytes = self.run("read from", async move {
            match store.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(found) if found.meta.size > max_bytes => Ok(Some(Bytes::new())),
                found => found?.bytes().await.map(Some),
            }
        })?;
        self.downloaded_bytes.fetch_add(bytes.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        Ok(bytes)
    }

    /// Calls `select` with each object's name, and returns what it has given.
    pub(crate) fn list<T: Send + 'static>(
        &self,
        select: impl Fn(&str) -> Option<T> + Send + 'static,
    ) -> Result<Vec<T>> {
        let (store, root) = (self.store.clone(), self.root.clone());
        self.run("list", async move {
            let (mut objects, mut selected) = (store.list(Some(&root)), Vec::new());
            while let Some(object) = objects.try_next().await? {
                let name = object.location.as_ref().strip_prefix(root.as_ref()).unwrap_or_default();
                selected.extend(select(name.trim_start_matches('/')));
            }
            Ok(selected)
        })
    }

    pub(crate) fn delete(&self, names: impl Iterator<Item = String>) -> Result<()> {
        let (store, paths): (_, Vec<_>) =
            (self.store.clone(), names.map(|it| self.path(&it)).collect());
        let count = paths.len() as u64;
        self.run("delete from", async move {
            let mut outcomes = store.delete_stream(stream::iter(paths).map(Ok).boxed());
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        })?;
        self.deleted_objects.fetch_add(count, Relaxed);
        Ok(())
    }

    /// Fails unless the bucket exists and can be listed.
    pub fn check(&self) -> Result<()> {
        let (store, root) = (self.store.clone(), self.root.clone());
        self.run("list", async move { store.list_with_delimiter(Some(&root)).await.map(drop) })
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            uploaded_bytes: self.uploaded_bytes.load(Relaxed),
            downloaded_bytes: self.downloaded_bytes.load(Relaxed),
            deleted_objects: self.deleted_objects.load(Relaxed),
            failed_requests: self.failed_requests.load(Relaxed),
        }
    }

    fn path(&self, name: &str) -> Path {
        self.root.parts().chain(name.split('/').map(Into::into)).collect()
    }

    fn run<T: Send + 'static>(
        &self,
        verb: &str,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::sync_channel(1);
        REQUESTS.spawn(async move { drop(sender.send(request.await)) });
        let why = match outcome.recv() {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => hide(&cause(&error), self.credentials.iter().map(String::as_str)),
            Err(_) => "the request could not be made".into(),
        };
        self.failed_requests.fetch_add(1, Relaxed);
        bail!(Fault::Unavailable(format!("cannot {verb} the bucket {}: {why}", self.location)))
    }
}

fn s3(bucket: &str, variables: &Variables) -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new();
    for (name, value) in variables {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            ensure!(!value.trim().contains(char::is_control), "{name} holds a control character");
            builder = builder.with_config(key, value.trim());
        }
    }
    let retry =
        RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_TIME, ..Default::default() };
    let connector = Connector::new(REQUEST_TIMEOUT)?;
    Ok(builder.with_bucket_name(bucket).with_retry(retry).with_http_connector(connector))
}

/// Of an S3 error's body only the code is kept, as the rest can quote the signed request.
fn cause(error: &(dyn Error + 'static)) -> String {
    let text =
        std::iter::successors(Some(error), |it| (*it).source()).last().unwrap_or(error).to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    format!("{}{}", text.split('<').next().unwrap_or_default(), code.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_wrong_url_is_refused_without_being_quoted() {
        for text in [
            "s3://id:secret@b/p",
            "s3://b/p?secret",
            "secret/x",
            "file://secret/x",
            "https://secret",
            "s3:secret",
        ] {
            assert!(
                !text.parse::<Location>().unwrap_err().to_string().contains("secret"),
                "{text}"
            );
        }
    }

    #[test]
    fn an_s3_error_keeps_only_its_code() {
        let body =
            "403: <?xml?><Error><Code>SignatureDoesNotMatch</Code><StringToSign>x</StringToSign>";
        assert_eq!(cause(&std::io::Error::other(body)), "403: SignatureDoesNotMatch");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_location_is_read_back_and_joined(text in "(s3://b|file://)(/[a-z %é.]{1,4}){0,2}/?") {
            if let Ok(location) = text.parse::<Location>() {
                prop_assert!(location.join("x").to_string().ends_with("/x"));
                prop_assert_eq!(location.to_string().parse::<Location>().unwrap().join("x"), location.join("x"));
            }
        }
    }
}
