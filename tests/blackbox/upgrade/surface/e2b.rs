//! E2B's routes. No document lists them, so each known one is tried. Add new routes here.

use super::Surface;
use crate::harness::Daemon;

const ROUTES: &str = "\
GET /sandboxes
POST /sandboxes
GET /v2/sandboxes
POST /v2/sandboxes
GET /sandboxes/{id}
DELETE /sandboxes/{id}
GET /sandboxes/{id}/metrics
PUT /sandboxes/{id}/network
POST /sandboxes/{id}/connect
POST /v2/sandboxes/{id}/connect
POST /sandboxes/{id}/timeout
PUT /sandboxes/{id}/paused-retention
POST /sandboxes/{id}/pause
POST /sandboxes/{id}/fork
POST /sandboxes/{id}/snapshots
GET /snapshots
POST /v3/templates
GET /templates/{id}/files/{hash}
POST /v2/templates/{id}/builds/{build}
GET /templates/{id}/builds/{build}/status
GET /templates/aliases/{name}
DELETE /templates/{id}
GET /templates
GET /v2/templates
GET /templates/{id}
GET /v2/templates/{id}
GET /templates/{id}/tags
POST /templates/tags
DELETE /templates/tags
GET /secrets
POST /secrets
GET /secrets/{id}
POST /secrets/{id}
DELETE /secrets/{id}
GET /sandboxes/{id}/logs
GET /v2/sandboxes/{id}/logs
POST /sandboxes/{id}/refreshes
POST /sandboxes/{id}/resume
PUT /templates/uploads/{tenant}/{ticket}
GET /health
GET /envs
GET /files
POST /files
POST /process.Process/Start
POST /process.Process/Connect
POST /process.Process/List
POST /process.Process/Update
POST /process.Process/SendInput
POST /process.Process/StreamInput
POST /process.Process/SendSignal
POST /process.Process/CloseStdin
POST /filesystem.Filesystem/Stat
POST /filesystem.Filesystem/MakeDir
POST /filesystem.Filesystem/Move
POST /filesystem.Filesystem/ListDir
POST /filesystem.Filesystem/Remove
POST /filesystem.Filesystem/WatchDir
POST /filesystem.Filesystem/CreateWatcher
POST /filesystem.Filesystem/GetWatcherEvents
POST /filesystem.Filesystem/RemoveWatcher";

pub async fn read(daemon: &Daemon) -> Surface {
    for route in ["PATCH /sandboxes", "GET /v3/none", "POST /process.Process/None", "GET /none"] {
        assert!(!is_served(daemon, route).await, "{route} seems to be served");
    }
    let mut lines = Surface::new();
    for route in ROUTES.lines() {
        if is_served(daemon, route).await {
            lines.insert(format!("e2b {route}"));
        }
    }
    lines
}

/// The request names nothing that exists and its body is not JSON, so it changes nothing.
async fn is_served(daemon: &Daemon, route: &str) -> bool {
    let (route, key) = (route.replace(['{', '}'], ""), daemon.key());
    let (method, path) = route.split_once(' ').unwrap();
    let (client, headers) = (daemon.keyless_client(), [("x-api-key", &*key)]);
    let reply = client.send(method, path, &headers, "?").await.unwrap();
    let status = reply.status;
    // A path that is not E2B's gets the native API's 404, which points to its document.
    status != 501
        && !String::from_utf8_lossy(&reply.bytes().await.unwrap()).contains("openapi.json")
}
