//! A build's status and its log, which an SDK polls.

use axum::Json;
use jiff::Timestamp;
use kindling_model::BuildState;
use kindling_runtime::Record;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::State;
use crate::auth::Who;
use crate::e2b::template_names::tags_of;
use crate::error::Result;
use crate::extract::Names;
use crate::query::{Limit, Query};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LogQuery {
    logs_offset: usize,
    limit: Limit,
}

pub async fn status(
    app: State,
    Who(caller): Who,
    Names(template, id): Names,
    Query(LogQuery { logs_offset: offset, limit: Limit(limit) }): Query<LogQuery>,
) -> Result<Json<Value>> {
    let mut reply = json!({"templateID": template, "buildID": id, "status": "waiting", "logs": [], "logEntries": []});
    // After a restart the build or its result is still known, and its draft is not.
    let drafts = &app.e2b.drafts;
    let draft = drafts.with(&caller, &id, |draft| draft.clone());
    let work = draft.as_ref().map_or(Some(&id), |draft| draft.build.as_ref());
    let build = match work {
        Some(work) => app.builder.find_named(&caller, work).await?,
        None => None,
    };
    let about = build.as_ref().map(|it| it.describe(&caller));
    let (position, outcome) = match (draft, &about) {
        (Ok(draft), _) => (draft.log_position, draft.outcome),
        (Err(_), Some(about)) => (
            (0, 0),
            about
                .error
                .clone()
                .map(Err)
                .or((about.state == BuildState::Succeeded).then_some(Ok(()))),
        ),
        (Err(_), None) if tags_of(&app, &caller, &template).iter().any(|it| it.has_build(&id)) => {
            ((0, 0), Some(Ok(())))
        }
        (Err(error), None) => return Err(error),
    };
    reply["status"] = json!(match &outcome {
        Some(Ok(())) => "ready",
        Some(Err(_)) => "error",
        // To E2B, a build waits only until it is started.
        None if about.is_some() => "building",
        None => "waiting",
    });
    if let Some(Err(message)) = outcome {
        reply["reason"] = json!({"message": message});
    }
    let Some(build) = build else { return Ok(Json(reply)) };
    // A log drops its oldest records, so an offset is valid only relative to the previous reply.
    let (skipped, mut last) =
        if offset >= position.0 { (offset - position.0, position.1) } else { (offset, 0) };
    let reader = build.log.reader(last);
    let texts = std::iter::from_fn(|| {
        let (id, text) = match reader.try_next()? {
            (id, Record::Output(_, bytes)) => {
                (id, String::from_utf8_lossy(&bytes).trim_end().into())
            }
            (id, Record::Lost(count)) => (id, format!("({count} pieces of the log are lost)")),
            (_, Record::End(_)) => return None,
        };
        last = id;
        Some(text)
    });
    let texts: Vec<String> = texts.skip(skipped).take(limit).collect();
    if !texts.is_empty() {
        let _ =
            drafts.with(&caller, &id, |draft| draft.log_position = (offset + texts.len(), last));
    }
    let entry = |text| json!({"timestamp": Timestamp::now(), "level": "info", "message": text});
    reply["logEntries"] = texts.iter().map(entry).collect();
    Ok(Json(reply))
}
