//! A sandbox's state, together with the VM or snapshot that it has in that state.

use std::sync::Arc;

use kindling_model::State;

use super::vms::{Snapshot, Vm, Vms};
use crate::error::{Error, Result};
use crate::journal::StoredState;

pub enum Phase<V: Vms> {
    /// Can move to any other phase, or by a rollback to another VM.
    Running(Arc<V::Vm>),
    /// Can move as `Running` can.
    Paused(Arc<V::Vm>),
    /// Can move to `Running`.
    Suspended(Arc<V::Snapshot>),
    /// Can move to `Running` if there is a checkpoint. The dead VM still has its commands' output.
    Failed(String, Option<Arc<V::Vm>>),
}

impl<V: Vms> Clone for Phase<V> {
    fn clone(&self) -> Self {
        match self {
            Self::Running(vm) => Self::Running(vm.clone()),
            Self::Paused(vm) => Self::Paused(vm.clone()),
            Self::Suspended(snapshot) => Self::Suspended(snapshot.clone()),
            Self::Failed(reason, vm) => Self::Failed(reason.clone(), vm.clone()),
        }
    }
}

impl<V: Vms> Phase<V> {
    /// Shows a VM's failure at once, although the transition to `Failed` waits for its turn.
    pub fn current(&self) -> Self {
        match self.vm().and_then(|vm| Some((vm.failure()?, vm))) {
            Some((reason, vm)) => Self::Failed(reason.into(), Some(vm.clone())),
            None => self.clone(),
        }
    }

    pub fn state(&self) -> State {
        match self {
            Self::Running(_) => State::Running,
            Self::Paused(_) => State::Paused,
            Self::Suspended(_) => State::Suspended,
            Self::Failed(..) => State::Failed,
        }
    }

    /// The VM of a running or paused sandbox.
    pub fn vm(&self) -> Option<&Arc<V::Vm>> {
        if let Self::Running(vm) | Self::Paused(vm) = self { Some(vm) } else { None }
    }

    pub fn stored(&self) -> StoredState {
        match self {
            Self::Running(vm) | Self::Paused(vm) => StoredState::HasVm {
                jail: Some(vm.jail_id().into()),
                is_paused: self.state() == State::Paused,
            },
            Self::Suspended(snapshot) => StoredState::Suspended(snapshot.id()),
            Self::Failed(reason, _) => StoredState::Failed(reason.clone()),
        }
    }

    /// Makes its VM or snapshot outlive the daemon.
    pub fn keep(&self) -> Result<()> {
        if let Self::Suspended(snapshot) = self {
            snapshot.set_kept(true);
        }
        self.vm().map_or(Ok(()), |vm| vm.keep())
    }

    /// Stops its VM, unless `other` has the same one, or lets its snapshot be deleted.
    pub fn release(&self, other: Option<&Self>, reason: Error) {
        let is_shared = |vm| other.and_then(Self::vm).is_some_and(|it| Arc::ptr_eq(it, vm));
        if let Some(vm) = self.vm().filter(|vm| !is_shared(vm)) {
            vm.stop(reason);
        }
        if let Self::Suspended(snapshot) = self {
            snapshot.set_kept(false);
        }
    }
}
