//! What holds across all nodes and controls: keys, quotas, secrets, logs, volumes and checkpoints.

use futures_util::future::join_all;
use kindling_client::Place;
use kindling_client::model::LifeEventKind::*;
use kindling_client::model::{KeyState, Quota, SandboxSpec, State};
use serde_json::json;

use super::{other, post_once};
use crate::harness::engines::Vault;
use crate::harness::fleet::NODES;
use crate::harness::internet::Internet;
use crate::harness::{BARE, Daemon, assert_refused, eventually};
use crate::lifecycle::{Counter, to};
use crate::storage::customer_keys::{markers, plant_markers, search};
use crate::storage::{mounting, new_volume, read, sh, writer};
use crate::workspace::whole;

#[tokio::test]
async fn keys_quotas_and_idempotency_keys_hold_across_nodes_and_controls() {
    let daemon = Daemon::start_fleet(BARE).await;
    let (acme, second) = (daemon.tenant_clients("acme").await, daemon.second_control());
    let quota = Quota { sandboxes: Some(3), ..Quota::default() };
    second.set_quota("acme", &quota).await.unwrap();
    let create = async |n: usize, key: &str| {
        let created = post_once(&acme[n % 2], "/v1/sandboxes", key, &json!({})).await?;
        assert!(created["node"].is_null(), "a tenant sees no node");
        Ok(created["id"].as_str().unwrap().to_owned())
    };
    let same: Vec<_> = join_all((0..6).map(|n| create(n, "same"))).await;
    let id = same[0].as_ref().unwrap();
    assert!(same.iter().all(|it| it.as_ref().unwrap() == id), "{same:?}");
    let changed = post_once(&acme[1], "/v1/sandboxes", "same", &json!({"ttl_s": 999})).await;
    assert_refused(changed, 409, "different request");

    let burst = join_all((0..8).map(async |n| create(n, &n.to_string()).await)).await;
    let (made, refused): (Vec<_>, Vec<_>) = burst.into_iter().partition(Result::is_ok);
    assert_eq!(made.len(), 2, "{refused:?}");
    refused.into_iter().for_each(|it| assert_refused(it, 429, "quota of 3 sandboxes"));
    assert_refused(acme[0].fork(id, &Default::default()).await, 429, "quota of 3 sandboxes");
    assert_eq!(acme[1].tenants().await.unwrap()[0].usage.sandboxes, 3);

    // A move needs no room in the quota, and takes the idempotency key along.
    daemon.drain_whole(&daemon.node_of(id).await).await;
    assert_eq!(create(1, "same").await.unwrap(), *id);
    assert_refused(create(0, "more").await, 429, "quota of 3 sandboxes");
    acme[0].delete(id).await.unwrap();
    create(1, "more").await.unwrap();

    second.revoke_key(&daemon.keys().await.unwrap()[0].id).await.unwrap();
    for client in &acme {
        assert_refused(client.sandboxes(&[]).await, 401, "revoked");
        assert_refused(client.create(&Default::default()).await, 401, "revoked");
    }
}

