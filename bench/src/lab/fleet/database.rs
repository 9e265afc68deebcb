//! The PostgreSQL server that the lab has been given, and the databases that it makes there.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio_postgres::{Client, NoTls};
use url::Url;

use crate::lab::process;

#[derive(Clone)]
pub struct Postgres {
    url: Url,
    password: Option<String>,
}

pub struct Database {
    pub sql: Client,
    server: Postgres,
}

impl Postgres {
    /// The URL may not have the password, since a report shows its command line.
    pub fn new(url: &str, password: Option<String>) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|it| it.scheme().starts_with("postgres"));
        let url = url.filter(Url::has_host).context("it must be like postgres://USER@HOST/NAME")?;
        let has_password = url.query_pairs().any(|(name, _)| name == "password");
        ensure!(url.password().is_none() && !has_password, "put the password in PGPASSWORD");
        Ok(Self { url, password })
    }

    pub async fn describe(&self) -> Result<String> {
        let sql = "SELECT format('PostgreSQL %s, with ', current_setting('server_version')) ||
            string_agg(format('%s = %s', name, current_setting(name)), ', ') || '.'
            FROM unnest('{fsync,synchronous_commit,shared_buffers,max_connections}'::text[]) name";
        Ok(self.connect().await?.query_one(sql, &[]).await?.get(0))
    }

    /// Replaces any that an interrupted run has left.
    pub(super) async fn create_database(&self, name: &str) -> Result<Database> {
        self.drop_database(name).await?;
        self.connect().await?.batch_execute(&format!("CREATE DATABASE {name}")).await?;
        let mut server = self.clone();
        server.url.set_path(name);
        Ok(Database { sql: server.connect().await?, server })
    }

    pub(super) async fn drop_database(&self, name: &str) -> Result<()> {
        let sql = format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)");
        Ok(self.connect().await?.batch_execute(&sql).await?)
    }

    fn url_with_password(&self) -> String {
        let mut url = self.url.clone();
        let _ =
            url.set_password(self.password.as_ref().map(|it| it.replace('%', "%25")).as_deref());
        url.into()
    }

    async fn connect(&self) -> Result<Client> {
        let connected = tokio_postgres::connect(&self.url_with_password(), NoTls).await;
        let (client, connection) = connected.context("cannot connect to PostgreSQL")?;
        tokio::spawn(connection);
        Ok(client)
    }
}

impl Database {
    pub fn url(&self) -> String {
        self.server.url_with_password()
    }

    /// For a command line. PostgreSQL's tools read PGPASSWORD themselves.
    pub fn url_without_password(&self) -> &str {
        self.server.url.as_str()
    }

    pub async fn number(&self, query: &str) -> Result<i64> {
        Ok(self.sql.query_one(query, &[]).await?.try_get(0)?)
    }

    /// The CPU time of all of the server's processes, if it runs on this host.
    pub async fn cpu_time(&self) -> Result<Option<Duration>> {
        let backend = self.number("SELECT pg_backend_pid()::bigint").await? as u32;
        let is_here = process::name(backend).is_some_and(|name| name == "postgres");
        Ok(process::parent(backend).filter(|_| is_here).map(process::cpu_time_with_children))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_taken_only_beside_the_url() {
        let password = "p@ss/%41 w";
        let server = Postgres::new("postgres://me@host/db", Some(password.into())).unwrap();
        let config: tokio_postgres::Config = server.url_with_password().parse().unwrap();
        assert_eq!(config.get_password(), Some(password.as_bytes()));
        for url in ["", "mysql://host", "postgres://me:pw@host", "postgres://host?password=pw"] {
            assert!(Postgres::new(url, None).is_err(), "{url}");
        }
    }
}
