//! Makes one reply out of the replies of all nodes, for the routes that are about hosts.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merge {
    /// Numbers are added, and a flag holds if it holds for all. Of texts, the first stays.
    Totals,
    /// Each pool is listed once, with its totals.
    Pools,
    /// A tenant's key is active, or sealed, only if it is so on every node.
    LeastSealed,
}

impl Merge {
    pub fn of(self, mut all: Value, mut next: Value) -> Value {
        match self {
            Self::Totals => add(&mut all, next),
            Self::LeastSealed if next["sealed"] == false && next["state"] == all["state"] => {
                return next;
            }
            Self::LeastSealed if next["state"] != all["state"] => {
                if next["state"] == "revoked" || all["state"] == "active" {
                    all = next;
                }
                all["sealed"] = false.into();
            }
            Self::LeastSealed => {}
            Self::Pools => {
                let key = "template";
                if let (Some(all), Value::Array(next)) =
                    (all["data"].as_array_mut(), next["data"].take())
                {
                    for item in next {
                        match all.iter_mut().find(|it| it[key] == item[key]) {
                            Some(same) => add(same, item),
                            None => all.push(item),
                        }
                    }
                    let name = |it: &Value| {
                        it[key].as_str().map(|name| (name.contains('+'), name.to_owned()))
                    };
                    all.sort_by_cached_key(name);
                }
            }
        }
        all
    }
}

fn add(all: &mut Value, next: Value) {
    match (all, next) {
        (Value::Number(all), Value::Number(next)) => {
            *all = all.as_u64().unwrap_or(0).saturating_add(next.as_u64().unwrap_or(0)).into();
        }
        (Value::Bool(all), Value::Bool(next)) => *all &= next,
        (Value::Object(all), Value::Object(next)) => {
            next.into_iter()
                .for_each(|(name, value)| add(all.entry(name).or_insert(Value::Null), value));
        }
        (all @ Value::Null, next) => *all = next,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_has_its_worst_state_on_any_node() {
        let key = |state: &str| json!({"state": state, "sealed": state == "revoked"});
        for (better, worse) in
            [("active", "unreachable"), ("active", "revoked"), ("unreachable", "revoked")]
        {
            for (one, other) in [(better, worse), (worse, better)] {
                let merged = Merge::LeastSealed.of(key(one), key(other));
                assert_eq!(merged, json!({"state": worse, "sealed": false}));
            }
        }
    }

    #[test]
    fn totals_are_added_and_failures_joined() {
        let one =
            json!({"vmm": "qemu", "drained": true, "room": {"free": 2}, "failures": {"a": "x"}});
        let other =
            json!({"vmm": "other", "drained": false, "room": {"free": 3}, "failures": {"b": "y"}});
        let both = json!({"vmm": "qemu", "drained": false, "room": {"free": 5}, "failures": {"a": "x", "b": "y"}});
        assert_eq!(Merge::Totals.of(one, other), both);
    }

    #[test]
    fn a_pool_is_listed_once_with_all_its_vms() {
        let one = json!({"data": [{"template": "base", "ready": 1, "error": null}]});
        let other = json!({"data": [{"template": "base", "ready": 2, "error": "x"}, {"template": "app", "ready": 4}]});
        let both = json!([{"template": "app", "ready": 4}, {"template": "base", "ready": 3, "error": "x"}]);
        assert_eq!(Merge::Pools.of(one, other)["data"], both);
    }

    #[test]
    fn a_key_is_sealed_only_once_it_is_on_every_node() {
        let key = |state, sealed| json!({"state": state, "sealed": sealed});
        for (other, sealed) in [
            (key("revoked", true), true),
            (key("revoked", false), false),
            (key("active", false), false),
        ] {
            assert_eq!(Merge::LeastSealed.of(key("revoked", true), other), key("revoked", sealed));
        }
    }
}