#[tokio::test]
async fn secrets_events_and_the_audit_log_span_the_nodes() {
    let internet = Internet::start();
    let mut daemon = Daemon::stopped();
    daemon.controls = 2;
    internet.serve(&mut daemon, "").await;
    let second = daemon.second_control();
    daemon.store_secret("api", json!({"value": "first", "hosts": ["allowed.test"]})).await;
    let request = json!({"network": {"allow": ["allowed.test"]}, "secrets": ["api"]});
    let ids = daemon.sandbox_on_each_node(&second, &serde_json::from_value(request).unwrap()).await;
    let assert_sends = async |header: &str| {
        for id in &ids {
            sh(&second, id, "curl -fsS https://allowed.test/").await;
            assert_eq!(internet.requests(), [format!("GET allowed.test/{header}")]);
        }
    };
    assert_sends(" Bearer first").await;
    let value = kindling_client::model::SecretValue("second".into());
    second.rotate_secret("api", value, None).await.unwrap();
    assert_sends(" Bearer second").await;

    let mut events = second.life_events(None).await.unwrap();
    for id in &ids {
        daemon.pause(id).await.unwrap();
        daemon.woken(id).await;
        for kind in [Paused, Woken] {
            let event = events.next().await.unwrap().unwrap();
            assert_eq!((event.kind, &event.sandbox_id), (kind, id));
        }
    }
    // The moved guest trusts the other node's gateway, and keeps its policy and its secret.
    daemon.drain_whole(NODES[0]).await;
    assert_sends(" Bearer second").await;
    daemon.delete_secret("api", None).await.unwrap();
    assert_sends("").await;

    let uses = second.audit(&[("secret".into(), "api".into())], 99).await.unwrap();
    let users: Vec<_> = uses.iter().rev().map(|record| &record.sandbox).collect();
    assert_eq!(users, [0, 1, 0, 1, 0, 1].map(|at| &ids[at]));
    daemon.delete(&ids[0]).await.unwrap();
    let mut moved = Vec::new();
    while moved.last() != Some(&Deleted) {
        let event = events.next().await.unwrap().unwrap();
        moved.extend((event.sandbox_id == ids[0]).then_some(event.kind));
    }
    assert_eq!(moved, [Suspended, Woken, Deleted]);
}

#[tokio::test]
async fn a_volume_has_one_writer_and_follows_it_to_any_node() {
    let daemon = Daemon::start_fleet(BARE).await;
    let (controls, request) =
        ([(*daemon).clone(), daemon.second_control()], mounting("work", false));
    new_volume(&controls[1], "work").await;
    daemon.write_file(Place::new("volume:work", "log"), None, whole("put\n")).await.unwrap();
    let race = join_all((0..6).map(|n| controls[n % 2].create_with(&request))).await;
    let (mut won, lost): (Vec<_>, Vec<_>) = race.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1, "{lost:?}");
    let first = won.remove(0).unwrap().id;
    lost.into_iter().for_each(|it| assert_refused(it, 409, "work"));
    daemon.sh(&first, "echo first >> /data/log").await;

    let home = daemon.node_of(&first).await;
    daemon.drain_whole(&home).await;
    daemon.sh(&first, "echo moved >> /data/log").await;
    daemon.undo_drain(&home).await;
    assert_eq!(controls[1].volume("work").await.unwrap().attached_to.as_ref(), Some(&first));
    assert_refused(controls[1].create_with(&request).await, 409, &first);
    assert_refused(controls[1].delete_volume("work").await, 409, &first);
    let reader = controls[1].create_with(&mounting("work", true)).await.unwrap().id;
    assert_eq!(daemon.sh(&reader, "cat /data/log").await, "put\nfirst\nmoved");
    daemon.delete(&reader).await.unwrap();

    daemon.delete(&first).await.unwrap();
    daemon.drain_whole(other(&home)).await;
    let next = writer(&controls[1], "work").await;
    daemon.sh(&next, "echo next >> /data/log").await;
    assert_eq!(daemon.node_of(&next).await, home);
    daemon.delete(&next).await.unwrap();
    assert_eq!(read(&daemon, "work", "log").await, "put\nfirst\nmoved\nnext");
}

#[tokio::test]
async fn a_snapshot_is_deleted_through_e2bs_api_whichever_node_has_it() {
    let daemon = Daemon::start_fleet(BARE).await;
    let key = daemon.key();
    for id in daemon.sandbox_on_each_node(&daemon, &Default::default()).await {
        let path = format!("/templates/{}", daemon.saved(&id).await);
        for status in [204, 404] {
            let reply = daemon.send("DELETE", &path, &[("x-api-key", &key)], "").await.unwrap();
            assert_eq!(reply.status, status);
        }
    }
    assert_eq!(daemon.checkpoints(None).await.unwrap(), []);
}

