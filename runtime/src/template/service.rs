//! A template's server, as its manifest describes it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub start: Option<String>,
    pub ready: Option<String>,
    pub ready_timeout_s: u32,
}
