//! Reads a TLS ClientHello, which may be split across several records and reads.

use rustls::server::Acceptor;

use crate::policy::parse_name;

/// The size limit. A ClientHello with post-quantum keys takes about 2 KiB.
const MAX_BYTES: usize = 32 * 1024;

#[derive(Debug, PartialEq)]
pub struct Hello {
    /// The server's name (SNI).
    pub name: Option<String>,
    /// The protocols on offer (ALPN).
    pub protocols: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its TLS hello is malformed, or older than TLS 1.2")]
pub struct Malformed;

#[derive(Default)]
pub struct HelloReader {
    acceptor: Acceptor,
    fed: usize,
}

impl HelloReader {
    /// `bytes` is everything received so far. Returns `None` if the ClientHello is incomplete.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Option<Hello>, Malformed> {
        while self.fed < bytes.len() {
            self.fed += self.acceptor.read_tls(&mut &bytes[self.fed..]).map_err(|_| Malformed)?;
            if let Some(accepted) = self.acceptor.accept().map_err(|_| Malformed)? {
                let hello = accepted.client_hello();
                let name = hello.server_name().map(|name| parse_name(name).ok_or(Malformed));
                let protocols = hello.alpn().into_iter().flatten().map(Into::into).collect();
                return Ok(Some(Hello { name: name.transpose()?, protocols }));
            }
        }
        if self.fed < MAX_BYTES { Ok(None) } else { Err(Malformed) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use rustls::crypto::aws_lc_rs::default_provider;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    /// A real client's hello, cut into records of `record_len`.
    fn hello(name: &str, has_sni: bool, record_len: usize) -> Vec<u8> {
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config =
            builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        (config.enable_sni, config.alpn_protocols) = (has_sni, vec![b"h2".into()]);
        let name = name.to_owned().try_into().unwrap();
        let mut whole = Vec::new();
        ClientConnection::new(Arc::new(config), name).unwrap().write_tls(&mut whole).unwrap();
        let record =
            |piece: &[u8]| [&whole[..3], &(piece.len() as u16).to_be_bytes(), piece].concat();
        whole[5..].chunks(record_len).flat_map(record).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_hello_is_read_across_any_records_and_pieces(
            name in "([a-zA-Z][a-z0-9]{0,20}\\.){1,4}test",
            has_sni: bool,
            record_len in 1..400usize,
            step in 1..100usize,
        ) {
            let (bytes, mut reader) = (hello(&name, has_sni, record_len), HelloReader::default());
            for len in (0..bytes.len()).step_by(step) {
                prop_assert_eq!(reader.read(&bytes[..len]), Ok(None));
            }
            let (name, protocols) = (has_sni.then(|| name.to_lowercase()), vec![b"h2".into()]);
            prop_assert_eq!(reader.read(&bytes), Ok(Some(Hello { name, protocols })));
        }

        #[test]
        fn a_damaged_hello_gives_no_name_that_it_does_not_hold(
            damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut bytes = hello("site.test", true, 9999);
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            if let Ok(Some(Hello { name: Some(name), .. })) = HelloReader::default().read(&bytes) {
                prop_assert!(String::from_utf8_lossy(&bytes).to_lowercase().contains(&name));
            }
        }
    }

    #[test]
    fn an_endless_hello_is_cut_off() {
        let mut bytes = b"\x16\x03\x01\x00\x04\x01\x00\xff\x00".to_vec();
        bytes.extend(b"\x16\x03\x01\x00\x01\x00".repeat(MAX_BYTES / 6));
        assert_eq!(HelloReader::default().read(&bytes), Err(Malformed));
    }
}
