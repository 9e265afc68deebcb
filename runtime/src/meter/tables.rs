//! The tables of `metering.db`. On a node they also hold what PostgreSQL does not have yet.

use std::path::Path;

use anyhow::Result;
use kindling_metastore::{DELETED_SUFFIX, LogRow, PRUNE_LOGS, Segment, SegmentQuery};
use kindling_model::SandboxId;
use kindling_snapfs::open_database;
use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::vm::ConsoleText;

/// A sandbox's last segment also says how far its VM has been read. `progress.began_us` keeps the
/// past of a sandbox that is older than the database from being counted.
const SCHEMA: &str = "
    CREATE TABLE segments (
        sandbox TEXT NOT NULL,
        from_us INTEGER NOT NULL,
        to_us INTEGER NOT NULL,
        tenant TEXT NOT NULL,
        metadata TEXT NOT NULL,
        is_running INTEGER NOT NULL,
        memory_mib INTEGER NOT NULL,
        disk_mib INTEGER NOT NULL,
        cpu_ms INTEGER NOT NULL,
        egress_bytes INTEGER NOT NULL,
        jail TEXT,
        vm_cpu_ms INTEGER NOT NULL,
        console_offset INTEGER NOT NULL,
        is_final INTEGER NOT NULL,
        is_shared INTEGER NOT NULL,
        PRIMARY KEY (sandbox, from_us)
    ) STRICT;
    CREATE INDEX by_tenant ON segments (tenant, sandbox, from_us);
    CREATE INDEX unshared ON segments (to_us) WHERE NOT is_shared;
    CREATE TABLE logs (
        sandbox TEXT NOT NULL,
        at_us INTEGER NOT NULL,
        id INTEGER NOT NULL,
        tenant TEXT NOT NULL,
        is_console INTEGER NOT NULL,
        text TEXT NOT NULL,
        PRIMARY KEY (sandbox, at_us, id)
    ) STRICT;
    CREATE TABLE progress (began_us INTEGER NOT NULL, last_event_id INTEGER NOT NULL) STRICT;
    INSERT INTO progress VALUES (unixepoch() * 1000000, 0)";

/// A range that cuts a segment gets a share of its CPU time and bytes, so these segments are short.
const MAX_SEGMENT_US: i64 = 300_000_000;

/// Once a sandbox has begun this many segments within [`MAX_SEGMENT_US`], its changes begin no new
/// one until the last is [`MIN_SEGMENT_US`] long.
const MAX_RECENT_SEGMENTS: i64 = 100;
const MIN_SEGMENT_US: i64 = 5_000_000;

pub fn open(path: &Path) -> Result<Connection> {
    let db = open_database(path, &[SCHEMA])?;
    db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 4194304")?;
    Ok(db)
}

/// The time from a sandbox's last observation up to `segment.to_us`.
#[derive(Clone)]
pub struct Period {
    pub id: SandboxId,
    /// Its `from_us` is when the sandbox was created.
    pub segment: Segment,
    pub vcpus: u8,
    pub vm: Option<VmReading>,
    pub is_counted: bool,
    pub is_final: bool,
    pub is_sample: bool,
}

#[derive(Clone)]
pub struct VmReading {
    pub jail: String,
    /// Since the VMM started. It is 0 once that has ended.
    pub cpu_ms: i64,
    pub pooled_cpu_ms: i64,
    pub console: ConsoleText,
}

#[derive(Default)]
struct LastSegment {
    segment: Segment,
    jail: Option<String>,
    vm_cpu_ms: i64,
    console_offset: i64,
    is_final: bool,
}

/// A connection within a transaction.
#[derive(Clone, Copy)]
pub struct Tables<'a>(pub(super) &'a Connection);

