//! Sums segments into a row for each sandbox, or for each group.

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use kindling_metastore::{Segment, SegmentQuery};
use kindling_model::{List, MeteredUsage, Pairs};

use crate::error::{Error, Result, require};

/// About how much memory the rows of one reply may take. A page of sandboxes ends there.
const MAX_BYTES: usize = 16 << 20;
const ROW_BYTES: usize = 300;

pub struct UsageQuery {
    pub from: Timestamp,
    pub to: Timestamp,
    pub tenant: Option<String>,
    /// Keys and values that the metadata must have.
    pub metadata: Vec<(String, String)>,
    /// With none, each sandbox has a row.
    pub group_by: Vec<GroupBy>,
    /// The last sandbox of the page before, and the most sandboxes in a page. Groups have no pages.
    pub cursor: Option<String>,
    pub limit: usize,
}

#[derive(PartialEq)]
pub enum GroupBy {
    Tenant,
    AllLabels,
    Label(String),
}

impl FromStr for GroupBy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("metadata.")) {
            ("tenant", _) => Ok(Self::Tenant),
            ("metadata", _) => Ok(Self::AllLabels),
            (_, Some(key)) => Ok(Self::Label(key.into())),
            _ => Err(Error::Invalid(format!(
                "group_by has {text:?}, and takes tenant, metadata and metadata.KEY"
            ))),
        }
    }
}

pub struct Report {
    query: UsageQuery,
    /// By the sandbox, or else by the tenant and the labels.
    rows: BTreeMap<(Option<String>, Pairs), MeteredUsage>,
    bytes: usize,
    after: (String, i64),
    next_cursor: Option<String>,
}

impl Report {
    pub fn new(query: UsageQuery) -> Self {
        let after = (query.cursor.clone().unwrap_or_default(), i64::MAX);
        Self { query, rows: BTreeMap::new(), bytes: 0, after, next_cursor: None }
    }

    pub fn next_query(&self, limit: i64) -> SegmentQuery {
        let UsageQuery { from, to, tenant, .. } = &self.query;
        SegmentQuery {
            from_us: from.as_microsecond(),
            to_us: to.as_microsecond(),
            tenant: tenant.clone(),
            after: self.after.clone(),
            limit,
        }
    }

    /// Returns whether the page has room for more.
    pub fn add_all(&mut self, segments: Vec<Segment>) -> Result<bool> {
        for segment in segments {
            let is_full = self.rows.len() >= self.query.limit || self.bytes > MAX_BYTES;
            if self.query.group_by.is_empty() && is_full && segment.sandbox != self.after.0 {
                self.next_cursor = Some(self.after.0.clone());
                return Ok(false);
            }
            self.after = (segment.sandbox.clone(), segment.from_us);
            self.add(segment);
            require(self.query.group_by.is_empty() || self.bytes <= MAX_BYTES, || {
                "there are too many groups; group by fewer labels, or take a shorter range".into()
            })?;
        }
        Ok(true)
    }

