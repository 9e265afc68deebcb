//! Appends a trusted certificate to a Java key store: JKS, or PKCS #12 as JDKs since 18 ship.
//! The entries that are there are not decoded, and stay as they are.

use sha1::{Digest, Sha1};
use yasna::models::ObjectIdentifier;
use yasna::{BERReader, DERWriter, DERWriterSeq, Tag};

const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const JKS_VERSION: u32 = 2;
const JKS_TRUSTED_ENTRY: u32 = 2;

/// The password of every JDK's `cacerts`, and the text that JKS adds to it.
const JKS_PASSWORD: &str = "changeit";
const JKS_SALT: &[u8] = b"Mighty Aphrodite";

const PKCS7_DATA: &[u64] = &[1, 2, 840, 113549, 1, 7, 1];
const CERTIFICATE_BAG: &[u64] = &[1, 2, 840, 113549, 1, 12, 10, 1, 3];
const X509_CERTIFICATE: &[u64] = &[1, 2, 840, 113549, 1, 9, 22, 1];
const FRIENDLY_NAME: &[u64] = &[1, 2, 840, 113549, 1, 9, 20];

/// Java trusts only the certificates that have this attribute.
const TRUSTED_KEY_USAGE: &[u64] = &[2, 16, 840, 1, 113894, 746875, 1, 1];
const ANY_KEY_USAGE: &[u64] = &[2, 5, 29, 37, 0];

/// `certificate` is in DER. Returns nothing if the store is in neither format.
pub fn with_certificate(store: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    // The alias is unique to this CA, since a disk built under another CA has an entry too.
    let alias = format!("kindling-{}", hex::encode(&Sha1::digest(certificate)[..4]));
    match store.starts_with(&JKS_MAGIC) {
        true => append_to_jks(store, certificate, &alias),
        false => append_to_pkcs12(store, certificate, &alias),
    }
}

fn append_to_jks(store: &[u8], certificate: &[u8], alias: &str) -> Option<Vec<u8>> {
    let (body, digest) = store.split_last_chunk::<20>()?;
    let (version, rest) = body.get(JKS_MAGIC.len()..)?.split_first_chunk()?;
    let (count, entries) = rest.split_first_chunk()?;
    // If the store has another password, `keytool` would report the result as tampered with.
    if u32::from_be_bytes(*version) != JKS_VERSION || jks_digest(body) != *digest {
        return None;
    }
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let created_at_ms = 0u64;
    let body = [
        &JKS_MAGIC[..],
        version,
        &u32::from_be_bytes(*count).checked_add(1)?.to_be_bytes(),
        entries,
        &JKS_TRUSTED_ENTRY.to_be_bytes(),
        &text(alias),
        &created_at_ms.to_be_bytes(),
        &text("X.509"),
        &(certificate.len() as u32).to_be_bytes(),
        certificate,
    ]
    .concat();
    Some([&body[..], &jks_digest(&body)].concat())
}

fn jks_digest(body: &[u8]) -> [u8; 20] {
    let password: Vec<u8> = JKS_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    Sha1::new_with_prefix(password).chain_update(JKS_SALT).chain_update(body).finalize().into()
}

/// RFC 7292 has the layout. Any MAC is dropped, and Java opens a store without one.
fn append_to_pkcs12(store: &[u8], certificate: &[u8], alias: &str) -> Option<Vec<u8>> {
    let (version, contents) = yasna::parse_ber(store, |reader| {
        reader.read_sequence(|fields| {
            let found = (fields.next().read_u8()?, read_data(fields.next())?);
            fields.read_optional(|mac| mac.read_der()).map(|_| found)
        })
    })
    .ok()?;
    let mut parts =
        yasna::parse_ber(&contents, |reader| reader.collect_sequence_of(|part| part.read_der()))
            .ok()?;
    let bags = sequence(|bags| write_bag(bags.next(), certificate, alias));
    parts.push(yasna::construct_der(|writer| write_bytes(writer, PKCS7_DATA, &bags)));
    let contents = sequence(|list| parts.iter().for_each(|part| list.next().write_der(part)));
    Some(sequence(|fields| {
        fields.next().write_u8(version);
        write_bytes(fields.next(), PKCS7_DATA, &contents);
    }))
}

fn sequence(write: impl FnOnce(&mut DERWriterSeq)) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_sequence(write))
}

fn read_data(reader: BERReader) -> yasna::ASN1Result<Vec<u8>> {
    reader.read_sequence(|fields| {
        fields.next().read_oid()?;
        fields.next().read_tagged(Tag::context(0), |value| value.read_bytes())
    })
}

fn write_bytes(writer: DERWriter, kind: &[u64], bytes: &[u8]) {
    writer.write_sequence(|fields| {
        write_oid(fields.next(), kind);
        fields.next().write_tagged(Tag::context(0), |value| value.write_bytes(bytes));
    });
}

fn write_bag(writer: DERWriter, certificate: &[u8], alias: &str) {
    writer.write_sequence(|fields| {
        write_oid(fields.next(), CERTIFICATE_BAG);
        let value = |value: DERWriter| write_bytes(value, X509_CERTIFICATE, certificate);
        fields.next().write_tagged(Tag::context(0), value);
        fields.next().write_set_of(|set| {
            write_attribute(set.next(), FRIENDLY_NAME, |value| value.write_bmp_string(alias));
            write_attribute(set.next(), TRUSTED_KEY_USAGE, |value| write_oid(value, ANY_KEY_USAGE));
        });
    });
}

fn write_attribute(writer: DERWriter, kind: &[u64], value: impl FnOnce(DERWriter)) {
    writer.write_sequence(|fields| {
        write_oid(fields.next(), kind);
        fields.next().write_set_of(|values| value(values.next()));
    });
}

fn write_oid(writer: DERWriter, oid: &[u64]) {
    writer.write_oid(&ObjectIdentifier::from_slice(oid));
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn empty_stores() -> [Vec<u8>; 2] {
        let jks = [JKS_MAGIC, JKS_VERSION.to_be_bytes(), [0; 4]].concat();
        let pkcs12 = sequence(|fields| {
            fields.next().write_u8(3);
            write_bytes(fields.next(), PKCS7_DATA, &sequence(|_| {}));
        });
        [[&jks[..], &jks_digest(&jks)].concat(), pkcs12]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// A panic here would end PID 1. The black-box tests have a real JDK read the results.
        #[test]
        fn a_store_keeps_its_entries_and_a_damaged_one_is_survived(
            first in vec(any::<u8>(), 8..300), at: usize, byte: u8,
        ) {
            for empty in empty_stores() {
                let mut store = with_certificate(&empty, &first).unwrap();
                let both = with_certificate(&store, b"the second").unwrap();
                for wanted in [&first[..], b"the second"] {
                    prop_assert!(memchr::memmem::find(&both, wanted).is_some());
                }
                let at = at % store.len();
                prop_assert_eq!(with_certificate(&store[..at], b"x"), None);
                store[at] = byte;
                with_certificate(&store, b"x");
            }
        }
    }
}
