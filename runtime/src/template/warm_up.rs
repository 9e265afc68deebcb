//! Runs a template's own commands through the same path as a client's.
//!
//! A restored guest's first command is many times slower than its second. The warm-up pays that
//! cost before a request arrives.

use std::time::Duration;

use kindling_model::E2B_USER;
use kindling_pool::PromotionSignal;
use kindling_wire::{Exit, Program, Spawn, ToGuest};
use tokio::time::timeout;

use super::Recipe;
use crate::error::{Error, Result};
use crate::vm::{Command, Instance, Output};

const TIMEOUT: Duration = Duration::from_secs(120);
const KEPT_OUTPUT_BYTES: usize = 500;

/// An image's login scripts may never end.
const BUILT_IN_TIMEOUT_MS: u64 = 10_000;

/// Runs the built-in commands and then the template's own, and clears the guest's command history.
pub async fn warm_up(
    instance: &Instance,
    recipe: &Recipe,
    promotion: &PromotionSignal,
) -> Result<()> {
    let [login_shell, program] = built_in_commands(recipe);
    // An image that was made for another user may have login scripts that are slow, or that start
    // things.
    if login_shell.user.as_deref() == Some(E2B_USER) {
        run_built_in(instance, login_shell, promotion).await?;
    }
    run_scripts(instance, recipe, &recipe.warm_up, promotion).await?;
    run_built_in(instance, program, promotion).await?;
    instance.send(ToGuest::Forget);
    Ok(())
}

/// A login shell, as E2B's SDKs start for every command, and a program with no shell.
fn built_in_commands(recipe: &Recipe) -> [Spawn; 2] {
    let spawn = |argv: &[&str]| Spawn {
        program: Program::Argv(argv.iter().map(|word| (*word).into()).collect()),
        timeout_ms: Some(BUILT_IN_TIMEOUT_MS),
        ..recipe.spawn("")
    };
    let mut login_shell = spawn(&["/bin/bash", "-l", "-c", "ls /"]);
    login_shell.user.get_or_insert(E2B_USER.into());
    [login_shell, spawn(&["/bin/echo", "warm"])]
}

/// Any image may lack the program or the user, so only a failure of the VM is an error.
async fn run_built_in(
    instance: &Instance,
    spawn: Spawn,
    promotion: &PromotionSignal,
) -> Result<()> {
    if promotion.is_raised() {
        return Ok(());
    }
    let late = |_| Error::Guest("the agent did not end a command at its timeout".into());
    match timeout(TIMEOUT, run_command(instance, spawn, promotion)).await.map_err(late)? {
        Ok(_) | Err(Error::NotStarted(_)) => Ok(()),
        Err(error) => Err(error),
    }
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
