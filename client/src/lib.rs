//! The API's types, which the server uses too, and a typed client for them.

#![forbid(unsafe_code)]

mod client;
mod http;
mod lifecycle;
mod operation;
mod sse;
mod storage;
pub mod tls;
mod workspace;

pub use client::{Client, Pieces};
pub use http::Reply;
pub use kindling_model::api as model;
pub use sse::{Changes, Events, LifeEvents};
pub use workspace::Place;

use crate::model::Problem;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .problem.message)]
    Refused { status: u16, problem: Problem },
    #[error("{}", .0.message)]
    SandboxLost(Problem),
    #[error("{0}")]
    Settings(String),
    #[error("cannot reach {address}: {cause}; is `kindling serve` running there?")]
    Connect { address: String, cause: std::io::Error },
    #[error("no TLS connection to {address}: {cause}; SSL_CERT_FILE can name the CA to trust")]
    Tls { address: String, cause: std::io::Error },
    #[error("the connection to the server broke")]
    Http(#[from] hyper::Error),
    #[error("the server's reply is not understood: {0}")]
    Reply(String),
}

pub type Result<T> = std::result::Result<T, Error>;
