//! `kindling template`.

use anyhow::Result;
use kindling_client::Client;
use kindling_client::model::{BUILD_NEEDS_CONTEXT, Build, Template};

use super::show::{json_or_text, table};
use super::{build, command};
use crate::template_args::TemplateAction;

/// Returns what to print, and the exit status.
pub async fn run(
    client: &Client,
    action: Option<TemplateAction>,
    json: bool,
) -> Result<(String, u8)> {
    let follow = async |id: &str| command::print(&mut client.build_log(id).await?).await;
    let outcome = |code: u8| Ok((String::new(), code.min(1)));
    let text = match action.unwrap_or(TemplateAction::Ls) {
        TemplateAction::Ls => json_or_text(json, &client.templates().await?[..], show_templates)?,
        TemplateAction::Builds => json_or_text(json, &client.builds().await?[..], show_builds)?,
        TemplateAction::Rm { name } => {
            client.delete_template(&name).await.map(|()| String::new())?
        }
        TemplateAction::Cancel { build } => {
            client.cancel_build(&build).await.map(|()| String::new())?
        }
        TemplateAction::Log { build } => return outcome(follow(&build).await?),
        TemplateAction::Build(args) => {
            let mut request = build::describe(client, &args).await?;
            loop {
                let build = client.build_template_with(&request).await?;
                if args.detach {
                    break json_or_text(json, &build, |build| build.id.clone())?;
                }
                eprintln!("Queued as {}, which goes on if you leave.", build.id);
                let code = follow(&build.id).await?;
                if code != BUILD_NEEDS_CONTEXT || request.context.is_some() || args.preset {
                    return outcome(code);
                }
                eprintln!("Trying again, with the context.");
                build::add_context(client, &args, &mut request).await?;
            }
        }
    };
    Ok((text, 0))
}

fn show_templates(templates: &[Template]) -> String {
    let rows = templates.iter().map(|it| {
        let [version, vcpus, memory, disk] =
            [it.version, it.vcpus.into(), it.memory_mib.into(), it.disk_mib.into()]
                .map(|n| n.to_string());
        [it.name.clone(), version, vcpus, memory, disk, it.error.clone().unwrap_or_default()]
    });
    table(["NAME", "VERSION", "VCPUS", "MEMORY_MIB", "DISK_MIB", "ERROR"], rows)
}

fn show_builds(builds: &[Build]) -> String {
    let rows = builds.iter().map(|it| {
        let (state, created) =
            (format!("{:?}", it.state).to_lowercase(), format!("{:.0}", it.created_at));
        [it.id.clone(), it.template.clone(), state, created, it.error.clone().unwrap_or_default()]
    });
    table(["ID", "TEMPLATE", "STATE", "CREATED", "ERROR"], rows)
}
