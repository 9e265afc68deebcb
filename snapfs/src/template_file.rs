//! The names of the files in a template, some of which a sandbox's snapshot has too.

#[derive(Clone, Copy)]
pub enum TemplateFile {
    Manifest,
    /// The disk before any boot. The snapshot can always be made again from it.
    Root,
    /// The disk at the moment of the snapshot.
    Disk,
    Memory,
    /// The read-only disk of kernel modules, if the guest has one.
    Modules,
    VmState,
    WorkingSet,
}

impl TemplateFile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Manifest => "manifest.json",
            Self::Root => "root.ext4",
            Self::Disk => "disk.ext4",
            Self::Memory => "memory",
            Self::Modules => "modules.ext4",
            Self::VmState => "vmstate",
            Self::WorkingSet => "working-set",
        }
    }
}
