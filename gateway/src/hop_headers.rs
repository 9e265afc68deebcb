//! The headers that apply to one connection, and that a proxy does not pass on.

use hyper::header::{self, HeaderName};

/// Hop-by-hop headers, which describe one connection rather than the message.
pub const HOP_HEADERS: [HeaderName; 7] = [
    header::CONNECTION,
    header::PROXY_AUTHORIZATION,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];
