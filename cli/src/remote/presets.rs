//! Templates whose recipes are built into the program.

use anyhow::{Result, ensure};
use kindling_client::model::{BuildTemplate, Network};

const INTERPRETER: &str = "code-interpreter-v1";

macro_rules! preset_file {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../presets/code-interpreter-v1/", $name)))
    };
}

const DOCKERFILE: (&str, &str) = preset_file!("Dockerfile");
const FILES: [(&str, &str); 3] =
    [preset_file!("server.py"), preset_file!("context.py"), preset_file!("kindling_kernel.py")];

/// It runs a cell, so pooled VMs have touched the kernel's pages.
const CHECK: &str = "curl -sSf http://127.0.0.1:49999/health";

/// Fills in what the command line left out. Also returns the context, as tar.
pub fn complete(given: BuildTemplate) -> Result<(BuildTemplate, Vec<u8>)> {
    ensure!(given.name == INTERPRETER, "{:?} is no preset; there is {INTERPRETER}", given.name);
    let mut context = tar::Builder::new(Vec::new());
    for (name, text) in FILES {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        context.append_data(&mut header, name, text.as_bytes())?;
    }
    let open = Network { allow: vec!["*".into()], ..Network::default() };
    let request = BuildTemplate {
        dockerfile: Some(DOCKERFILE.1.into()),
        network: if given.network == Network::default() { open } else { given.network },
        memory_mib: given.memory_mib.or(Some(1024)),
        start: Some("exec python3 /opt/interpreter/server.py".into()),
        // One curl that waits leaves the processor to the kernel.
        ready: Some(format!("{CHECK} --retry-connrefused --retry 60 --retry-delay 1")),
        ready_timeout_s: Some(900),
        warm_up: [CHECK.into()].into_iter().chain(given.warm_up).collect(),
        ..given
    };
    Ok((request, context.into_inner()?))
}
