//! What an operator sees of a fleet, and its schema.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::net::TcpListener;

use crate::harness::fleet::{CONTROLS, NODES};
use crate::harness::program::{outcome, printed};
use crate::harness::{BARE, Daemon, eventually, setting};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";

/// Returns the URL of a collector of traces, and the bodies that it is sent.
async fn collector() -> (String, Arc<Mutex<Vec<Bytes>>>) {
    let (listener, bodies) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::default());
    let (url, kept) = (format!("http://{}", listener.local_addr().unwrap()), Arc::clone(&bodies));
    let keep = hyper::service::service_fn(move |request: Request<Incoming>| {
        let kept: Arc<Mutex<Vec<_>>> = Arc::clone(&kept);
        async move {
            let is_traces = request.uri().path() == "/v1/traces";
            let body = request.collect().await?.to_bytes();
            kept.lock().extend(is_traces.then_some(body));
            hyper::Result::Ok(Response::new(Empty::<Bytes>::new()))
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let server = hyper::server::conn::http1::Builder::new();
            tokio::spawn(server.serve_connection(TokioIo::new(stream), keep.clone()));
        }
    });
    (url, bodies)
}

#[tokio::test]
async fn a_request_shows_in_traces_metrics_and_listings_and_doctor_checks_both_roles() {
    let (mut daemon, (url, bodies)) = (Daemon::start_fleet(BARE).await, collector().await);
    let fleet = daemon.fleet_mut();
    for id in [CONTROLS[1], NODES[0], NODES[1]] {
        assert!(fleet.end(id, Signal::TERM));
        let variables =
            [("OTEL_EXPORTER_OTLP_ENDPOINT", &*url), ("OTEL_BSP_SCHEDULE_DELAY", "200")];
        fleet.spawn(id, fleet.command(id).envs(variables));
    }
    fleet.await_ready().await;
    let (parent, second) = (format!("00-{TRACE_ID}-b7ad6b7169203331-01"), daemon.second_control());
    let reply = second.send("POST", "/v1/sandboxes", &[("traceparent", &parent)], "").await;
    assert_eq!(reply.unwrap().status, 201);
    // In protobuf, a trace id is its raw bytes.
    let has_span = |service: &str| {
        let needles = [hex::decode(TRACE_ID).unwrap(), service.into()];
        let has_all =
            |body: &Bytes| needles.iter().all(|it| memchr::memmem::find(body, it).is_some());
        bodies.lock().iter().any(has_all)
    };
    eventually([true; 2], async || ["kindling-control", "kindling-node"].map(has_span)).await;

    daemon.new_sandbox().await;
    eventually(2, async || daemon.metric("fleet_node_sandboxes").await).await;
    for (name, value) in [
        ("fleet_nodes", 2),
        ("fleet_node_memory_mib", 1024),
        ("fleet_placements_total", 1),
        ("fleet_create_seconds_count", 1),
        ("fleet_database_up", 1),
        ("sandboxes", 2),
    ] {
        assert_eq!(daemon.metric(name).await, value, "{name}");
    }
    let table = printed(&mut daemon.kindling(&["nodes"]));
    assert_eq!(table.lines().count(), 3, "{table}");
    for (row, node) in table.lines().skip(1).zip(NODES) {
        assert!(row.starts_with(node) && row.contains("ready"), "{table}");
    }

    let (fleet, vmm) = (daemon.fleet(), setting("KINDLING_TEST_VMM"));
    let doctor = |role: &str, change: &[(&str, &str)]| {
        let mut command = daemon.kindling(&["doctor", "--role", role, "--vmm", &vmm, "--config"]);
        command.arg(daemon.state().join("node-1.toml")).envs(fleet.variables());
        command.env("KINDLING_STATE_DIR", fleet.state(NODES[0])).envs(change.iter().copied());
        let (status, report, errors) = outcome(&mut command);
        let report = String::from_utf8(report).unwrap();
        let failed =
            report.lines().filter_map(|it| it.strip_prefix("FAIL")?.split_whitespace().next());
        let failed = failed.collect::<Vec<_>>().join(" ");
        assert_eq!(status, i32::from(!failed.is_empty()), "{report}{errors}");
        failed
    };
    let wrong_key = [("KINDLING_FLEET_KEY", "a-key-that-is-long-enough-but-is-not-the-fleets")];
    for role in ["control", "node"] {
        assert_eq!([doctor(role, &[]), doctor(role, &wrong_key)], ["", "database"], "{role}");
    }
    assert_eq!(doctor("node", &[("AWS_SECRET_ACCESS_KEY", "wrong")]), "bucket");
}

#[tokio::test]
async fn controls_race_to_make_the_schema_and_refuse_a_newer_one() {
    let mut daemon = Daemon::start_fleet(BARE).await;
    assert!(daemon.end(Signal::TERM));
    let (fleet, more) = (daemon.fleet_mut(), ["control-3", "control-4", "control-5"]);
    fleet.postgres.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
    more.iter().for_each(|id| fleet.add_control(id));
    let commands: Vec<_> = CONTROLS.iter().chain(&more).map(|id| (id, fleet.command(id))).collect();
    for (id, mut command) in commands {
        fleet.spawn(id, &mut command);
    }
    fleet.await_ready().await;
    assert_eq!(fleet.postgres.query("SELECT count(*) FROM fleet"), "1");
    assert!(!fleet.log("postgres").contains("already exists"));

    // A later release may add to the schema, and this one goes on unless that release says otherwise.
    fleet.postgres.query("INSERT INTO migrations VALUES (998, 1)");
    assert!(fleet.end(CONTROLS[0], Signal::TERM));
    fleet.start(CONTROLS[0]).await;
    fleet.postgres.query("INSERT INTO migrations VALUES (999, 999)");
    assert!(fleet.end(CONTROLS[0], Signal::TERM));
    for id in [CONTROLS[0], NODES[0]] {
        fleet.spawn(id, &mut fleet.command(id));
        assert!(!fleet.await_end(id) && fleet.log(id).contains("needs a newer kindling"), "{id}");
    }
}
