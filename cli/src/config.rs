//! Reads the configuration file, and overrides it with the flags.

use anyhow::{Context, Result, anyhow};
use kindling_runtime::{Config, VmmSetting};

use crate::shared_args::{HostArgs, Vmm};

pub fn load(args: &HostArgs) -> Result<Config> {
    let mut config = match &args.config {
        Some(path) => std::fs::read(path)
            .map_err(Into::into)
            .and_then(|bytes| parse(&bytes))
            .with_context(|| format!("cannot use the configuration {}", path.display()))?,
        None => Config::default(),
    };
    config.vmm = match args.vmm {
        Some(Vmm::Auto) => VmmSetting::Auto,
        Some(Vmm::Firecracker) => VmmSetting::Firecracker,
        Some(Vmm::Qemu) => VmmSetting::Qemu,
        None => config.vmm,
    };
    Ok(config)
}

pub fn parse(bytes: &[u8]) -> Result<Config> {
    let text = str::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it as UTF-8"))?;
    let config: Config = toml::from_str(text.trim_start_matches('\u{feff}'))?;
    config.check()?;
    Ok(config)
}

#[cfg(test)]
mod tests {
    use kindling_runtime::PoolSetting;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_manual_shows_the_defaults() {
        let manual = include_str!("../../docs/configuration.md");
        let example = manual.split("```toml").nth(1).and_then(|rest| rest.split("```").next());
        assert_eq!(parse(example.unwrap().as_bytes()).unwrap(), Config::default());
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (text, name) in [
            ("berth = 1", "berth"),
            ("[limits]\nsandboxes = 0", "limits.sandboxes"),
            ("pools.base = { size = 4, max_size = 2 }", "max_size"),
            ("pools.base = { max = 2 }", "max_size"),
        ] {
            assert!(parse(text.as_bytes()).unwrap_err().to_string().contains(name));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_saved_file_reads_like_a_clean_one(
            bom in "\u{feff}?",
            end in "([ \t]*\r?\n){1,3}",
            size in 0..999usize,
        ) {
            let text = format!("{bom}vmm = 'qemu'{end}[pools]{end}base = {size}");
            let pools = [("base".into(), PoolSetting::Fixed(size))].into();
            let expected = Config { vmm: VmmSetting::Qemu, pools, ..Config::default() };
            prop_assert_eq!(parse(text.as_bytes()).unwrap(), expected);
        }
    }
}
