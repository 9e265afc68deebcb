//! Chooses among nodes, by what they have reported. Controls and nodes use the same rules.

use std::time::Duration;

use kindling_metastore::{NodeRow, Report};
use kindling_model::NodeState;
use sha2::{Digest, Sha256};

/// Many controls choose at once from the same reports. If each took the very best node, they would
/// all take the same.
const SAMPLE: usize = 3;

/// A node that has been silent for this long is chosen only if no other can be.
const SUSPECT_AFTER: Duration = Duration::from_secs(3);

/// A create's size is known only to the node. One that lacks room for it says so, and is skipped.
pub const USUAL_MEMORY_MIB: u64 = 512;

const URGENT_LOAD_CHANGE: f64 = 0.02;

pub fn is_serving(node: &NodeRow) -> bool {
    matches!(node.state, NodeState::Ready | NodeState::Draining)
}

pub fn takes_work(node: &NodeRow) -> bool {
    node.state == NodeState::Ready && !node.report.is_closed
}

pub fn is_suspect(node: &NodeRow) -> bool {
    node.silent_for > SUSPECT_AFTER
}

pub fn has_room(report: &Report, memory_mib: u64) -> bool {
    room_for(report, memory_mib) > 0
}

/// How many more sandboxes of this size fit.
pub fn room_for(report: &Report, memory_mib: u64) -> usize {
    let by_memory = report.max_memory_mib.saturating_sub(report.memory_mib) / memory_mib.max(1);
    report.max_sandboxes.saturating_sub(report.sandboxes).min(by_memory as usize)
}

/// From 0 for an empty node to 1 for a full one.
fn load(report: &Report) -> f64 {
    let by_count = report.sandboxes as f64 / report.max_sandboxes.max(1) as f64;
    by_count.max(report.memory_mib as f64 / report.max_memory_mib.max(1) as f64)
}

/// Whether the controls should hear of `new` before the node's next heartbeat. They count their own
/// placements meanwhile, so a small change in load can wait.
pub fn is_urgent_change(old: &Report, new: &Report) -> bool {
    let standing = |it: &Report| (it.is_closed, has_room(it, USUAL_MEMORY_MIB));
    // A control that has counted down a pool's VMs must hear that it has been refilled.
    let added = new.sandboxes.saturating_sub(old.sandboxes);
    standing(old) != standing(new)
        || old.ready.values().any(|ready| added >= *ready)
        || old.platform != new.platform
        || old.ready.keys().ne(new.ready.keys())
        || (load(old) - load(new)).abs() >= URGENT_LOAD_CHANGE
}

/// Takes the nodes that answer, that have room, and that have a warm VM of `template`, as far as
/// there are such. Of a few of those at random, it returns the one with the least load.
pub fn choose<'a>(
    nodes: impl IntoIterator<Item = &'a NodeRow>,
    template: Option<&str>,
    memory_mib: u64,
) -> Option<&'a NodeRow> {
    let (mut best, mut best_rank) = (Vec::new(), None);
    for node in nodes {
        let is_warm = template.and_then(|it| node.report.ready.get(it)).is_some_and(|it| *it > 0);
        let rank =
            (takes_work(node), !is_suspect(node), has_room(&node.report, memory_mib), is_warm);
        if Some(rank) > best_rank {
            best_rank = Some(rank);
            best.clear();
        }
        if Some(rank) == best_rank {
            best.push(node);
        }
    }
    let mut sample = fastrand::choose_multiple(best, SAMPLE);
    fastrand::shuffle(&mut sample);
    sample.into_iter().min_by(|one, other| load(&one.report).total_cmp(&load(&other.report)))
}

pub fn at_random<'a>(nodes: impl Iterator<Item = &'a NodeRow>) -> Option<&'a NodeRow> {
    fastrand::choose_multiple(nodes, 1).pop()
}

