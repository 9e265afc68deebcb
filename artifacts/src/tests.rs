//! Uploads, downloads and collections together, in a folder.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kindling_keys::DataKey;
use kindling_snapfs::{clone_file, entries};
use tempfile::TempDir;

use super::*;

const MIB: usize = 1 << 20;

struct Host {
    folder: TempDir,
    repository: Arc<Repository>,
}

impl Host {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let location = Location::of_folder(&folder.path().join("bucket")).unwrap();
        let bucket = Bucket::open(location, &Variables::new()).unwrap();
        Self {
            repository: Repository::open(bucket, folder.path().join("index")).unwrap().into(),
            folder,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn local(&self, name: &str) -> LocalCopy {
        LocalCopy {
            artifact: name.into(),
            name: "f".into(),
            file: File::open(self.path(name)).unwrap(),
        }
    }

    /// Makes the file `name` from its base, uploads it, and returns the bytes that were sent.
    fn save(
        &self,
        name: &str,
        base: Option<&str>,
        protection: Protection,
        edit: impl FnOnce(&File),
    ) -> usize {
        let path = self.path(name);
        edit(&base.map_or_else(
            || File::create(&path).unwrap(),
            |it| clone_file(&self.path(it), &path).unwrap(),
        ));
        let before = self.repository.bucket.traffic().uploaded_bytes;
        let source = Source {
            base: base.map(|it| self.local(it)),
            ..Source::new("f", File::open(path).unwrap())
        };
        Upload { name, protection, template: None, sources: vec![source] }
            .run(&self.repository)
            .unwrap();
        (self.repository.bucket.traffic().uploaded_bytes - before) as usize
    }

    fn load(
        &self,
        name: &str,
        base: Option<&str>,
        key: Option<&Arc<DataKey>>,
    ) -> anyhow::Result<Vec<u8>> {
        let (to, manifest) = (TempDir::new_in(self.folder.path())?, self.repository.load(name)?);
        let base_of = |_: &str| base.map(|it| self.local(it));
        Download::begin(self.repository.clone(), &manifest, key.cloned(), to.path(), base_of)?
            .fetch_all()?;
        Ok(fs::read(to.path().join("f"))?)
    }

    fn assert_whole(&self, name: &str, base: Option<&str>, key: Option<&Arc<DataKey>>) {
        assert!(
            self.load(name, base, key).unwrap() == fs::read(self.path(name)).unwrap(),
            "{name} differs"
        );
    }

    fn objects(&self) -> Vec<PathBuf> {
        fn files(path: &Path) -> Vec<PathBuf> {
            if path.is_file() {
                vec![path.into()]
            } else {
                entries(path).flat_map(|it| files(&it)).collect()
            }
        }
        files(&self.path("bucket"))
    }

    fn holds(&self, marker: &[u8]) -> bool {
        self.objects().iter().any(|path| {
            let stored = fs::read(path).unwrap();
            let data = zstd::decode_all(&stored[..]).unwrap_or(stored);
            data.windows(marker.len()).any(|it| it == marker)
        })
    }
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn write(bytes: Vec<u8>, offset: usize) -> impl FnOnce(&File) {
    move |file| file.write_all_at(&bytes, offset as u64).unwrap()
}

#[test]
fn each_generation_of_random_edits_comes_back_from_any_base_after_a_collection() {
    let (host, key, mut random) =
        (Host::new(), Arc::new(DataKey::generate()), fastrand::Rng::with_seed(1));
    host.save("0", None, Protection::Shared, write(noise(0, 2 * MIB), 5));
    for generation in 1..25 {
        let (name, last) = (generation.to_string(), (generation - 1).to_string());
        host.save(&name, Some(&last), Protection::Sealed(&key), |file| {
            for _ in 0..random.usize(..6) {
                let (offset, len) = (random.usize(..3 * MIB), 1 << random.usize(..20));
                match random.u8(..6) {
                    0 => file.set_len(offset as u64).unwrap(),
                    1 => write(vec![0; len], offset)(file),
                    _ => write(noise(random.u64(..), len), offset)(file),
                }
            }
        });
        host.assert_whole(&name, Some(&last), Some(&key));
        if generation > 1 {
            host.repository.remove(&last).unwrap();
        }
        host.repository.collect().unwrap();
        [None, Some("0")].into_iter().for_each(|base| host.assert_whole(&name, base, Some(&key)));
    }
    host.repository.names().iter().for_each(|name| host.repository.remove(name).unwrap());
    host.repository.collect().unwrap();
    assert_eq!((host.objects(), host.repository.may_have_garbage()), (vec![], false));
}

#[test]
fn only_changed_pages_travel_and_zeros_take_no_room() {
    let host = Host::new();
    assert!(host.save("zeros", None, Protection::Clear, write(vec![0; 4 * MIB], 64 * MIB)) < 100);
    host.save("base", None, Protection::Shared, write(noise(1, 8 * MIB), 0));
    let scatter = |file: &File| (0..16).for_each(|n| write(vec![1], n * MIB / 2)(file));
    assert!(host.save("next", Some("base"), Protection::Clear, scatter) < 18 * 4096);
    host.assert_whole("next", Some("base"), None);
    assert!(host.repository.bucket.traffic().downloaded_bytes < 18 * 4096);
}

#[test]
fn a_missing_cut_or_altered_chunk_is_named() {
    let key = Arc::new(DataKey::generate());
    for protection in [Protection::Clear, Protection::Sealed(&key)] {
        let host = Host::new();
        host.save("a", None, protection, write(noise(1, 9000), 0));
        let chunk = host
            .objects()
            .into_iter()
            .find(|it| !it.parent().unwrap().ends_with("manifests"))
            .unwrap();
        let (whole, name) =
            (fs::read(&chunk).unwrap(), chunk.file_name().unwrap().to_str().unwrap());
        let altered = [&whole[..5000], &[!whole[5000]], &whole[5001..]].concat();
        for damaged in [Some(whole[..5000].to_vec()), Some(altered), Some(vec![0; 9 * MIB]), None] {
            damaged.map_or_else(|| fs::remove_file(&chunk), |it| fs::write(&chunk, it)).unwrap();
            let error = host.load("a", None, Some(&key)).unwrap_err();
            assert!(
                matches!(error.downcast_ref(), Some(Fault::Damaged(text)) if text.contains(name))
            );
        }
    }
}

#[test]
fn sealing_leaves_only_the_shared_template_readable() {
    let (host, key) = (Host::new(), Arc::new(DataKey::generate()));
    host.save("base", None, Protection::Shared, write(b"public".into(), 0));
    host.save("old", Some("base"), Protection::Clear, write(b"private".into(), MIB));
    host.save("new", Some("old"), Protection::Sealed(&key), |_| {});
    assert!(host.holds(b"private"));
    host.repository.seal("old", &key).unwrap();
    host.repository.collect().unwrap();
    assert!(host.holds(b"public") && !host.holds(b"private"));
    for name in ["old", "new"] {
        host.assert_whole(name, None, Some(&key));
        assert!(host.load(name, None, None).is_err());
        assert!(host.load(name, None, Some(&DataKey::generate().into())).is_err());
    }
}

#[test]
fn a_collection_takes_nothing_from_an_upload_in_progress() {
    let host = Host::new();
    std::thread::scope(|scope| {
        let uploads = scope.spawn(|| {
            for round in 0..30 {
                // Each upload has the chunks that the last one has just left as garbage.
                let name = round.to_string();
                host.save(&name, None, Protection::Clear, write(noise(1, MIB), 0));
                host.assert_whole(&name, None, None);
                host.repository.remove(&name).unwrap();
            }
        });
        while !uploads.is_finished() {
            host.repository.collect().unwrap();
        }
    });
}
