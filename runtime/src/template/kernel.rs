//! The guest kernel in the store: its image, and the modules that the agent needs, in load order.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kindling_snapfs::{Store, remove_tree, run_tool};
use kindling_vmm::Kind;
use sha2::{Digest, Sha256};

/// One that a kernel does not have as a module is taken to be built in.
const DRIVERS: [&str; 7] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
];

const ELF_MAGIC: &[u8] = b"\x7fELF";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub struct Kernel(PathBuf);

impl Kernel {
    pub fn of(store: &Store) -> Self {
        Self(store.kernel_dir())
    }

    /// Replaces the store's kernel with `image`, a bzImage or an ELF, and its `modules` folder.
    pub fn install(store: &Store, image: &Path, modules: Option<&Path>) -> Result<()> {
        let bytes = fs::read(image).with_context(|| format!("cannot read {}", image.display()))?;
        let is_kernel = bytes.starts_with(ELF_MAGIC) || payload(&bytes).is_some();
        ensure!(is_kernel, "{} is neither a bzImage nor an ELF kernel", image.display());
        let mut available = HashMap::new();
        if let Some(folder) = modules {
            find_modules(folder, &mut available)
                .with_context(|| format!("cannot read {}", folder.display()))?;
        }
        let mut ordered = Vec::new();
        DRIVERS.iter().try_for_each(|name| add_module(name, &mut available, &mut ordered))?;

        let draft = store.scratch("kernel")?;
        let mut digest = Sha256::new_with_prefix(&bytes);
        fs::write(draft.path().join("image"), bytes)?;
        fs::create_dir(draft.path().join("modules"))?;
        for (index, (name, module)) in ordered.iter().enumerate() {
            digest.update(module);
            fs::write(draft.path().join(format!("modules/{index:02}-{name}.ko")), module)?;
        }
        fs::write(draft.path().join("sha256"), hex::encode(digest.finalize()))?;
        rustix::fs::syncfs(File::open(draft.path())?)?;
        remove_tree(&store.kernel_dir())?;
        Ok(fs::rename(draft.path(), store.kernel_dir())?)
    }

    pub fn digest(&self) -> Result<String> {
        fs::read_to_string(self.0.join("sha256"))
            .context("the store holds no guest kernel; run `kindling setup`")
    }

    pub(super) fn modules(&self) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.0.join("modules"))?.map(|entry| Ok(entry?.path())).collect()
    }

    /// Firecracker before 1.17 boots only an ELF, which is then unpacked into `scratch`.
    pub(super) fn image_for(&self, vmm: Kind, scratch: &Path) -> Result<PathBuf> {
        let (image, elf) = (self.0.join("image"), scratch.join("vmlinux"));
        let bytes = fs::read(&image).context("cannot read the guest kernel")?;
        match (vmm, payload(&bytes)) {
            (Kind::Firecracker, Some(payload)) => {
                fs::write(&elf, payload)?;
                fs::write(&elf, decompress(&elf).context("cannot unpack the guest kernel")?)?;
                Ok(elf)
            }
            (Kind::Qemu, None) => bail!("QEMU needs the guest kernel as a bzImage, not an ELF"),
            _ => Ok(image),
        }
    }
}

/// The compressed ELF in a bzImage, found as the x86 boot protocol describes.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let number = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    image.get(0x202..0x206).filter(|magic| magic == b"HdrS")?;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + number(0x248)?;
    let payload = image.get(start..start + number(0x24c)?)?;
    // The unpacked size is appended, except to gzip, which ends with it anyway.
    let appended = if payload.starts_with(GZIP_MAGIC) { 0 } else { 4 };
    payload.get(..payload.len().checked_sub(appended)?)
}

fn decompress(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path)?;
    let tool = match bytes[..] {
        [0xfd, b'7', b'z', ..] => "xz",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        _ if bytes.starts_with(GZIP_MAGIC) => "gzip",
        _ if bytes.starts_with(ELF_MAGIC) => return Ok(bytes),
        _ => bail!("{} is packed with none of gzip, xz and zstd", path.display()),
    };
    run_tool(Command::new(tool).args(["-dc", "--"]).arg(path))
}

fn find_modules(folder: &Path, found: &mut HashMap<String, PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            find_modules(&entry.path(), found)?;
        } else if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            found.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Adds a module after those that it names in its `.modinfo` section.
fn add_module(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(path) = available.remove(&name.replace('-', "_")) else { return Ok(()) };
    let module = decompress(&path)?;
    let depends = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    for needed in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        add_module(needed, available, ordered)?;
    }
    ordered.push((name.into(), module));
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_payload_is_found_only_in_a_whole_image(sectors in 1..8u8, offset in 0..99u32, cut in 1..5000usize) {
            let mut image = vec![0; (usize::from(sectors) + 1) * 512 + offset as usize];
            image[0x1f1] = sectors;
            image[0x202..0x206].copy_from_slice(b"HdrS");
            image[0x248..0x24c].copy_from_slice(&offset.to_le_bytes());
            image[0x24c] = 10;
            image.extend(b"packedSIZE");
            prop_assert_eq!(payload(&image), Some(&b"packed"[..]));
            prop_assert_eq!(payload(&image[..image.len().saturating_sub(cut)]), None);
        }
    }
}
