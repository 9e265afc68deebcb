//! Starts a template's server before its snapshot, and waits until that is ready.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kindling_pool::PromotionSignal;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::{Recipe, Service, warm_up};
use crate::vm::Instance;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The server keeps running afterwards, with its output discarded.
pub async fn run(instance: &Instance, recipe: &Recipe) -> Result<()> {
    let Service { start, ready, ready_timeout_s } = &recipe.service;
    let mut server = match start {
        Some(script) => {
            Some(instance.spawn(recipe.spawn(script)).await.context("the start command")?)
        }
        None => None,
    };
    let Some(ready) = ready else { return Ok(()) };
    let (mut output_tail, mut answer) = (Vec::new(), String::new());
    let watch = async {
        // A start command that exits with 0 may have started a daemon.
        if let Some(server) = &mut server
            && let code @ 1.. = warm_up::finish(server, &mut output_tail).await?.code
        {
            return Ok(Some(code));
        }
        std::future::pending::<Result<_>>().await
    };
    let check = async {
        let mut ticks = interval(CHECK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let exit;
            (exit, answer) =
                warm_up::run_command(instance, recipe.spawn(ready), &PromotionSignal::default())
                    .await?;
            if exit.code == 0 {
                return Ok(None);
            }
        }
    };
    let race = async {
        tokio::select! { code = watch => code, code = check => code }
    };
    let outcome = timeout(Duration::from_secs((*ready_timeout_s).into()), race).await;
    let (output_tail, answer) = (String::from_utf8_lossy(&output_tail), answer.trim());
    match outcome.ok().transpose()? {
        Some(None) => Ok(()),
        Some(Some(code)) => bail!("the start command exited with {code}: {:?}", output_tail.trim()),
        None => bail!(
            "it was not ready in {ready_timeout_s} s; the check said {answer:?}, and the start command {:?}",
            output_tail.trim()
        ),
    }
}
