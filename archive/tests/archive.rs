//! Archives against real folders.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use kindling_archive::{AttributePolicy, Choice, Unpacker, each_entry, pack};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::{Builder, EntryType, Header};

const PLAIN: AttributePolicy = AttributePolicy::Plain { umask: 0o022 };

/// Each entry is `folder/`, `file=text`, `link>target` or `hard&target`, with its path as given.
fn archive(entries: &[impl AsRef<str>]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for entry in entries.iter().map(AsRef::as_ref) {
        let at = entry.find(['=', '>', '&']).unwrap_or(entry.len());
        let (path, rest) = (&entry[..at], entry.get(at + 1..).unwrap_or_default());
        let (kind, data) = match entry[at..].chars().next() {
            Some('=') => (EntryType::Regular, rest),
            Some('>') => (EntryType::Symlink, ""),
            Some(_) => (EntryType::Link, ""),
            None => (EntryType::Directory, ""),
        };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(rest).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o4777);
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn unpack(root: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    Unpacker::new(root, Path::new(""), PLAIN)?.unpack(bytes)
}

fn packed(root: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    pack(root, &mut bytes, |_| Choice::Take).unwrap();
    bytes
}

fn listing(root: &Path) -> String {
    let mut paths = Vec::new();
    each_entry(&packed(root)[..], |entry| {
        paths.push(entry.path()?.display().to_string());
        Ok(true)
    })
    .unwrap();
    paths.join(" ")
}

#[test]
fn a_folder_survives_the_round_trip() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let deep = from.path().join("é ".repeat(60)).join("x".repeat(200));
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join("run"), "#!/bin/sh").unwrap();
    fs::set_permissions(deep.join("run"), PermissionsExt::from_mode(0o750)).unwrap();
    fs::hard_link(deep.join("run"), from.path().join("again")).unwrap();
    symlink("y/".repeat(100), from.path().join("link")).unwrap();
    Unpacker::for_layer(to.path()).unwrap().unpack(&packed(from.path())[..]).unwrap();
    assert!(packed(to.path()) == packed(from.path()));
    assert_eq!(to.path().join("again").metadata().unwrap().nlink(), 2);
}

#[test]
fn whiteouts_hide_only_lower_layers() {
    let root = tempfile::tempdir().unwrap();
    let layers = [
        &["gone=1", "back=1", "d/old=1", "d/e/old=1", "tree/leaf=1", "file=1"][..],
        &[".wh.gone=", "back=2", ".wh.back=", "d/e/new=2", "d/.wh..wh..opq=", "tree=2", "file/"],
    ];
    for layer in layers {
        Unpacker::for_layer(root.path()).unwrap().unpack(&archive(layer)[..]).unwrap();
    }
    assert_eq!(listing(root.path()), "back d d/e d/e/new file tree");
    assert!(root.path().join("file").is_dir() && root.path().join("tree").is_file());
}

#[test]
fn a_plain_unpack_loses_nothing_and_gives_no_privilege() {
    let root = tempfile::tempdir().unwrap();
    unpack(root.path(), &archive(&["a=old", "d/kept=1"])).unwrap();
    assert_eq!(root.path().join("a").metadata().unwrap().mode() & 0o7777, 0o755);
    let cut = unpack(root.path(), &archive(&["a=newer"])[..515]).unwrap_err();
    assert!(format!("{cut:#}").contains("ends in the middle"), "{cut:#}");
    assert!(unpack(root.path(), &archive(&["d=file"])).is_err());
    assert_eq!(fs::read_to_string(root.path().join("a")).unwrap(), "old");
    assert_eq!(listing(root.path()), "a d d/kept");
}

#[test]
fn a_huge_header_is_refused() {
    let (mut builder, mut header) = (Builder::new(Vec::new()), Header::new_gnu());
    header.set_size(0);
    builder.append_data(&mut header, "n".repeat(4 << 20), &[][..]).unwrap();
    let error = each_entry(&builder.into_inner().unwrap()[..], |_| Ok(true)).unwrap_err();
    assert!(error.to_string().contains("over 1 MiB"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Default::default()
    })]

    #[test]
    fn nothing_outside_the_root_changes(
        entries in prop::collection::vec(
            "/?(a/|b/|\\.\\./){0,2}(a|b|victim|\\.wh\\.victim|\\.wh\\.\\.wh\\.\\.opq|\\.wh\\.\\.\\.)\
             (/|=x|[>&](\\.\\.|OUT|a|b)(/victim)?)",
            1..8,
        ),
        is_layer: bool,
    ) {
        let outside = tempfile::tempdir().unwrap();
        let (root, victim) = (outside.path().join("root"), outside.path().join("victim"));
        fs::create_dir(&root).unwrap();
        fs::write(&victim, "whole").unwrap();
        let state = || {
            let (file, folder) = (victim.metadata().unwrap(), outside.path().metadata().unwrap());
            let count = outside.path().read_dir().unwrap().count();
            (file.len(), file.mode(), file.nlink(), file.mtime(), folder.mode(), count)
        };
        let before = state();
        for entry in entries {
            let bytes = archive(&[entry.replace("OUT", outside.path().to_str().unwrap())]);
            let _ = match is_layer {
                true => Unpacker::for_layer(&root).unwrap().unpack(&bytes[..]),
                false => unpack(&root, &bytes),
            };
        }
        prop_assert_eq!(state(), before);
    }
}

#[test]
fn a_limited_unpacker_stops_at_its_size_and_at_a_depth_that_links_could_pass() {
    let unpack = |add: &dyn Fn(&mut tar::Builder<Vec<u8>>), bytes| {
        let (root, mut archive) = (tempfile::tempdir().unwrap(), tar::Builder::new(Vec::new()));
        add(&mut archive);
        let unpacker = Unpacker::for_layer(root.path()).unwrap().with_limit(bytes);
        unpacker.unpack(&archive.into_inner().unwrap()[..]).map_err(|it| format!("{it:#}"))
    };
    let header = |len: u64| {
        let (mut header, me) = (tar::Header::new_gnu(), fs::metadata("/proc/self").unwrap());
        header.set_size(len);
        header.set_mode(0o644);
        header.set_uid(std::os::unix::fs::MetadataExt::uid(&me).into());
        header.set_gid(std::os::unix::fs::MetadataExt::gid(&me).into());
        header
    };
    let file = |archive: &mut tar::Builder<_>| {
        archive.append_data(&mut header(9000), "file", &[0; 9000][..]).unwrap();
    };
    assert_eq!(unpack(&file, 10_000), Ok(()));
    assert!(unpack(&file, 9000).unwrap_err().contains("No space left"));

    let deep = |archive: &mut tar::Builder<_>| {
        let path = vec!["d".repeat(200); 15].join("/");
        archive.append_data(&mut header(0), format!("{path}/file"), &[][..]).unwrap();
        let mut link = header(0);
        link.set_entry_type(tar::EntryType::Symlink);
        archive.append_link(&mut link, "link", &path).unwrap();
        archive.append_data(&mut header(0), format!("link/{path}/.wh.file"), &[][..]).unwrap();
    };
    assert!(unpack(&deep, 1 << 20).unwrap_err().contains("nested too deeply"));
}
