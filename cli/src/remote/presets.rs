//! Templates whose recipes are built into the program.

use anyhow::{Context, Result};
use kindling_client::model::{BuildSpec, Network};

struct Preset {
    name: &'static str,
    dockerfile: &'static str,
    /// The context's files, by name.
    files: &'static [(&'static str, &'static str)],
    memory_mib: u32,
    /// The command that starts its server, and one that succeeds once that is ready.
    service: Option<(&'static str, &'static str)>,
    warm_up: &'static str,
}

macro_rules! preset_file {
    ($preset:literal, $name:literal) => {
        ($name, include_str!(concat!("../../../presets/", $preset, "/", $name)))
    };
}

const PRESETS: [Preset; 3] = [
    Preset {
        name: "coding",
        dockerfile: preset_file!("coding", "Dockerfile").1,
        files: &[],
        memory_mib: 1024,
        service: None,
        warm_up: "python3 -c 'print(1)' && node -e 'console.log(1)'",
    },
    Preset {
        name: "docker",
        dockerfile: preset_file!("docker", "Dockerfile").1,
        files: &[preset_file!("docker", "start-dockerd")],
        memory_mib: 1024,
        // dockerd listens at once, and answers when it is ready.
        service: Some((
            "exec start-dockerd",
            "curl -sSf --unix-socket /run/docker.sock http://d/_ping",
        )),
        // A template built on this one inherits this command, and may not run dockerd.
        warm_up: "curl -s --unix-socket /run/docker.sock http://d/_ping || true",
    },
    Preset {
        name: "code-interpreter-v1",
        dockerfile: preset_file!("code-interpreter-v1", "Dockerfile").1,
        files: &[
            preset_file!("code-interpreter-v1", "server.py"),
            preset_file!("code-interpreter-v1", "context.py"),
            preset_file!("code-interpreter-v1", "process_context.py"),
            preset_file!("code-interpreter-v1", "repl.js"),
            preset_file!("code-interpreter-v1", "imports.js"),
            preset_file!("code-interpreter-v1", "kindling_kernel.py"),
        ],
        memory_mib: 1024,
        // A single curl that retries by itself leaves the CPU to the interpreter's kernel.
        service: Some((
            "exec python3 /opt/interpreter/server.py",
            "curl -sSf http://127.0.0.1:49999/health --retry-connrefused --retry 60 --retry-delay 1",
        )),
        // The health check runs a cell, so pooled VMs have touched the interpreter's pages.
        warm_up: "curl -sSf http://127.0.0.1:49999/health",
    },
];

const READY_TIMEOUT_S: u32 = 900;

/// Fills in what the command line left out. Returns the context, as tar.
pub fn complete(request: &mut BuildSpec) -> Result<Vec<u8>> {
    let preset = PRESETS.iter().find(|preset| preset.name == request.name).with_context(|| {
        let names = PRESETS.map(|preset| preset.name).join(", ");
        format!("{:?} is no preset; there are {names}", request.name)
    })?;
    let mut context = tar::Builder::new(Vec::new());
    for (name, text) in preset.files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        context.append_data(&mut header, name, text.as_bytes())?;
    }
    if request.network == Network::default() {
        request.network.allow = vec!["*".into()];
    }
    if let Some((start, ready)) = preset.service {
        (request.start, request.ready) = (Some(start.into()), Some(ready.into()));
        request.ready_timeout_s = Some(READY_TIMEOUT_S);
    }
    request.dockerfile = Some(preset.dockerfile.into());
    request.memory_mib.get_or_insert(preset.memory_mib);
    request.warm_up.insert(0, preset.warm_up.into());
    Ok(context.into_inner()?)
}