impl Tables<'_> {
    pub(super) fn add_period(
        self,
        Period { mut segment, vcpus, vm, is_counted, is_final, .. }: Period,
    ) -> Result<()> {
        let last = self.last_segment(&segment.sandbox)?;
        segment.from_us = match &last {
            Some(last) => last.segment.to_us,
            None => segment.from_us.max(
                self.0
                    .prepare_cached("SELECT began_us FROM progress")?
                    .query_row([], |row| row.get(0))?,
            ),
        };
        // The clock may have been set back.
        segment.to_us = segment.to_us.max(segment.from_us + 1);
        let (mut vm_cpu_ms, mut console_offset) = (0, 0);
        if let Some(vm) = &vm {
            let known = last.as_ref().filter(|last| last.jail.as_ref() == Some(&vm.jail));
            segment.cpu_ms = match known {
                Some(known) => vm.cpu_ms - known.vm_cpu_ms,
                // An adopted VM's time in its pool is not known.
                None => (vm.cpu_ms - vm.pooled_cpu_ms)
                    .min((segment.to_us - segment.from_us) * i64::from(vcpus) / 1000),
            }
            .max(0);
            vm_cpu_ms = vm.cpu_ms.max(known.map_or(0, |it| it.vm_cpu_ms));
            console_offset =
                self.add_console(&segment, &vm.console, known.map_or(0, |it| it.console_offset))?;
        }
        match last.filter(|last| !last.is_final || is_even(&last.segment)).map(|last| last.segment)
        {
            _ if !is_counted => (segment.from_us, segment.cpu_ms) = (segment.to_us, 0),
            Some(last) if continues(&last, &segment) || self.absorbs(&last, &segment)? => {
                segment = Segment {
                    to_us: segment.to_us,
                    cpu_ms: last.cpu_ms + segment.cpu_ms,
                    egress_bytes: last.egress_bytes + segment.egress_bytes,
                    ..last
                };
            }
            _ => {}
        }
        let values = params![
            segment.sandbox,
            segment.from_us,
            segment.to_us,
            segment.tenant,
            segment.metadata,
            segment.is_running,
            segment.memory_mib,
            segment.disk_mib,
            segment.cpu_ms,
            segment.egress_bytes,
            vm.map(|it| it.jail),
            vm_cpu_ms,
            console_offset,
            is_final,
            !is_counted
        ];
        self.0
            .prepare_cached(
                "REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            )?
            .execute(values)?;
        Ok(())
    }

    /// Keeps a loop of changes from filling the disk. Time that a sandbox ran is never counted as
    /// anything less.
    fn absorbs(self, last: &Segment, next: &Segment) -> Result<bool> {
        let covers = (last.is_running, last.memory_mib, last.disk_mib)
            >= (next.is_running, next.memory_mib, next.disk_mib);
        if !covers || next.to_us - last.from_us > MIN_SEGMENT_US {
            return Ok(false);
        }
        let sql = "SELECT count(*) >= ? FROM segments WHERE sandbox = ? AND from_us > ?";
        let values = params![MAX_RECENT_SEGMENTS, last.sandbox, next.to_us - MAX_SEGMENT_US];
        Ok(self.0.prepare_cached(sql)?.query_row(values, |row| row.get(0))?)
    }

    fn last_segment(self, sandbox: &str) -> Result<Option<LastSegment>> {
        let read = |row: &Row| {
            Ok(LastSegment {
                segment: read_segment(row)?,
                jail: row.get("jail")?,
                vm_cpu_ms: row.get("vm_cpu_ms")?,
                console_offset: row.get("console_offset")?,
                is_final: row.get("is_final")?,
            })
        };
        let sql = "SELECT * FROM segments WHERE sandbox = ? ORDER BY from_us DESC LIMIT 1";
        Ok(self.0.prepare_cached(sql)?.query_row([sandbox], read).optional()?)
    }

    /// Leaves out the first `stored` bytes of the console. Returns how many are stored now.
    fn add_console(
        self,
        of: &Segment,
        ConsoleText { offset, bytes }: &ConsoleText,
        stored: i64,
    ) -> Result<i64> {
        let new = bytes.get((stored as u64).saturating_sub(*offset) as usize..).unwrap_or_default();
        // PostgreSQL's text cannot hold a NUL.
        let text = String::from_utf8_lossy(new).replace('\0', "");
        if !text.trim().is_empty() {
            let (sandbox, tenant) = (of.sandbox.clone(), of.tenant.clone());
            self.add_log(&LogRow {
                sandbox,
                at_us: of.to_us,
                id: fastrand::i64(..),
                tenant,
                is_console: true,
                text,
            })?;
        }
        Ok(stored.max(*offset as i64 + bytes.len() as i64))
    }

    fn add_log(
        self,
        LogRow { sandbox, at_us, id, tenant, is_console, text }: &LogRow,
    ) -> Result<()> {
        let values = params![sandbox, at_us, id, tenant, is_console, text];
        Ok(self
            .0
            .prepare_cached("INSERT OR IGNORE INTO logs VALUES (?, ?, ?, ?, ?, ?)")?
            .execute(values)
            .map(drop)?)
    }

    pub fn last_event_id(self) -> Result<i64> {
        Ok(self.0.query_row("SELECT last_event_id FROM progress", [], |row| row.get(0))?)
    }

    /// Each row has its event's id.
    pub fn add_events(self, rows: &[LogRow]) -> Result<()> {
        rows.iter().try_for_each(|row| self.add_log(row))?;
        let sql = "UPDATE progress SET last_event_id = coalesce(?, last_event_id)";
        Ok(self.0.execute(sql, [rows.last().map(|it| it.id)]).map(drop)?)
    }

    pub fn segments(
        self,
        SegmentQuery { from_us, to_us, tenant, after, limit }: &SegmentQuery,
    ) -> Result<Vec<Segment>> {
        let of_tenant = if tenant.is_some() { "tenant = ?6" } else { "?6 IS NULL" };
        let sql = format!(
            "SELECT * FROM segments WHERE to_us > ?1 AND from_us < ?2 AND (sandbox, from_us) > (?3, ?4)
            AND {of_tenant} ORDER BY sandbox, from_us LIMIT ?5"
        );
        let values = params![from_us, to_us, after.0, after.1, limit, tenant];
        Ok(self
            .0
            .prepare_cached(&sql)?
            .query_map(values, read_segment)?
            .collect::<Result<_, _>>()?)
    }

    /// Newest first.
    pub fn logs(self, sandbox: &str, limit: i64) -> Result<Vec<LogRow>> {
        let sql = "SELECT * FROM logs WHERE sandbox = ? ORDER BY at_us DESC LIMIT ?";
        Ok(self
            .0
            .prepare_cached(sql)?
            .query_map(params![sandbox, limit], read_log)?
            .collect::<Result<_, _>>()?)
    }

    /// Up to `limit` of each kind of row that PostgreSQL lacks.
    pub fn unshared(self, limit: i64) -> Result<(Vec<Segment>, Vec<LogRow>)> {
        let mut segments = self
            .0
            .prepare_cached("SELECT * FROM segments WHERE NOT is_shared ORDER BY to_us LIMIT ?")?;
        let mut logs = self.0.prepare_cached("SELECT * FROM logs LIMIT ?")?;
        let segments = segments.query_map([limit], read_segment)?.collect::<Result<_, _>>()?;
        Ok((segments, logs.query_map([limit], read_log)?.collect::<Result<_, _>>()?))
    }

    /// A segment that has been extended meanwhile stays unshared.
    pub fn note_shared(self, segments: &[Segment], logs: &[LogRow]) -> Result<()> {
        let mut mark = self.0.prepare_cached(
            "UPDATE segments SET is_shared = 1 WHERE (sandbox, from_us, to_us) = (?, ?, ?)",
        )?;
        segments
            .iter()
            .try_for_each(|it| mark.execute(params![it.sandbox, it.from_us, it.to_us]).map(drop))?;
        let mut delete =
            self.0.prepare_cached("DELETE FROM logs WHERE (sandbox, at_us, id) = (?, ?, ?)")?;
        Ok(logs
            .iter()
            .try_for_each(|it| delete.execute(params![it.sandbox, it.at_us, it.id]).map(drop))?)
    }

    /// Segments that PostgreSQL has can go sooner than others.
    pub fn prune(
        self,
        (usage_before_us, shared_before_us): (i64, i64),
        logs: (i64, i64),
    ) -> Result<()> {
        self.0.execute(
            "DELETE FROM segments WHERE to_us < iif(is_shared, ?2, ?1)",
            (usage_before_us, shared_before_us),
        )?;
        Ok(self.0.execute(PRUNE_LOGS, logs).map(drop)?)
    }

    pub fn delete_history_of(self, tenant: &str) -> Result<()> {
        self.0.execute("DELETE FROM logs WHERE tenant = ?", [tenant])?;
        Ok(self
            .0
            .execute(
                "UPDATE segments SET tenant = tenant || ? WHERE tenant = ?",
                [DELETED_SUFFIX, tenant],
            )
            .map(drop)?)
    }
}

