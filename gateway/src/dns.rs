//! Answers the guest's DNS queries, whichever server they are sent to. No query is forwarded.
//!
//! A name that is not allowed is not looked up. It gets a placeholder address, so that the client
//! still connects and can be told why it is refused.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::audit::Entry;
use crate::guest::Guest;
use crate::names::{self, LookupError, placeholder_address};
use crate::policy::{Host, classify, parse_name};
use crate::socket::Socket;

/// A question takes at most 271 bytes, and what follows it is not read.
const QUERY_BYTES: usize = 512;

const MAX_PENDING: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Queries over the guest's rate limit wait in the socket's buffer. The kernel drops any overflow.
pub async fn serve_datagrams(guest: &Arc<Guest>, socket: UdpSocket) {
    let (socket, mut pending, mut query) = (Arc::new(socket), JoinSet::new(), [0; QUERY_BYTES]);
    loop {
        while pending.try_join_next().is_some() {}
        if pending.len() >= MAX_PENDING {
            pending.join_next().await;
        }
        let received = socket.recv_from(&mut query).await;
        guest.queries.take(1).await;
        let Ok((len, from)) = received else { continue };
        let (guest, socket, query) = (guest.clone(), socket.clone(), query[..len].to_vec());
        pending.spawn(async move {
            if let Some(reply) = answer(&guest, &query).await {
                let _ = socket.send_to(&reply, from).await;
            }
        });
    }
}

pub async fn serve_stream(guest: &Guest, mut stream: Socket) -> io::Result<()> {
    loop {
        let read = async {
            let mut query = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut query).await.map(|_| query)
        };
        let query = timeout(IDLE_TIMEOUT, read).await??;
        guest.queries.take(1).await;
        let reply = answer(guest, &query).await.ok_or(io::ErrorKind::InvalidData)?;
        stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await?;
    }
}

async fn answer(guest: &Guest, query: &[u8]) -> Option<Vec<u8>> {
    let (asked, question) = parse(query)?;
    let outcome = match &question {
        Ok(question) => addresses_for(guest, question).await,
        Err(code) => Err(*code),
    };
    encode(&asked, question.ok(), outcome)
}

/// Returns `None` if the message is not a DNS query. Such a message gets no reply.
fn parse(query: &[u8]) -> Option<(Metadata, Result<Query, ResponseCode>)> {
    let mut decoder = BinDecoder::new(query);
    let header = Header::read(&mut decoder).ok()?;
    let question = match (header.metadata.message_type, header.metadata.op_code) {
        (MessageType::Response, _) => return None,
        (_, OpCode::Query) if header.counts.queries != 1 => Err(ResponseCode::FormErr),
        (_, OpCode::Query) => Query::read(&mut decoder).map_err(|_| ResponseCode::FormErr),
        _ => Err(ResponseCode::NotImp),
    };
    Some((header.metadata, question))
}

/// A DNS label may hold any byte. A label with a dot or an escape is not part of a valid host name.
fn name_in(question: &Query) -> Option<String> {
    let labels = question.name.iter().map(|label| str::from_utf8(label).ok());
    let labels = labels.map(|label| label.filter(|label| !label.contains('.')));
    parse_name(&labels.collect::<Option<Vec<_>>>()?.join("."))
}

