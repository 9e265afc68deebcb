//! The limits on what builds and uploads put in the store.

use std::fs::File;
use std::path::Path;

use kindling_model::TenantName;
use kindling_runtime::{Host, Result, require};

/// Fails if a file that is being written to the store may not grow to `len`.
pub fn check_length(host: &Host, len: u64) -> Result<()> {
    let most = host.config.limits.upload_mib;
    require(len <= u64::from(most) << 20, || {
        format!("it is over {most} MiB, which is limits.upload_mib")
    })?;
    host.space.check()
}

/// Moves `file`, which is at `draft`, into the tenant's cache. That cache is then trimmed to its
/// limit, and all caches together to what the store has free. This blocks.
pub fn insert(
    host: &Host,
    tenant: &TenantName,
    (file, draft): (&File, &Path),
    name: &str,
    shared_bytes: u64,
) -> anyhow::Result<()> {
    let cache = host.store.cache(tenant.as_str());
    cache.insert(file, draft, name, shared_bytes)?;
    cache.trim(u64::from(host.config.limits.build_cache_mib) << 20);
    host.store.trim_caches(host.space.measure()? << 20);
    Ok(())
}
