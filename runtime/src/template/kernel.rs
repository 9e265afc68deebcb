//! The guest kernel in the store: its image, the drivers that a boot needs, and its other modules.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use kindling_snapfs::{Store, remove_tree, run_tool};
use kindling_vmm::Kind;
use sha2::{Digest, Sha256};

use super::modules::Modules;

const ELF_MAGIC: &[u8] = b"\x7fELF";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// The version of the folder's layout. Layout 1 has no version file, and no modules but the
/// drivers.
const FORMAT: &str = "2";

pub struct Kernel(PathBuf);

impl Kernel {
    pub fn of(store: &Store) -> Self {
        Self(store.kernel_dir())
    }

    /// Replaces the store's kernel with `image`, a bzImage or an ELF, and its `modules` folder.
    pub fn install(store: &Store, image: &Path, modules: Option<&Path>) -> Result<()> {
        let bytes = fs::read(image).with_context(|| format!("cannot read {}", image.display()))?;
        let release = release(&bytes).with_context(|| {
            format!("{} is neither a bzImage nor an ELF kernel", image.display())
        })?;
        let (draft, scratch) = (store.scratch("kernel")?, store.scratch("modules")?);
        let mut digest = Sha256::new_with_prefix(&bytes).chain_update(FORMAT);
        fs::create_dir(draft.path().join("modules"))?;
        if let Some(folder) = modules {
            let modules = Modules::gather(folder, release, scratch.path())
                .with_context(|| format!("cannot use the modules in {}", folder.display()))?;
            for (index, (name, module)) in modules.drivers()?.iter().enumerate() {
                digest.update(module);
                fs::write(draft.path().join(format!("modules/{index:02}-{name}.ko")), module)?;
            }
            digest.update(modules.write_disk(&Self(draft.path().into()).modules_disk_path())?);
        }
        fs::write(draft.path().join("image"), &bytes)?;
        fs::write(draft.path().join("format"), FORMAT)?;
        fs::write(draft.path().join("sha256"), hex::encode(digest.finalize()))?;
        rustix::fs::syncfs(File::open(draft.path())?)?;
        remove_tree(&store.kernel_dir())?;
        Ok(fs::rename(draft.path(), store.kernel_dir())?)
    }

    pub fn digest(&self) -> Result<String> {
        fs::read_to_string(self.0.join("sha256"))
            .context("the store holds no guest kernel; run `kindling setup`")
    }

    /// The kernel's release, if it was stored in layout 1. Its drivers may be another release's.
    pub fn outdated_release(&self) -> Option<String> {
        let image = (!self.0.join("format").exists()).then(|| fs::read(self.0.join("image")))?;
        release(&image.ok()?).map(Into::into)
    }

    /// The drivers' files, whose names sort in load order.
    pub(crate) fn drivers(&self) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.0.join("modules"))?.map(|entry| Ok(entry?.path())).collect()
    }

    pub(super) fn modules_disk(&self) -> Option<PathBuf> {
        Some(self.modules_disk_path()).filter(|path| path.exists())
    }

    fn modules_disk_path(&self) -> PathBuf {
        self.0.join("modules.ext4")
    }

    /// The image as the VMM needs it, which may be a file in `scratch`. Firecracker before 1.17
    /// boots only an ELF.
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
            (Kind::Qemu, Some(_)) => {
                let copy = scratch.join("bzImage");
                fs::write(&copy, without_initramfs_limit(bytes))?;
                Ok(copy)
            }
            (Kind::Firecracker, None) => Ok(image),
        }
    }
}

/// QEMU puts the initramfs at the end of memory, and its firmware then moves it off the ACPI tables,
/// unless it ends at the header's `initrd_addr_max`. That is 2 GiB, so a guest of exactly that size
/// would not boot.
fn without_initramfs_limit(mut bz_image: Vec<u8>) -> Vec<u8> {
    bz_image[0x22c..0x230].fill(0xff);
    bz_image
}

/// What `uname -r` gives. A bzImage's header points to it, and an ELF has it in its banner.
fn release(image: &[u8]) -> Option<&str> {
    const BANNER: &[u8] = b"Linux version ";
    let start = match payload(image) {
        Some(_) => 0x200 + usize::from(u16::from_le_bytes(*image.get(0x20e..)?.first_chunk()?)),
        None if image.starts_with(ELF_MAGIC) => memchr::memmem::find_iter(image, BANNER)
            .map(|at| at + BANNER.len())
            .find(|at| image.get(*at).is_some_and(u8::is_ascii_digit))?,
        None => return None,
    };
    let word =
        image.get(start..)?.split(|byte| !byte.is_ascii_graphic() || *byte == b'/').next()?;
    str::from_utf8(word).ok().filter(|word| word.starts_with(|c: char| c.is_ascii_digit()))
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
            image[0x20e] = 0x80;
            image[0x280..0x28b].copy_from_slice(b"6.1.2-x (a)");
            image.extend(b"packedSIZE");
            prop_assert_eq!(release(&image), Some("6.1.2-x"));
            prop_assert_eq!(payload(&image), Some(&b"packed"[..]));
            prop_assert_eq!(payload(&image[..image.len().saturating_sub(cut)]), None);
        }
    }
}
