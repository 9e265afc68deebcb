//! The images that the tests make: BusyBox, and layers that change it.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::harness::setting;

pub const OCI: &str = "application/vnd.oci.image";

/// `cap_net_raw=ep`.
const CAPABILITY: [u8; 20] = [1, 0, 0, 2, 0, 0x20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

pub struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// `data` is a link's target. The path is written as it is given.
    pub fn add(
        mut self,
        kind: EntryType,
        path: &str,
        (mode, owner): (u32, u64),
        data: &[u8],
    ) -> Self {
        let (mut header, is_link) = (Header::new_gnu(), kind.is_symlink() || kind.is_hard_link());
        let (target, data) = if is_link { (data, &[][..]) } else { (&[][..], data) };
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(data.len() as u64);
        header.set_cksum();
        self.0.append(&header, data).map(|()| self).unwrap()
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.add(EntryType::Regular, path, (0o755, 0), data.as_ref())
    }

    pub fn finish(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

fn busybox() -> Vec<u8> {
    fs::read(format!("{}/busybox", setting("KINDLING_TEST_TOOLS"))).unwrap()
}

/// One program under 100 names, and two accounts.
fn with_busybox() -> Tar {
    let tools =
        ["sh", "cat", "echo", "find", "grep", "id", "ls", "sort", "stat", "cmp"].map(String::from);
    let names = tools.into_iter().chain((1..90).map(|n| format!("name-{n}")));
    let link = |tar: Tar, name| {
        tar.add(EntryType::Link, &format!("bin/{name}"), (0o755, 0), b"bin/busybox")
    };
    names
        .fold(Tar::new().file("bin/busybox", busybox()), link)
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:700:700::/home/app:/bin/sh\n")
}

pub fn busybox_root() -> Vec<u8> {
    with_busybox().finish()
}

pub fn layers() -> [Vec<u8>; 3] {
    let old = ["deleted", "back", "opaque/old", "opaque/deep/old", "tree/leaf"];
    let first =
        old.iter().fold(with_busybox(), |tar, name| tar.file(&format!("data/{name}"), "old"));
    let second = ["opaque/deep/new", "opaque/.wh..wh..opq", ".wh.deleted", ".wh.back", ".wh.tree"];
    let second = second.iter().fold(Tar::new(), |tar, name| tar.file(&format!("data/{name}"), ""));
    let mut third = Tar::new()
        .file("./data/back", "new")
        .file("bin/name-7", "replaced")
        .add(EntryType::Directory, "data/own/", (0o2750, 700), b"")
        .add(EntryType::Regular, "data/own/setuid", (0o4711, 701), b"")
        .add(EntryType::Symlink, "up", (0o777, 0), b"../../../data")
        .file("up/through", "");
    third.0.append_pax_extensions([("SCHILY.xattr.security.capability", &CAPABILITY[..])]).unwrap();
    [first.finish(), second.finish(), third.file("opt/bin/grep", busybox()).finish()]
}

/// What a shell in that image is to find.
pub const SURVEY: [&str; 2] = [
    "echo $(id -u) $PWD $WORD $PATH; cd /data; echo $(find . | sort); cat back; echo
    stat -c %a:%u:%g own own/setuid; stat -c %h /bin/sh /bin/name-7
    test /bin/sh -ef /bin/name-89 && cmp /bin/name-1 /opt/bin/grep && /opt/bin/grep CapEff /proc/self/status",
    "700 /srv/app a b /opt/bin:/bin
. ./back ./opaque ./opaque/deep ./opaque/deep/new ./own ./own/setuid ./through
new
2750:700:700
4711:701:701
99
1
CapEff:\t0000000000002000",
];

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

pub fn config(architecture: &str, layers: &[Vec<u8>]) -> Vec<u8> {
    let settings =
        json!({"Env": ["WORD=a b", "PATH=/opt/bin:/bin"], "WorkingDir": "/srv/app", "User": "app"});
    let root = json!({"type": "layers", "diff_ids": layers.iter().map(|it| digest(it)).collect::<Vec<_>>()});
    json!({"os": "linux", "architecture": architecture, "config": settings, "rootfs": root})
        .to_string()
        .into()
}

pub fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": format!("{OCI}.{kind}"), "digest": digest(bytes), "size": bytes.len()})
}

/// An image in OCI's form, whose layers are in gzip, in zstd and plain.
pub struct Image {
    pub blobs: Vec<Vec<u8>>,
    pub manifest: Vec<u8>,
    architecture: &'static str,
}

impl Image {
    pub fn new(architecture: &'static str, plain: &[Vec<u8>]) -> Self {
        let store = |(at, layer): (usize, &Vec<u8>)| match at {
            0 => ("layer.v1.tar+gzip", gzip(layer)),
            1 => ("layer.v1.tar+zstd", zstd::encode_all(&layer[..], 1).unwrap()),
            _ => ("layer.v1.tar", layer.clone()),
        };
        let (stored, config): (Vec<_>, _) =
            (plain.iter().enumerate().map(store).collect(), config(architecture, plain));
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{OCI}.manifest.v1+json"),
            "config": descriptor("config.v1+json", &config),
            "layers": stored.iter().map(|(kind, bytes)| descriptor(kind, bytes)).collect::<Vec<_>>(),
        });
        let blobs = stored.into_iter().map(|(_, bytes)| bytes).chain([config]).collect();
        Self { blobs, manifest: manifest.to_string().into(), architecture }
    }
}

pub fn index(images: &[&Image]) -> Vec<u8> {
    let entry = |image: &&Image| {
        let mut entry = descriptor("manifest.v1+json", &image.manifest);
        entry["platform"] = json!({"os": "linux", "architecture": image.architecture});
        entry
    };
    let manifests: Vec<_> = images.iter().map(entry).collect();
    json!({"schemaVersion": 2, "mediaType": format!("{OCI}.index.v1+json"), "manifests": manifests})
        .to_string()
        .into()
}
