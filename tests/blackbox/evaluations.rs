//! The evaluation harnesses Harbor and Inspect, which `tests/e2b/evaluations.py` runs.

use kindling_client::model::Quota;

use crate::e2b::{NO_SDKS, key_of, pytest, run};
use crate::harness::{BARE, Daemon, is_in_the_rig};

async fn evaluate(test: &str, sandboxes: u32) {
    if !is_in_the_rig(NO_SDKS) {
        let daemon = Daemon::start(BARE).await;
        daemon
            .set_quota("acme", &Quota { sandboxes: Some(sandboxes), ..Quota::default() })
            .await
            .unwrap();
        let mut pytest = pytest("harnesses", &format!("evaluations.py::{test}"));
        run(&daemon, &key_of(&daemon, "acme"), pytest.arg("--timeout=3600"));
    }
}

#[tokio::test]
async fn harbors_oracle_solves_ten_tasks_five_at_a_time_under_a_quota_of_three() {
    evaluate("test_harbor", 3).await;
}

#[tokio::test]
async fn inspect_finishes_fifty_samples_twenty_at_a_time_with_one_build() {
    evaluate("test_inspect", 20).await;
}