    fn add(&mut self, segment: Segment) {
        let UsageQuery { from, to, metadata: wanted, group_by, .. } = &self.query;
        let within = |time: &Timestamp| {
            time.as_microsecond().clamp(segment.from_us, segment.to_us) - segment.from_us
        };
        let (start, end, len) = (within(from), within(to), segment.to_us - segment.from_us);
        let mut labels: Pairs = serde_json::from_str(&segment.metadata).unwrap_or_default();
        if start >= end
            || segment.disk_mib == 0
            || wanted.iter().any(|(key, value)| labels.get(key) != Some(value))
        {
            return;
        }
        let is_grouped = !group_by.is_empty();
        if is_grouped && !group_by.contains(&GroupBy::AllLabels) {
            labels.retain(|key, _| group_by.contains(&GroupBy::Label(key.clone())));
        }
        let tenant =
            Some(segment.tenant).filter(|_| !is_grouped || group_by.contains(&GroupBy::Tenant));
        let sandbox = Some(segment.sandbox).filter(|_| !is_grouped);
        let key = if is_grouped {
            (tenant.clone(), labels.clone())
        } else {
            (sandbox.clone(), Pairs::new())
        };
        let row = self.rows.entry(key).or_insert_with(|| {
            self.bytes += ROW_BYTES
                + labels.iter().map(|(key, value)| 64 + key.len() + value.len()).sum::<usize>();
            MeteredUsage::default()
        });
        (row.sandbox_id, row.tenant, row.metadata) = (sandbox, tenant, labels);
        // The shares of ranges that adjoin add up to the whole, whatever the rounding.
        let up_to =
            |total: i64, time: i64| (i128::from(total) * i128::from(time) / i128::from(len)) as u64;
        let (share, seconds) =
            (|total| up_to(total, end) - up_to(total, start), (end - start) as f64 / 1e6);
        row.running_s += if segment.is_running { seconds } else { 0.0 };
        row.cpu_s += share(segment.cpu_ms) as f64 / 1e3;
        row.memory_mib_s += segment.memory_mib as f64 * seconds;
        row.disk_mib_s += segment.disk_mib as f64 * seconds;
        row.egress_bytes += share(segment.egress_bytes);
    }

    pub fn finish(self) -> List<MeteredUsage> {
        let mut data: Vec<_> = self.rows.into_values().collect();
        for row in &mut data {
            for figure in
                [&mut row.running_s, &mut row.cpu_s, &mut row.memory_mib_s, &mut row.disk_mib_s]
            {
                *figure = (*figure * 1e3).round() / 1e3;
            }
        }
        List { data, next_cursor: self.next_cursor }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report((from, to): (i64, i64), group_by: &[&str], limit: usize) -> List<MeteredUsage> {
        let segment = |sandbox: &str, from_s: i64, metadata: &str| Segment {
            sandbox: sandbox.into(),
            from_us: from_s * 1_000_000,
            to_us: (from_s + 10) * 1_000_000,
            tenant: "acme".into(),
            metadata: metadata.into(),
            is_running: true,
            memory_mib: 2,
            disk_mib: 3,
            cpu_ms: 1000,
            egress_bytes: 7,
        };
        let [from, to] = [from, to].map(|it| Timestamp::from_second(it).unwrap());
        let group_by = group_by.iter().map(|it| it.parse().unwrap()).collect();
        let mut report = Report::new(UsageQuery {
            from,
            to,
            tenant: None,
            metadata: Vec::new(),
            group_by,
            cursor: None,
            limit,
        });
        let (first, second) = (r#"{"job": "1", "team": "x"}"#, r#"{"job": "2", "team": "x"}"#);
        report
            .add_all(vec![
                segment("a", 0, first),
                segment("a", 10, second),
                segment("b", 0, second),
            ])
            .unwrap();
        report.finish()
    }

    #[test]
    fn ranges_that_adjoin_add_up_to_the_whole() {
        let total = |range| report(range, &["tenant"], 1).data.remove(0);
        for cut in 1..20 {
            let (early, late) = (total((0, cut)), total((cut, 99)));
            assert_eq!(
                (early.running_s + late.running_s, early.egress_bytes + late.egress_bytes),
                (30.0, 21)
            );
        }
        assert_eq!((total((12, 17)).memory_mib_s, total((12, 17)).cpu_s), (10.0, 0.5));
    }

    #[test]
    fn usage_goes_to_the_labels_of_its_time_and_a_page_holds_whole_sandboxes() {
        let seconds =
            |list: List<MeteredUsage>| list.data.iter().map(|it| it.running_s).collect::<Vec<_>>();
        assert_eq!(seconds(report((0, 99), &["metadata.job"], 1)), [10.0, 20.0]);
        assert_eq!(seconds(report((0, 99), &["metadata.team"], 1)), [30.0]);
        let page = report((0, 99), &[], 1);
        assert_eq!((page.next_cursor.as_deref(), &*page.data[0].metadata["job"]), (Some("a"), "2"));
        assert_eq!(seconds(page), [20.0]);
    }
}
