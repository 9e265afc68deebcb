//! A slot's nftables rules. They are the same for every guest, so creating a sandbox changes none.
//!
//! All of a guest's traffic is redirected to the slot's own address. The gateway listens there on
//! one port for TCP and another for DNS. Everything else is rejected.

use anyhow::{Result, anyhow};
use kindling_wire::net::GUEST_ADDRESS;
use nftables::batch::Batch;
use nftables::expr::{Expression, Meta, MetaKey, NamedExpression, Payload, PayloadField};
use nftables::helper::{NftablesError, apply_ruleset};
use nftables::schema::{Chain, NfListObject, Nftables, Rule, Table};
use nftables::stmt::{Limit, Match, NAT, Operator, Statement};
use nftables::types::{NfChainPolicy, NfChainType, NfFamily, NfHook};

use crate::ports::{DNS_PORT, TCP_PORT};

const TABLE: &str = "kindling";

/// Each flow takes an entry in the conntrack table, which the whole host shares.
const NEW_FLOWS_PER_S: u32 = 4000;

type Statements = Vec<Statement<'static>>;

/// Installs the rules in this thread's namespace, by running `nft`.
pub fn install() -> Result<()> {
    apply_ruleset(&ruleset()).map_err(|error| match error {
        NftablesError::NftFailed { stderr, .. } => anyhow!("nft failed: {}", stderr.trim()),
        error => anyhow!("{error}; is nftables installed?"),
    })
}

/// The rules, as `nft --json --file` reads them.
pub fn rules_json() -> String {
    serde_json::to_string(&ruleset()).expect("rules are plain data")
}

fn ruleset() -> Nftables<'static> {
    let mut batch = Batch::new();
    let family = NfFamily::INet;
    batch.add(NfListObject::Table(Table { family, name: TABLE.into(), handle: None }));
    let mut chain = |name: &'static str, kind, hook, priority, rules: Vec<Statements>| {
        batch.add(NfListObject::Chain(Chain {
            family,
            table: TABLE.into(),
            name: name.into(),
            _type: Some(kind),
            hook: Some(hook),
            prio: Some(priority),
            policy: Some(NfChainPolicy::Accept),
            ..Chain::default()
        }));
        for rule in rules {
            let (table, chain, expr) = (TABLE.into(), name.into(), rule.into());
            batch.add(NfListObject::Rule(Rule { family, table, chain, expr, ..Rule::default() }));
        }
    };
    // Ahead of conntrack, so that a forged source leaves no entry.
    chain("validate", NfChainType::Filter, NfHook::Prerouting, -300, validate());
    chain("divert", NfChainType::NAT, NfHook::Prerouting, -100, divert());
    chain("admit", NfChainType::Filter, NfHook::Input, 0, admit());
    batch.to_nftables()
}

fn validate() -> Vec<Statements> {
    let guest = Expression::String(GUEST_ADDRESS.to_string().into());
    vec![
        vec![equals(field("ip", "saddr"), guest), Statement::Accept(None)],
        vec![Statement::Drop(None)],
    ]
}

/// Only the first packet of a flow passes through here.
fn divert() -> Vec<Statements> {
    let protocol = Expression::Named(NamedExpression::Meta(Meta { key: MetaKey::L4proto }));
    let port = Some(Expression::Number(TCP_PORT.into()));
    let to_port = Statement::Redirect(Some(NAT { addr: None, family: None, port, flags: None }));
    let too_many = Statement::Limit(Limit {
        rate: NEW_FLOWS_PER_S,
        rate_unit: None,
        per: Some("second".into()),
        burst: Some(NEW_FLOWS_PER_S),
        burst_unit: None,
        inv: Some(true),
    });
    vec![
        vec![too_many, Statement::Drop(None)],
        vec![equals(protocol, Expression::String("tcp".into())), to_port],
        vec![Statement::Redirect(None)],
    ]
}

fn admit() -> Vec<Statements> {
    let accept = |protocol, port: u16| {
        vec![
            equals(field(protocol, "dport"), Expression::Number(port.into())),
            Statement::Accept(None),
        ]
    };
    vec![accept("tcp", TCP_PORT), accept("udp", DNS_PORT), vec![Statement::Reject(None)]]
}

fn field(protocol: &'static str, field: &'static str) -> Expression<'static> {
    let field = PayloadField { protocol: protocol.into(), field: field.into() };
    Expression::Named(NamedExpression::Payload(Payload::PayloadField(field)))
}

fn equals(left: Expression<'static>, right: Expression<'static>) -> Statement<'static> {
    Statement::Match(Match { left, right, op: Operator::EQ })
}
