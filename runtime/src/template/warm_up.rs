//! Runs a template's own commands through the same path as a client's.
//!
//! A restored guest's first command is many times slower than its second. The warm-up pays that
//! cost before a request arrives.

use std::time::Duration;

use kindling_pool::PromotionSignal;
use kindling_wire::{Exit, Spawn, ToGuest};
use tokio::time::timeout;

use super::Recipe;
use crate::error::{Error, Result};
use crate::vm::{Command, Instance, Output};

const TIMEOUT: Duration = Duration::from_secs(120);
const KEPT_OUTPUT_BYTES: usize = 500;

/// Runs the template's warm-up commands, or a small default if it has none but has a shell. The
/// guest's command history is then cleared.
pub async fn warm_up(
    instance: &Instance,
    recipe: &Recipe,
    promotion: &PromotionSignal,
) -> Result<()> {
    if !recipe.warm_up.is_empty() {
        run_scripts(instance, recipe, &recipe.warm_up, promotion).await?;
    } else if let Err(error) = run_scripts(instance, recipe, &["ls / || :".into()], promotion).await
        && !matches!(error, Error::NotStarted(_))
    {
        return Err(error);
    }
    instance.send(ToGuest::Forget);
    Ok(())
}

/// Stops early, and leaves nothing running, once a request is waiting for the VM.
pub async fn run_scripts(
    instance: &Instance,
    recipe: &Recipe,
    scripts: &[String],
    promotion: &PromotionSignal,
) -> Result<()> {
    for script in scripts.iter().take_while(|_| !promotion.is_raised()) {
        let failed = |how| Error::Host(format!("the template's command {script:?} {how}"));
        let ran = timeout(TIMEOUT, run_command(instance, recipe.spawn(script), promotion)).await;
        let late = |_| failed(format!("did not end in {} s", TIMEOUT.as_secs()));
        let (exit, output) = ran.map_err(late)??;
        if exit.code != 0 && !promotion.is_raised() {
            return Err(failed(format!("exited with {}: {:?}", exit.code, output.trim())));
        }
    }
    Ok(())
}

/// Returns the exit status and the tail of the output.
pub async fn run_command(
    instance: &Instance,
    spawn: Spawn,
    promotion: &PromotionSignal,
) -> Result<(Exit, String)> {
    let mut command = instance.spawn(spawn).await?;
    let mut output = Vec::new();
    let exit = tokio::select! {
        exit = finish(&mut command, &mut output) => exit?,
        () = promotion.wait() => {
            command.control.kill();
            finish(&mut command, &mut output).await?
        }
    };
    Ok((exit, String::from_utf8_lossy(&output).into()))
}

pub async fn finish(command: &mut Command, output: &mut Vec<u8>) -> Result<Exit> {
    loop {
        match command.next().await? {
            Output::Bytes(_, bytes) => output.extend(bytes),
            Output::Exit(exit) => return Ok(exit),
        }
        output.drain(..output.len().saturating_sub(KEPT_OUTPUT_BYTES));
    }
}
