//! MinIO, Vault and moto, each started by the test that needs it, on the loopback address.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::TryStreamExt;
use kindling_client::Client;
use kindling_client::model::{KmsKey, SecretValue, SetCustomerKey, VaultKey};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::program::Running;
use super::{Daemon, eventually, host, setting};

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn engine(name: &str) -> Command {
    let mut command = Command::new(PathBuf::from(setting("KINDLING_TEST_ENGINES")).join(name));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

async fn await_health(server: &mut Running, address: &str, path: &str) {
    let client = Client::keyless(&format!("http://{address}")).unwrap();
    eventually(Some(200), async || {
        assert_eq!(server.0.try_wait().unwrap(), None, "the server ended");
        client.send("GET", path, &[], "").await.ok().map(|reply| reply.status)
    })
    .await;
}

/// Has one bucket, called `test`.
pub struct Minio {
    server: Option<Running>,
    address: String,
    data: TempDir,
}

impl Minio {
    pub const PASSWORD: &str = "the-buckets-password";
    pub const SETTING: &str = "artifacts.url = 's3://test/artifacts'";

    pub async fn start() -> Self {
        Self::start_on_copy(None).await
    }

    /// `original` is what [`Self::data`] was for another server.
    pub async fn start_on_copy(original: Option<PathBuf>) -> Self {
        let state = PathBuf::from(setting("KINDLING_STATE_DIR"));
        let data = TempDir::with_prefix_in("bucket-", state.parent().unwrap()).unwrap();
        match original {
            Some(original) => super::fleet::seed::copy(original, &data),
            None => std::fs::create_dir(data.path().join("test")).unwrap(),
        }
        let mut this = Self { server: None, address: free_address(), data };
        this.start_again().await;
        this
    }

    pub async fn start_again(&mut self) {
        let mut command = engine("minio");
        command.args(["server", "--address", &self.address, "--certs-dir"]);
        command.args([self.data.path().join(".certs"), self.data.path().into()]);
        command.envs([("MINIO_ROOT_USER", "test"), ("MINIO_ROOT_PASSWORD", Self::PASSWORD)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "1")]);
        let server = self.server.insert(Running(command.spawn().unwrap()));
        await_health(server, &self.address, "/minio/health/cluster").await;
    }

    pub fn data(&self) -> PathBuf {
        self.data.path().into()
    }

    pub fn port(&self) -> u16 {
        self.address.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        host::signal(self.server.as_ref().unwrap().0.id(), signal);
    }

    pub fn kill(&mut self) {
        self.server = None;
    }

    pub fn variables(&self) -> [(&'static str, String); 5] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ACCESS_KEY_ID", "test".into()),
            ("AWS_SECRET_ACCESS_KEY", Self::PASSWORD.into()),
        ]
    }

    /// Gives a stopped daemon the credentials, and has it write its log to [`Daemon::log`].
    pub fn connect(&self, mut daemon: Daemon) -> Daemon {
        let log = daemon.log().to_str().unwrap().to_owned();
        daemon.wrapper.extend(self.variables().map(|(name, value)| format!("{name}={value}")));
        daemon
            .wrapper
            .extend(["bash", "-c", r#"exec "$@" 2> >(tee -a "$0" >&2)"#, &log].map(Into::into));
        daemon
    }

    pub async fn daemon(&self, settings: &str) -> Daemon {
        let mut daemon = self.connect(Daemon::stopped());
        daemon.serve(settings).await;
        daemon
    }

    /// The names of all objects, sorted.
    pub async fn names(&self) -> Vec<String> {
        let all = self.bucket().list(None).map_ok(|object| object.location.to_string());
        let mut names: Vec<_> = all.try_collect().await.unwrap();
        names.sort();
        names
    }

    pub async fn get(&self, name: &str) -> Option<Vec<u8>> {
        match self.bucket().get(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => None,
            found => Some(found.unwrap().bytes().await.unwrap().into()),
        }
    }

    pub async fn replace(&self, name: &str, bytes: Option<Vec<u8>>) {
        match bytes {
            Some(bytes) => drop(self.bucket().put(&name.into(), bytes.into()).await.unwrap()),
            None => self.bucket().delete(&name.into()).await.unwrap(),
        }
    }

    fn bucket(&self) -> AmazonS3 {
        let connector = kindling_keys::Connector::new(Duration::from_secs(120)).unwrap();
        let builder =
            AmazonS3Builder::new().with_bucket_name("test").with_http_connector(connector);
        let set = |builder: AmazonS3Builder, (name, value): (&str, String)| {
            builder.with_config(name.to_lowercase().parse().unwrap(), value)
        };
        self.variables().into_iter().fold(builder, set).build().unwrap()
    }
}

impl Daemon {
    pub fn log(&self) -> PathBuf {
        self.state().join("log")
    }
}

/// Has the transit engine, with a key called `acme` that can be deleted and put back.
pub struct Vault {
    _server: Running,
    address: String,
    unseal_key: String,
}

impl Vault {
    pub const TOKEN: &str = "the-vaults-token";

    pub async fn start() -> Self {
        let (address, output) = (free_address(), tempfile::NamedTempFile::new().unwrap());
        let mut command = engine("vault");
        command.args(["server", "-dev", "-dev-no-store-token", "-dev-root-token-id", Self::TOKEN]);
        command.args(["-dev-listen-address", &address]).stdout(output.reopen().unwrap());
        let mut server = Running(command.spawn().unwrap());
        await_health(&mut server, &address, "/v1/sys/health").await;
        let said = || std::fs::read_to_string(output.path()).unwrap();
        eventually(true, async || said().contains("Root Token")).await;
        let unseal_key =
            said().lines().find_map(|it| it.strip_prefix("Unseal Key: ")).unwrap().into();
        let this = Self { _server: server, address, unseal_key };
        this.call("POST sys/mounts/transit", json!({"type": "transit"})).await;
        this.call("POST transit/keys/acme", json!({"derived": true})).await;
        let allowed =
            json!({"deletion_allowed": true, "exportable": true, "allow_plaintext_backup": true});
        this.call("POST transit/keys/acme/config", allowed).await;
        this
    }

    /// `route` is a method and a path.
    pub async fn call(&self, route: &str, body: Value) -> Value {
        let (client, (method, path)) =
            (Client::keyless(&self.url()).unwrap(), route.split_once(' ').unwrap());
        let (path, token) = (format!("/v1/{path}"), [("x-vault-token", Self::TOKEN)]);
        let reply = client.send(method, &path, &token, body.to_string()).await.unwrap();
        let (status, body) = (reply.status, reply.json::<Value>().await.unwrap_or_default());
        assert!(status < 300, "{route}: {status} {body}");
        body
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn key(&self, lease_s: u32) -> SetCustomerKey {
        let vault = VaultKey {
            url: self.url(),
            mount: None,
            key: "acme".into(),
            token: SecretValue(Self::TOKEN.into()),
        };
        SetCustomerKey { vault: Some(vault), lease_s: Some(lease_s), ..Default::default() }
    }

    /// Returns what [`Self::give_back`] needs.
    pub async fn delete_key(&self) -> Value {
        let copy = self.call("GET transit/backup/acme", json!({})).await["data"].take();
        self.call("DELETE transit/keys/acme", json!({})).await;
        copy
    }

    pub async fn give_back(&self, copy: Value) {
        self.call("POST transit/restore/acme", copy).await;
    }

    pub async fn unseal(&self) {
        self.call("POST sys/unseal", json!({"key": self.unseal_key})).await;
    }
}

/// moto's imitation of AWS KMS. The real service cannot be reached from a test.
pub struct Kms {
    _server: Running,
    address: String,
}

impl Kms {
    pub async fn start() -> Self {
        let address = free_address();
        let port = address.rsplit(':').next().unwrap();
        let mut server = Running(
            engine("moto/bin/moto_server").args(["-H", "127.0.0.1", "-p", port]).spawn().unwrap(),
        );
        await_health(&mut server, &address, "/moto-api/").await;
        Self { _server: server, address }
    }

    pub async fn call(&self, action: &str, body: Value) -> Value {
        let client = Client::keyless(&format!("http://{}", self.address)).unwrap();
        let scope =
            "AWS4-HMAC-SHA256 Credential=test/20300101/us-east-1/kms/aws4_request, Signature=0";
        let target = format!("TrentService.{action}");
        let headers = [
            ("x-amz-target", &*target),
            ("authorization", scope),
            ("content-type", "application/x-amz-json-1.1"),
        ];
        let reply = client.send("POST", "/", &headers, body.to_string()).await.unwrap();
        assert_eq!(reply.status, 200, "{action}");
        reply.json().await.unwrap_or_default()
    }

    /// moto goes on decrypting with a key that is only disabled.
    pub async fn forget_all_keys(&self) {
        let client = Client::keyless(&format!("http://{}", self.address)).unwrap();
        assert_eq!(client.send("POST", "/moto-api/reset", &[], "").await.unwrap().status, 200);
    }

    pub fn key(&self, key_id: &str, lease_s: u32) -> SetCustomerKey {
        let key = KmsKey {
            key_id: key_id.into(),
            region: Some("us-east-1".into()),
            endpoint: Some(format!("http://{}", self.address)),
            access_key_id: Some(SecretValue("test".into())),
            secret_access_key: Some(SecretValue("the-accounts-secret".into())),
            session_token: None,
        };
        SetCustomerKey { aws_kms: Some(key), lease_s: Some(lease_s), ..Default::default() }
    }
}