#[tokio::test]
async fn a_checkpoint_is_used_on_any_node_and_leaves_the_bucket_when_deleted() {
    let daemon = Daemon::start_fleet(BARE).await;
    let (at_first, second) = (daemon.settled_objects().await, daemon.second_control());
    let id = daemon.new_sandbox().await;
    let (counter, home) = (Counter::start(&daemon, &id).await, daemon.node_of(&id).await);
    let (path, body) = (format!("/v1/sandboxes/{id}/checkpoints"), json!({}));
    let first = post_once(&daemon, &path, "once", &body).await.unwrap();
    let checkpoint = first["id"].as_str().unwrap();
    assert_eq!(counter.clone().next(&daemon).await, 1);

    daemon.drain_whole(&home).await;
    assert_eq!(post_once(&second, &path, "once", &body).await.unwrap(), first);
    assert_eq!(second.checkpoints(Some(&id)).await.unwrap().len(), 1);
    second.roll_back(&id, &to(checkpoint)).await.unwrap();
    assert_eq!(counter.clone().next(&daemon).await, 1);

    daemon.delete(&id).await.unwrap();
    daemon.undo_drain(&home).await;
    daemon.drain_whole(other(&home)).await;
    let request = SandboxSpec { checkpoint: Some(checkpoint.into()), ..SandboxSpec::default() };
    let copy = second.create_with(&request).await.unwrap().id;
    assert_eq!(daemon.node_of(&copy).await, home);
    daemon.delete_checkpoint(checkpoint).await.unwrap();
    assert_refused(second.create_with(&request).await, 404, checkpoint);
    assert_eq!(counter.within(&copy).next(&daemon).await, 1);
    daemon.delete(&copy).await.unwrap();
    daemon.await_objects(&at_first).await;
}

#[tokio::test]
async fn a_customer_keys_revocation_reaches_every_node() {
    let (daemon, vault) = (Daemon::start_fleet(BARE).await, Vault::start().await);
    let [acme, acme_second] = daemon.tenant_clients("acme").await;
    daemon.set_customer_key("acme", &vault.key(6)).await.unwrap();
    let mut counter = plant_markers(&acme, "acme").await;
    let (id, home) = (counter.sandbox.clone(), daemon.node_of(&counter.sandbox).await);
    let far = daemon.sandbox_on(other(&home), &acme_second, &Default::default()).await;
    sh(&acme, &far, &format!("echo {} > /mark", markers("acme")[1])).await;
    let await_key = async |state: KeyState| {
        eventually((state, state == KeyState::Revoked), async || {
            acme_second.customer_key("acme").await.map(|key| (key.state, key.sealed)).unwrap()
        })
        .await;
    };

    let copy = vault.delete_key().await;
    await_key(KeyState::Revoked).await;
    assert_eq!(NODES.map(|node| daemon.vms_on(node)), [0, 0]);
    for id in [&id, &far] {
        assert_eq!(daemon.state_of(id).await, State::Suspended);
        assert_refused(acme.wake(id, &Default::default()).await, 403, "revoked");
    }
    assert_refused(acme_second.create(&Default::default()).await, 403, "revoked");
    let found = search(&daemon, Some(&daemon.fleet().minio), "acme").await;
    assert_eq!(found, <[Vec<String>; 5]>::default());
    let database = daemon.fleet().postgres.dump();
    assert!(database.contains(&far), "the search is blind");
    for secret in markers("acme").iter().map(String::as_str).chain([Vault::TOKEN]) {
        assert!(!database.contains(secret) && !database.contains(&hex::encode(secret)), "{secret}");
    }

    vault.give_back(copy).await;
    await_key(KeyState::Active).await;
    daemon.drain_whole(&home).await;
    assert_eq!(counter.next(&acme).await, 1);
    let show = "cat /dev/shm/mark /mark /data/mark; echo $MARK";
    assert_eq!(sh(&acme_second, &id, show).await, markers("acme")[..4].join("\n"));
    assert_eq!(sh(&acme, &far, "cat /mark").await, markers("acme")[1]);
}
