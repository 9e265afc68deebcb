//! Follows one command and writes to it, across a restart of the daemon.

use std::time::{Duration, Instant};

use kindling_client::model::{Event, Start, State};
use kindling_client::{Client, Error, Events, Result};

/// How long the daemon may be away.
const MAX_OUTAGE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_millis(500);

pub struct Follower {
    client: Client,
    pub start: Start,
    events: Events,
    last_id: u64,
}

impl Follower {
    /// Takes a stream whose first event is still to be read.
    pub async fn new(client: &Client, mut events: Events) -> Result<Self> {
        let Some(Event::Start(start)) = events.next().await? else {
            return Err(Error::Reply("the command did not start".into()));
        };
        Ok(Self { client: client.clone(), start, last_id: events.last_id(), events })
    }

    /// Not to be called after the exit.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            let error = match self.events.next().await {
                Ok(Some(event)) => {
                    self.last_id = self.events.last_id();
                    return Ok(event);
                }
                Ok(None) => return Err(Error::Reply("the command did not end".into())),
                Err(error) if is_outage(&error) => error,
                Err(error) => return Err(error),
            };
            let Start { sandbox, id, .. } = &self.start;
            // To attach would wake a sandbox that somebody has put to sleep.
            let reattach = async || match self.client.sandbox(sandbox).await?.state {
                State::Running => self.client.attach(sandbox, id, self.last_id).await.map(Some),
                _ => Ok(None),
            };
            self.events = match repeat_while(is_outage, reattach).await {
                Ok(Some(events)) => events,
                Ok(None) | Err(Error::Refused { status: 404, .. }) => return Err(error),
                Err(error) => return Err(error),
            };
        }
    }
}

/// Returns false if the command has ended or closed its input. Only input that cannot have arrived is
/// sent again.
pub async fn send_input(
    client: &Client,
    Start { sandbox, id, .. }: &Start,
    bytes: &[u8],
    close: bool,
) -> Result<bool> {
    let is_unsent = |error: &Error| matches!(error, Error::Connect { .. });
    match repeat_while(is_unsent, async || client.send_input(sandbox, id, bytes, close).await).await
    {
        Err(Error::Refused { status: 404 | 409, problem }) if problem.code != "interrupted" => {
            Ok(false)
        }
        sent => sent.map(|()| true),
    }
}

fn is_outage(error: &Error) -> bool {
    match error {
        Error::SandboxLost(problem) => problem.code == "interrupted",
        Error::Refused { status, problem } => *status == 503 || problem.code == "interrupted",
        Error::Connect { .. } | Error::Http(_) | Error::Reply(_) => true,
        _ => false,
    }
}

async fn repeat_while<T, F: Future<Output = Result<T>>>(
    is_passing: fn(&Error) -> bool,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if is_passing(&error) && began.elapsed() < MAX_OUTAGE => {
                tokio::time::sleep(RETRY).await
            }
            outcome => return outcome,
        }
    }
}
