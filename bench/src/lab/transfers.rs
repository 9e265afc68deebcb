//! Moving a large file into a sandbox and out again, and what that costs the daemon in memory.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kindling_client::model::{CreateSandbox, RunCommand};
use kindling_client::{Client, Place};
use kindling_wire::bare_channel::MIB;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::baseline::Baseline;
use super::daemon::Setup;
use super::{Lab, process};
use crate::report::Report;

const BARE_TIMEOUT: Duration = Duration::from_secs(600);

/// Prints the seconds that the guest takes to write the file, and to read it, with no channel.
const TIME_THE_DISK: &str = "import os, sys, time
piece, began = os.urandom(1 << 16), time.perf_counter()
with open('/tmp/large', 'wb', buffering=0) as file:
    for _ in range(16 * int(sys.argv[1])): file.write(piece)
written = time.perf_counter()
with open('/tmp/large', 'rb', buffering=0) as file:
    while file.read(1 << 16): pass
print(written - began, time.perf_counter() - written)
os.remove('/tmp/large')";

pub async fn run(lab: &Lab<'_>, baseline: &Baseline, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("Files".into());
    let daemon = lab.start(Setup::default()).await?;
    let id = daemon.client.create(&CreateSandbox::default()).await?.id;
    let (place, mib) = (Place::new(&id, "/tmp/large"), lab.scale(256, 16));
    let (before, mut up, mut down) = (process::resident_mib(daemon.pid()), Vec::new(), Vec::new());
    let ((_bare_vm, mut channel), mut bare) = (baseline.bare_channel().await?, [vec![], vec![]]);
    let mut in_guest = [vec![], vec![]];
    // This also waits for the guest's boot.
    timeout(BARE_TIMEOUT, bare_rates(&mut channel, 8)).await??;
    for _ in 0..lab.scale(3, 1) {
        let rates = timeout(BARE_TIMEOUT, bare_rates(&mut channel, mib.min(255) as u8)).await??;
        bare.iter_mut().zip(rates).for_each(|(all, rate)| all.push(rate));
        let command = RunCommand::argv(["python3", "-c", TIME_THE_DISK, &mib.to_string()]);
        let printed = daemon.client.exec(&id, &command).await?.stdout;
        for (all, seconds) in in_guest.iter_mut().zip(printed.split_whitespace()) {
            all.push(mib as f64 / seconds.parse::<f64>()?);
        }
        let began = Instant::now();
        upload(&daemon.client, place, mib).await?;
        up.push(mib as f64 / began.elapsed().as_secs_f64());
        let (began, mut len) = (Instant::now(), 0);
        let mut reply = daemon.client.read_file(place).await?;
        while let Some(piece) = reply.piece().await? {
            len += piece.len();
        }
        down.push(mib as f64 / began.elapsed().as_secs_f64());
        ensure!(len == mib * MIB, "the download has {len} bytes");
    }
    report.add_value("bare_upload_mib_per_s", &bare[0]);
    report.add_value("bare_download_mib_per_s", &bare[1]);
    report.add_value("guest_write_mib_per_s", &in_guest[0]);
    report.add_value("guest_read_mib_per_s", &in_guest[1]);
    report.add_value("upload_mib_per_s", &up);
    report.add_value("download_mib_per_s", &down);
    report.add_value("transfer_growth_mib", &[process::peak_mib(daemon.pid()) - before]);
    report.method.push(format!("Files: {mib} MiB of random bytes each way."));
    lab.stop(daemon);
    Ok(())
}

/// MiB a second into the guest, and out of it.
async fn bare_rates(channel: &mut UnixStream, mib: u8) -> Result<[f64; 2]> {
    let (mut buffer, began) = (vec![1; MIB], Instant::now());
    channel.write_u8(mib).await?;
    for _ in 0..mib {
        channel.write_all(&buffer).await?;
    }
    channel.read_u8().await?;
    let (sending, began) = (began.elapsed(), Instant::now());
    channel.write_u8(0).await?;
    for _ in 0..mib {
        channel.read_exact(&mut buffer).await?;
    }
    Ok([sending, began.elapsed()].map(|time| f64::from(mib) / time.as_secs_f64()))
}

async fn upload(client: &Client, place: Place<'_>, mib: usize) -> Result<()> {
    let (sender, pieces) = tokio::sync::mpsc::channel(2);
    let piece: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(MIB).collect();
    let send = async move {
        for _ in 0..mib {
            let _ = sender.send(Ok(piece.clone())).await;
        }
    };
    Ok(tokio::join!(send, client.write_file(place, None, pieces)).1.map(drop)?)
}
