//! Debian's PostgreSQL, with a cluster of the test's own, on the loopback address.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::engines::free_address;
use crate::harness::program::{outcome, printed};
use crate::harness::{eventually, host};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    server: Option<Child>,
    pub port: u16,
    folder: TempDir,
    log: PathBuf,
}

fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is installed");
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    Command::new(folders.filter(|it| it.join("postgres").exists()).max().unwrap().join(name))
}

impl Postgres {
    pub const PASSWORD: &str = "the-databases-password";

    /// On a copy of `data`, or else on a new cluster.
    pub async fn start(log: &Path, data: Option<PathBuf>) -> Self {
        let folder = TempDir::with_prefix("postgres-").unwrap();
        chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        let port = free_address().rsplit(':').next().unwrap().parse().unwrap();
        let mut this = Self { server: None, port, folder, log: log.into() };
        match data {
            Some(data) => super::seed::copy(data, this.data()),
            None => this.make_cluster(),
        }
        this.start_again().await;
        this
    }

    fn make_cluster(&self) {
        let password = self.folder.path().join("password");
        fs::write(&password, Self::PASSWORD).unwrap();
        chown(password, Some(NOBODY), None).unwrap();
        let options = "--username test --pwfile password --no-sync --no-locale --encoding UTF8";
        printed(self.as_nobody("initdb").args(options.split(' ')));
        fs::write(self.data().join("pg_hba.conf"), "host all all all scram-sha-256").unwrap();
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn as_nobody(&self, name: &str) -> Command {
        let mut command = program(name);
        command.uid(NOBODY).gid(NOBODY).current_dir(self.folder.path()).args(["-D", "data"]);
        command
    }

    pub async fn start_again(&mut self) {
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        let mut command = self.as_nobody("postgres");
        command.args(["-h", "127.0.0.1", "-p", &self.port.to_string(), "-k", ""]);
        command.args(["-c", "log_timezone=UTC", "-c", "log_checkpoints=off"]);
        self.server = Some(command.stderr(log).spawn().unwrap());
        eventually(0, async || {
            assert_eq!(self.server.as_mut().unwrap().try_wait().unwrap(), None, "it ended");
            outcome(&mut self.psql("SELECT 1")).0
        })
        .await;
    }

    /// Ends it with no checkpoint, so that its next start has to recover.
    pub fn crash(&mut self) {
        self.stop(Signal::QUIT);
    }

    pub fn stop(&mut self, signal: Signal) {
        if let Some(mut server) = self.server.take() {
            if let Ok(None) = server.try_wait() {
                host::signal(server.id(), signal);
            }
            let _ = server.wait();
        }
    }

    pub fn url(&self) -> String {
        format!("postgres://test:{}@127.0.0.1:{}/postgres", Self::PASSWORD, self.port)
    }

    /// A line for each row, with `|` between the columns.
    pub fn query(&self, sql: &str) -> String {
        printed(&mut self.psql(sql))
    }

    /// All that it stores, as text.
    pub fn dump(&self) -> String {
        printed(program("pg_dump").arg(self.url()))
    }

    fn psql(&self, sql: &str) -> Command {
        let mut command = program("psql");
        command.args(["--no-psqlrc", "--no-align", "--tuples-only", "--command", sql, &self.url()]);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}