async fn addresses_for(guest: &Guest, question: &Query) -> Result<Vec<Ipv4Addr>, ResponseCode> {
    let name = name_in(question).filter(|_| question.query_class == DNSClass::IN);
    let name = name.ok_or(ResponseCode::NXDomain)?;
    // Clients send these along with each A query, and the guest has no IPv6.
    if matches!(question.query_type, RecordType::AAAA | RecordType::HTTPS) {
        return Ok(Vec::new());
    }
    let host = Host::Name(name.clone());
    let verdict = guest.policy().evaluate_lookup(&host);
    guest.record(Entry::new("dns", &host, None), verdict.as_deref()).await;
    if question.query_type != RecordType::A {
        return Ok(Vec::new());
    }
    let found = match verdict {
        Ok(_) if guest.proxy_resolves(&host, 0) => Vec::new(),
        Ok(_) => guest.names.resolve(&name).await.map_err(|error| match error {
            LookupError::Unknown => ResponseCode::NXDomain,
            LookupError::Unanswered => ResponseCode::ServFail,
        })?,
        Err(_) => Vec::new(),
    };
    // Only public IPv4 addresses are returned. Others must stay hidden from the guest, or would not
    // be routed to the gateway.
    let public = found.into_iter().filter_map(|address| match address {
        IpAddr::V4(v4) if classify(address).is_none() => Some(v4),
        _ => None,
    });
    let mut addresses: Vec<_> = public.collect();
    if addresses.is_empty() {
        addresses.push(placeholder_address(&name));
    }
    addresses.iter().for_each(|address| guest.names.record_answer(*address, &name));
    Ok(addresses)
}

fn encode(
    asked: &Metadata,
    question: Option<Query>,
    outcome: Result<Vec<Ipv4Addr>, ResponseCode>,
) -> Option<Vec<u8>> {
    let mut reply = Message::response(asked.id, asked.op_code);
    reply.metadata = Metadata::response_from_request(asked);
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = outcome.as_ref().err().copied().unwrap_or_default();
    if let Some(question) = question {
        let ttl = names::TTL.as_secs() as u32;
        let record =
            |ip: Ipv4Addr| Record::from_rdata(question.name.clone(), ttl, RData::A(ip.into()));
        reply.answers.extend(outcome.into_iter().flatten().map(record));
        reply.queries.push(question);
    }
    reply.to_vec().ok()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// An A query in RFC 1035's wire format.
    fn query(id: u16, labels: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let mut bytes = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
        for label in labels.iter().map(AsRef::as_ref) {
            bytes.extend([label.len() as u8].iter().chain(label));
        }
        [&bytes[..], &[0, 0, 1, 0, 1]].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reply_matches_its_query_and_fits_a_datagram(
            id: u16,
            labels in vec("[a-zA-Z][a-zA-Z0-9_-]{0,61}", 1..=4),
            addresses in vec(any::<Ipv4Addr>(), 0..=8),
        ) {
            let bytes = query(id, &labels);
            let (asked, question) = parse(&bytes).unwrap();
            prop_assert_eq!(name_in(question.as_ref().unwrap()), Some(labels.join(".").to_lowercase()));
            let reply = encode(&asked, question.ok(), Ok(addresses.clone())).unwrap();
            prop_assert!(reply.len() <= 512 && reply[..2] == bytes[..2]);
            prop_assert_eq!(&reply[12..bytes.len()], &bytes[12..]);
            let answers = Message::from_vec(&reply).unwrap().answers;
            let found: Vec<_> = answers.iter().filter_map(|record| record.data.ip_addr()).collect();
            prop_assert_eq!(found, addresses);
            prop_assert!(parse(&reply).is_none());
        }

        #[test]
        fn a_label_cannot_pass_for_several(odd in "[a-z]{1,5}[. \\\\\0/@é][a-z]{0,5}") {
            let question = parse(&query(1, &[&odd, "test"])).unwrap().1.unwrap();
            prop_assert_eq!(name_in(&question), None);
        }

        #[test]
        fn a_damaged_query_is_answered_or_dropped(
            damage in vec((0..30usize, any::<u8>()), 0..6),
            len in 0..=30usize,
        ) {
            let mut bytes = query(7, &["www", "site", "com"]);
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Some((asked, question)) = parse(&bytes[..len]) {
                let name = question.as_ref().ok().and_then(name_in);
                prop_assert!(name.is_none_or(|name| parse_name(&name) == Some(name)));
                let outcome = question.as_ref().map(|_| Vec::new()).map_err(|code| *code);
                let reply = encode(&asked, question.ok(), outcome).unwrap();
                prop_assert!(reply[..2] == bytes[..2] && reply[2] & 0x80 != 0);
            }
        }
    }
}
