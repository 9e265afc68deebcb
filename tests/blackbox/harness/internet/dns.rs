//! The mock's UDP ports. Each datagram is logged, and a DNS query is answered.

use super::Log;

/// A DNS answer record of type A, with a pointer to the question's name.
const ANSWER: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 203, 0, 113, 30];

pub async fn serve(socket: std::net::UdpSocket, log: Log) {
    socket.set_nonblocking(true).unwrap();
    let (socket, mut packet) = (tokio::net::UdpSocket::from_std(socket).unwrap(), [0; 1500]);
    while let Ok((len, from)) = socket.recv_from(&mut packet).await {
        let Some((name, end)) = question(&packet[..len]) else {
            log.add(format!("datagram {:?}", &packet[..len]));
            continue;
        };
        log.add(format!("lookup {name}"));
        let is_known = name.ends_with(".wild.test");
        let count = u8::from(is_known && packet[end - 3] == 1);
        let flags = [0x81, if is_known { 0x80 } else { 0x83 }, 0, 1, 0, count, 0, 0, 0, 0];
        let reply = [&packet[..2], &flags, &packet[12..end], &ANSWER[..16 * usize::from(count)]];
        socket.send_to(&reply.concat(), from).await.unwrap();
    }
}

/// Returns the queried name, and the offset at which the question ends.
fn question(packet: &[u8]) -> Option<(String, usize)> {
    let (mut labels, mut at) = (Vec::new(), 12);
    while let len @ 1.. = usize::from(*packet.get(at)?) {
        labels.push(String::from_utf8_lossy(packet.get(at + 1..=at + len)?));
        at += len + 1;
    }
    (at + 5 <= packet.len()).then(|| (labels.join("."), at + 5))
}
