//! The black-box suite: a real daemon and real microVMs for each test. It is the same for both
//! VMMs.
//!
//! No test asserts a speed. A deadline here only turns a hang into a failure.

mod api;
mod bodies;
mod capacity;
mod cli;
mod commands;
mod density;
mod e2b;
mod egress;
mod evaluations;
mod failures;
mod fleet;
mod guest;
mod harness;
mod isolation;
mod lab;
mod leaks;
mod lifecycle;
mod logs;
mod mcp;
mod metering;
mod operators;
mod output;
mod sizes;
mod ssh;
mod storage;
mod templates;
mod tenants;
mod upgrade;
mod workloads;
mod workspace;