/// With no VM it has neither CPU time nor bytes, so a range gets an exact share however long it grows.
fn is_even(segment: &Segment) -> bool {
    segment.memory_mib == 0
}

fn continues(last: &Segment, next: &Segment) -> bool {
    let shape = |it: &Segment| (it.is_running, it.memory_mib, it.disk_mib);
    shape(last) == shape(next)
        && last.metadata == next.metadata
        && (is_even(last) || next.to_us - last.from_us <= MAX_SEGMENT_US)
}

fn read_segment(row: &Row) -> rusqlite::Result<Segment> {
    Ok(Segment {
        sandbox: row.get("sandbox")?,
        from_us: row.get("from_us")?,
        to_us: row.get("to_us")?,
        tenant: row.get("tenant")?,
        metadata: row.get("metadata")?,
        is_running: row.get("is_running")?,
        memory_mib: row.get("memory_mib")?,
        disk_mib: row.get("disk_mib")?,
        cpu_ms: row.get("cpu_ms")?,
        egress_bytes: row.get("egress_bytes")?,
    })
}

fn read_log(row: &Row) -> rusqlite::Result<LogRow> {
    let (sandbox, at_us, id, tenant, is_console, text) = row.try_into()?;
    Ok(LogRow { sandbox, at_us, id, tenant, is_console, text })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    /// After the database's own beginning.
    const CREATED: i64 = 9_000_000_000 * SECOND;

    /// `vm` is a jail, its CPU time and its whole console.
    fn period(at_s: i64, vm: Option<(&str, i64, &str)>) -> Period {
        let segment = Segment {
            sandbox: "sb".into(),
            from_us: CREATED,
            to_us: CREATED + at_s * SECOND,
            is_running: vm.is_some(),
            memory_mib: vm.map_or(0, |_| 512),
            ..Segment::default()
        };
        let vm = vm.map(|(jail, cpu_ms, console)| VmReading {
            jail: jail.into(),
            cpu_ms,
            pooled_cpu_ms: if jail == "a" { 100 } else { 0 },
            console: ConsoleText { offset: 0, bytes: console.into() },
        });
        Period {
            id: SandboxId::from_bytes([0; 8]),
            segment,
            vcpus: 1,
            vm,
            is_counted: true,
            is_final: false,
            is_sample: false,
        }
    }

    /// Returns each segment's seconds, whether it ran and its CPU time, and then the console.
    fn record(periods: impl IntoIterator<Item = Period>) -> (Vec<(i64, i64, bool, i64)>, String) {
        let folder = tempfile::tempdir().unwrap();
        let db = open(&folder.path().join("db")).unwrap();
        periods.into_iter().for_each(|it| Tables(&db).add_period(it).unwrap());
        let query = SegmentQuery {
            from_us: 0,
            to_us: i64::MAX,
            tenant: None,
            after: Default::default(),
            limit: 1000,
        };
        let seconds = |us| (us - CREATED) / SECOND;
        let segments =
            Tables(&db).segments(&query).unwrap().into_iter().filter(|it| it.from_us < it.to_us);
        let console =
            Tables(&db).logs("sb", 100).unwrap().into_iter().rev().map(|it| it.text).collect();
        (
            segments
                .map(|it| (seconds(it.from_us), seconds(it.to_us), it.is_running, it.cpu_ms))
                .collect(),
            console,
        )
    }

    #[test]
    fn totals_go_on_across_vms_and_a_console_that_is_read_again_is_stored_once() {
        let (segments, console) = record([
            period(5, Some(("a", 1100, "one\n"))),
            period(10, Some(("a", 1600, "one\ntwo\n"))),
            period(11, Some(("a", 0, ""))),
            period(1000, None),
            period(1005, Some(("b", 200, "three\n"))),
        ]);
        assert_eq!(segments, [(0, 11, true, 1500), (11, 1000, false, 0), (1000, 1005, true, 200)]);
        assert_eq!(console, "one\ntwo\nthree\n");
    }

    #[test]
    fn a_loop_of_changes_takes_few_rows_and_loses_no_time() {
        let change = |n: i64| {
            let mut period = period(0, (n % 2 == 0).then_some(("b", 0, "")));
            period.segment.to_us += n * SECOND / 100;
            period.segment.metadata = n.to_string();
            period
        };
        let (segments, _) = record((1..=2000).map(change));
        assert_eq!((segments.len(), segments[0].0, segments[102].1), (103, 0, 20));
    }

    #[test]
    fn reports_take_no_rows_for_a_suspended_sandbox() {
        let reports = (1..=100).map(|at_s| Period { is_final: true, ..period(at_s, None) });
        assert_eq!(record(reports).0, [(0, 100, false, 0)]);
    }

    #[test]
    fn a_reported_segment_does_not_change_and_skipped_time_is_not_counted() {
        let (segments, _) = record([
            Period { is_final: true, ..period(5, Some(("b", 1000, ""))) },
            period(10, Some(("b", 1200, ""))),
            Period { is_counted: false, ..period(20, Some(("b", 1200, ""))) },
            period(25, Some(("b", 1300, ""))),
            period(400, Some(("b", 1400, ""))),
        ]);
        assert_eq!(
            segments,
            [(0, 5, true, 1000), (5, 10, true, 200), (20, 25, true, 100), (25, 400, true, 100)]
        );
    }
}
