//! The figures of `make demo`: pool hits and misses, one at a time, beside their floors.
//!
//! It reads `KINDLING_URL` and `KINDLING_API_KEY`, and changes the size of the `base` pool.

use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kindling_client::Client;
use kindling_client::model::{CreateSandbox, DEFAULT_TEMPLATE, Source};
use kindling_loadgen::{Latencies, create, echo, health};
use tokio::time::sleep;

const POOL: usize = 4;
const HITS: usize = 40;
const MISSES: usize = 20;

/// Every timed request follows this much quiet, since a processor or a guest that has just run
/// answers sooner.
const PAUSE: Duration = Duration::from_millis(200);

const FILL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Figures {
    health: Latencies,
    floor: Latencies,
    /// Create, then first output.
    hit: [Latencies; 2],
    miss: [Latencies; 2],
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let variable = |name| env::var(name).with_context(|| format!("{name} is not set"));
    let client = Client::new(&variable("KINDLING_URL")?, &variable("KINDLING_API_KEY")?)?;
    let mut figures = Figures::default();

    println!("Measuring {HITS} hits on a pool of {POOL}, then {MISSES} misses, one at a time...");
    client.resize_pool(DEFAULT_TEMPLATE, POOL).await?;
    let running = client.create(&CreateSandbox::default()).await?.id;
    echo(&client, &running, Instant::now()).await?;
    for _ in 0..HITS {
        settle(&client).await?;
        figures.health.record(health(&client).await?);
        sleep(PAUSE).await;
        figures.floor.record(echo(&client, &running, Instant::now()).await?);
        sleep(PAUSE).await;
        measure(&client, Source::Pool, &mut figures.hit).await?;
    }
    client.delete(&running).await?;
    client.resize_pool(DEFAULT_TEMPLATE, 0).await?;
    for _ in 0..MISSES {
        settle(&client).await?;
        measure(&client, Source::Restore, &mut figures.miss).await?;
    }

    let status = client.status().await?;
    println!("\n{} {} on {}; {}", status.vmm, status.vmm_version, status.accelerator, status.cpu);
    if status.accelerator != "kvm" {
        println!("The guests are emulated: these are not the times of KVM on real hardware.");
    }
    report(&figures);
    Ok(())
}

/// Waits until the pool is full and a berth is ready, and then for a pause.
async fn settle(client: &Client) -> Result<()> {
    let began = Instant::now();
    loop {
        let pools = client.pools().await?;
        let pool = pools.iter().find(|p| p.template == DEFAULT_TEMPLATE).context("no base pool")?;
        let is_full = pool.ready == pool.size && pool.berths_ready > 0;
        ensure!(began.elapsed() < FILL_TIMEOUT, "the pool does not fill: {pool:?}");
        sleep(PAUSE).await;
        if is_full {
            return Ok(());
        }
    }
}

async fn measure(client: &Client, source: Source, into: &mut [Latencies; 2]) -> Result<()> {
    let created = create(client).await?;
    ensure!(created.source == source, "a sandbox came from {:?}, not {source:?}", created.source);
    into[0].record(created.create);
    into[1].record(created.first_output);
    Ok(())
}

fn report(Figures { health, floor, hit, miss }: &Figures) {
    println!("\n{:<34}{:>10}{:>10}{:>9}", "", "p50 ms", "p90 ms", "samples");
    for (name, times) in [
        ("GET /healthz", health),
        ("Command in a running sandbox", floor),
        ("Pool hit: create", &hit[0]),
        ("Pool hit: first output", &hit[1]),
        ("Miss: create", &miss[0]),
        ("Miss: first output", &miss[1]),
    ] {
        let (p50, p90) = (times.percentile_ms(50.0), times.percentile_ms(90.0));
        println!("{name:<34}{p50:>10.2}{p90:>10.2}{:>9}", times.count());
    }
    println!();
    for (name, times, yardstick, target) in [
        ("Hit create / healthz", &hit[0], health, 4.0),
        ("Hit first output / running sandbox", &hit[1], floor, 1.5),
    ] {
        let ratio = times.percentile_ms(50.0) / yardstick.percentile_ms(50.0);
        let verdict = if ratio <= target { "met" } else { "MISSED" };
        println!("{name}, at p50: {ratio:.2} (target at most {target}: {verdict})");
    }
}
