//! The lifecycle, in simulated time, with fake VMs and a fake journal.

mod daemon;
mod expectations;
mod fake_journal;
mod fake_vms;
mod operations;
mod simulation;
mod world;
