//! Metered usage, against what the test has timed itself.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kindling_client::Client;
use kindling_client::model::{Fork, MeteredUsage, RunCommand, Wake};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::program::printed;
use crate::harness::{BARE, Daemon, assert_refused};
use crate::tenants::tenant;

const USE_THE_CPU: &str = "python3 -c 'import time\nwhile time.process_time() < 1.5: pass'";

pub async fn usage(client: &Client, parameters: &[(&str, &str)]) -> Vec<MeteredUsage> {
    let parameters: Vec<_> =
        parameters.iter().map(|&(name, text)| (name.into(), text.into())).collect();
    client.metered_usage(&parameters).await.unwrap()
}

/// Each sandbox's running time, from one reply to the next.
#[derive(Default)]
struct Stopwatch(BTreeMap<String, (Duration, Option<Instant>)>);

impl Stopwatch {
    fn start(&mut self, id: &str) {
        self.0.entry(id.into()).or_default().1 = Some(Instant::now());
    }

    fn stop(&mut self, id: &str) {
        let (total, since) = self.0.get_mut(id).unwrap();
        *total += since.take().unwrap().elapsed();
    }
}

#[tokio::test]
async fn totals_survive_a_wake_a_kill_and_a_delete_and_are_grouped() {
    let mut daemon = Daemon::start(BARE).await;
    let (acme, key) = tenant(&daemon, "acme").await;
    let formula = "=1+1,\"x\"";
    let spec = |job: &str| {
        serde_json::from_value(json!({"metadata": {"job": job, "team": formula}})).unwrap()
    };
    let began = Instant::now();
    let id = acme.create_with(&spec("long")).await.unwrap().id;
    daemon.sh(&id, USE_THE_CPU).await;
    daemon.suspend(&id).await.unwrap();
    let (ran_at_most, cut) = (began.elapsed(), Timestamp::now().to_string());
    let [early] = &usage(&acme, &[("to", &cut)]).await[..] else { panic!() };
    assert!(
        early.cpu_s > 0.5 && early.running_s > 1.5 && early.running_s < ran_at_most.as_secs_f64(),
        "{early:?}"
    );
    assert!(
        (early.memory_mib_s - 512.0 * early.running_s).abs() < 1.0
            && early.disk_mib_s > 4095.0 * early.running_s
    );

    let [asleep] = &usage(&acme, &[("from", &cut)]).await[..] else { panic!() };
    assert!(
        (asleep.running_s, asleep.cpu_s, asleep.memory_mib_s) == (0.0, 0.0, 0.0)
            && asleep.disk_mib_s > 0.0
    );

    daemon.sh(&id, USE_THE_CPU).await;
    daemon.end(Signal::KILL);
    daemon.serve(BARE).await;
    let acme = Client::new(&daemon.url(), key.key.as_ref().unwrap()).unwrap();
    acme.delete(&id).await.unwrap();
    let request = json!({"shell": "true", "metadata": {"job": "short", "team": formula}});
    assert_eq!(acme.send("POST", "/v1/run", &[], request.to_string()).await.unwrap().status, 200);

    let of_job = async |range: &[(&str, &str)]| {
        usage(&acme, &[range, &[("metadata.job", "long")]].concat()).await.remove(0)
    };
    let (whole, late) = (of_job(&[]).await, of_job(&[("from", &cut)]).await);
    assert_eq!(of_job(&[("to", &cut)]).await, *early);
    assert!(
        late.cpu_s > 0.5 && (early.cpu_s + late.cpu_s - whole.cpu_s).abs() < 0.01,
        "{late:?} {whole:?}"
    );
    assert!(whole.running_s < began.elapsed().as_secs_f64() && whole.sandbox_id == Some(id));

    let (rows, [sum]) = (
        usage(&daemon, &[("limit", "1")]).await,
        &usage(&daemon, &[("group_by", "tenant,metadata.team")]).await[..],
    ) else {
        panic!()
    };
    assert!(
        rows.len() == 2 && (rows[0].running_s + rows[1].running_s - sum.running_s).abs() < 0.01
    );
    assert_eq!(
        (sum.tenant.as_deref(), json!(sum.metadata)),
        (Some("acme"), json!({"team": formula}))
    );

    let rival = tenant(&daemon, "rival").await.0;
    assert_eq!(
        (usage(&rival, &[]).await, usage(&rival, &[("tenant", "acme")]).await),
        (vec![], vec![])
    );
    assert_refused(
        acme.metered_usage(&[("group_by".into(), "team".into())]).await,
        400,
        "metadata.KEY",
    );

    let paged = [("group_by".into(), "tenant".into()), ("cursor".into(), "sb-0".into())];
    assert_refused(acme.metered_usage(&paged).await, 400, "takes no cursor");

    let csv = printed(&mut daemon.kindling(&[
        "usage",
        "--from",
        "1h",
        "--group-by",
        "metadata.team",
        "--csv",
    ]));
    assert!(csv.starts_with("sandbox_id,tenant,") && csv.ends_with(r#","'=1+1,""x""""#), "{csv}");
    let reply = daemon
        .send("GET", "/v1/usage?group_by=metadata.team", &[("accept", "text/csv")], "")
        .await
        .unwrap();
    assert_eq!(String::from_utf8(reply.bytes().await.unwrap()).unwrap().trim(), csv);
}

#[tokio::test]
async fn after_ten_kills_the_seconds_are_within_two_percent() {
    let (mut daemon, mut watch, mut random) =
        (Daemon::start(BARE).await, Stopwatch::default(), fastrand::Rng::with_seed(1));
    let parent = daemon.new_sandbox().await;
    watch.start(&parent);
    for round in 0..10 {
        let child = daemon.fork(&parent, &Fork::default()).await.unwrap().remove(0).id;
        watch.start(&child);
        daemon.exec(&child, &RunCommand::shell("sleep 2")).await.unwrap();
        if round % 2 == 0 {
            daemon.suspend(&parent).await.unwrap();
            watch.stop(&parent);
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..5000))).await;
        daemon.end(Signal::KILL);
        tokio::time::sleep(Duration::from_millis(random.u64(..3000))).await;
        daemon.serve(BARE).await;
        if round % 2 == 0 {
            daemon.wake(&parent, &Wake::default()).await.unwrap();
            watch.start(&parent);
        }
        daemon.delete(&child).await.unwrap();
        watch.stop(&child);
    }
    daemon.delete(&parent).await.unwrap();
    watch.stop(&parent);

    let rows = usage(&daemon, &[]).await;
    assert!(rows.iter().map(|it| it.sandbox_id.as_ref().unwrap()).eq(watch.0.keys()));
    let (metered, timed): (f64, f64) = (
        rows.iter().map(|it| it.running_s).sum(),
        watch.0.values().map(|it| it.0.as_secs_f64()).sum(),
    );
    // Not through `eprint`, which the test harness would hide.
    write!(std::io::stderr(), "metered {metered:.2} s, and timed {timed:.2} s... ").unwrap();
    assert!((metered / timed - 1.0).abs() < 0.02);
}
