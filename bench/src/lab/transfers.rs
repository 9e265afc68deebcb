//! Moving a large file into a sandbox and out again, and what that costs the daemon in memory.

use std::time::Instant;

use anyhow::{Result, ensure};
use kindling_client::model::CreateSandbox;
use kindling_client::{Client, Place};

use super::daemon::Setup;
use super::{Lab, process};
use crate::report::Report;

const MIB: usize = 1 << 20;

pub async fn run(lab: &Lab<'_>, report: &mut Report) -> Result<()> {
    (lab.plan.progress)("Files".into());
    let daemon = lab.start(Setup::default()).await?;
    let id = daemon.client.create(&CreateSandbox::default()).await?.id;
    let (place, mib) = (Place::new(&id, "/tmp/large"), lab.scale(256, 16));
    let (before, mut up, mut down) = (process::resident_mib(daemon.pid()), Vec::new(), Vec::new());
    for _ in 0..lab.scale(3, 1) {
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
    report.add_value("upload_mib_per_s", &up);
    report.add_value("download_mib_per_s", &down);
    report.add_value("transfer_growth_mib", &[process::peak_mib(daemon.pid()) - before]);
    report.method.push(format!("Files: {mib} MiB of random bytes each way."));
    lab.stop(daemon);
    Ok(())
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
