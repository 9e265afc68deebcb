//! Looks up users in the image's own files, without the image's libc.

use std::fs;
use std::path::Path;

#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    pub fn root() -> Self {
        Self { name: "root".into(), uid: 0, gid: 0, groups: Vec::new(), home: "/root".into() }
    }

    /// Looks up `user` or `user:group`, each a name or a number. A number needs no entry.
    pub fn find(user: &str) -> Option<Self> {
        Self::find_in(Path::new("/"), user)
    }

    /// Like [`Self::find`], in the image whose files are at `root`.
    pub fn find_in(root: &Path, user: &str) -> Option<Self> {
        Self::parse(user, &read(root.join("etc/passwd")), &read(root.join("etc/group")))
    }

    fn parse(user: &str, passwd: &str, group: &str) -> Option<Self> {
        if let Some((user, wanted)) = user.split_once(':') {
            // An empty group means the user's own, or root's if the user has no entry.
            if wanted.is_empty() {
                return Self::parse(user, &format!("{passwd}\n{user}:x:{user}:0::/"), group);
            }
            let listed = records(group).find(|fields| fields[0] == wanted);
            let gid = listed.as_ref().map_or(Some(&wanted), |fields| fields.get(2))?.parse().ok();
            let gid = gid.filter(|gid| *gid != u32::MAX)?;
            return Some(Self { gid, groups: vec![gid], ..Self::parse(user, passwd, group)? });
        }
        let listed = records(passwd).find_map(|fields| match fields[..] {
            [name, _, uid, gid, _, home, ..] if name == user || uid == user => {
                Some((name, uid.parse().ok()?, gid.parse().ok()?, home))
            }
            _ => None,
        });
        // A `FROM scratch` image has no passwd file, but root must still work.
        let unlisted = || match user {
            "root" => Some((user, 0, 0, "/root")),
            _ => user.parse().ok().map(|uid| (user, uid, uid, "/")),
        };
        let (name, uid, gid, home) = listed.or_else(unlisted)?;
        let memberships = records(group).filter_map(|fields| match fields[..] {
            [_, _, gid, members] if members.split(',').any(|m| m == name) => gid.parse().ok(),
            _ => None,
        });
        let groups: Vec<u32> = std::iter::once(gid).chain(memberships).collect();
        // To the kernel, -1 means "leave unchanged", which would leave the command as root.
        let valid = uid != u32::MAX && !groups.contains(&u32::MAX);
        valid.then(|| Self { name: name.into(), uid, gid, groups, home: home.into() })
    }
}

/// The names of the users, and of the groups.
pub struct Names([String; 2]);

impl Names {
    pub fn read() -> Self {
        Self(["/etc/passwd", "/etc/group"].map(read))
    }

    pub fn user(&self, uid: u32) -> String {
        name_of(&self.0[0], uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of(&self.0[1], gid)
    }
}

/// Falls back to the number if the id has no entry.
fn name_of(text: &str, id: u32) -> String {
    let id = id.to_string();
    let listed = records(text).find(|fields| fields.get(2) == Some(&&*id));
    listed.map_or(id, |fields| fields[0].into())
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn records(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.trim_start_matches('\u{feff}').lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Account;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh\r\n\r\nuser:x:1000:100::/home/user:/bin/sh\r\n";
    const GROUP: &str = "sudo:x:27:other,user\r\nstaff:x:50:username\r\n";

    #[test]
    fn a_user_is_found_by_name_or_number_with_its_groups() {
        let user = Account::parse("user", PASSWD, GROUP).unwrap();
        assert_eq!((user.uid, user.gid, &*user.home), (1000, 100, "/home/user"));
        assert_eq!(user.groups, [100, 27]);
        assert_eq!(Account::parse("1000", PASSWD, GROUP), Some(user));
        assert_eq!(Account::parse("4242", PASSWD, GROUP).unwrap().gid, 4242);
        assert_eq!(Account::parse("user:staff", PASSWD, GROUP).unwrap().groups, [50]);
        assert_eq!(
            ["7:", "1000:"].map(|it| Account::parse(it, PASSWD, GROUP).unwrap().gid),
            [0, 100]
        );
        assert_eq!(Account::parse("7:8", PASSWD, GROUP).unwrap().gid, 8);
        assert_eq!(Account::parse("user:none", PASSWD, GROUP), None);
        assert_eq!(Account::parse("nobody", PASSWD, GROUP), None);
        assert_eq!(Account::parse("4294967295", PASSWD, GROUP), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn broken_lines_hide_no_user(noise in "[a-t:,\n#é ]{0,200}") {
            let found = Account::parse("user", &format!("{noise}\n{PASSWD}"), &noise);
            prop_assert_eq!(found.map(|account| account.uid), Some(1000));
        }
    }
}