/// The nodes in an order that depends only on `key`, and that changes little when one is added or
/// removed (rendezvous hashing).
pub fn ranked<'a>(nodes: impl IntoIterator<Item = &'a NodeRow>, key: &str) -> Vec<&'a NodeRow> {
    let mut nodes: Vec<_> = nodes.into_iter().collect();
    nodes.sort_by_cached_key(|node| Sha256::digest(format!("{key} {}", node.id)));
    nodes
}

/// The part of a fleet's pool that a node keeps. The parts of the nodes that take work add up to
/// `total`, and no part shrinks when `total` grows.
pub fn pool_share(nodes: &[NodeRow], pool: &str, node: &str, total: usize) -> usize {
    let ranked = ranked(nodes.iter().filter(|it| takes_work(it)), pool);
    let rank = ranked.iter().position(|it| it.id == node);
    rank.map_or(0, |rank| total / ranked.len() + usize::from(rank < total % ranked.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(count: usize) -> Vec<NodeRow> {
        let report = Report { max_sandboxes: 10, max_memory_mib: 1000, ..Report::default() };
        let node = |number| NodeRow {
            id: format!("node-{number}"),
            address: String::new(),
            state: NodeState::Ready,
            seen_at: std::time::UNIX_EPOCH,
            silent_for: Duration::ZERO,
            report: report.clone(),
        };
        (0..count).map(node).collect()
    }

    #[test]
    fn a_warm_vm_wins_unless_its_node_is_full_silent_or_draining() {
        let mut all = nodes(200);
        all[7].report.ready.insert("base".into(), 1);
        all[7].report.sandboxes = 9;
        let chosen = |all: &[NodeRow]| choose(all, Some("base"), 512).unwrap().id.clone();
        assert_eq!(chosen(&all), "node-7");
        let changes: [fn(&mut NodeRow); 4] = [
            |it| it.report.sandboxes = 10,
            |it| it.report.memory_mib = 500,
            |it| it.silent_for = Duration::from_secs(5),
            |it| it.state = NodeState::Draining,
        ];
        for change in changes {
            let mut all = all.clone();
            change(&mut all[7]);
            assert_ne!(chosen(&all), "node-7");
        }
    }

    #[test]
    fn the_node_with_less_load_wins_and_a_full_one_is_the_last_resort() {
        let mut all = nodes(2);
        all[0].report.memory_mib = 100;
        assert_eq!(choose(&all, None, 1).unwrap().id, "node-1");
        assert!(choose(&all, None, 5000).is_some());
    }

    #[test]
    fn a_report_is_urgent_only_if_it_could_change_a_choice() {
        let ready = [("base".into(), 4)].into();
        let old =
            Report { max_sandboxes: 1000, max_memory_mib: 1 << 20, ready, ..Report::default() };
        let is_urgent = |old: &Report, change: fn(&mut Report)| {
            let mut new = old.clone();
            change(&mut new);
            is_urgent_change(old, &new)
        };
        assert!(!is_urgent(&old, |it| (it.sandboxes, it.store_free_mib) = (3, 5)));
        assert!(is_urgent(&old, |it| it.sandboxes = 4));
        assert!(!is_urgent(&old, |it| _ = it.ready.insert("base".into(), 1)));
        assert!(is_urgent(&old, |it| it.memory_mib = 1 << 15));
        assert!(is_urgent(&old, |it| it.ready.clear()));
        assert!(is_urgent(&old, |it| it.is_closed = true));
        assert!(is_urgent(&Report { sandboxes: 1000, ..old }, |it| it.sandboxes -= 1));
    }

    #[test]
    fn a_pools_shares_are_even_and_add_up() {
        let mut all = nodes(7);
        all[3].state = NodeState::Draining;
        let shares =
            |total| Vec::from_iter(all.iter().map(|it| pool_share(&all, "base", &it.id, total)));
        for total in 0..30 {
            assert_eq!(shares(total).iter().sum::<usize>(), total);
            assert_eq!(shares(total)[3], 0);
            assert!(shares(total).iter().all(|share| *share <= total.div_ceil(6)));
            assert!(shares(total).iter().zip(shares(total + 1)).all(|(now, next)| *now <= next));
        }
    }
}
