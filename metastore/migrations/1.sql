CREATE TABLE fleet (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    id text NOT NULL,
    -- A keyed hash, which shows whether a control or a node has the fleet's key.
    key_check text NOT NULL,
    -- That of the latest change to `settings`.
    revision bigint NOT NULL DEFAULT 0,
    next_collection_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE controls (
    id text PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    -- Since then it has not told any node that PostgreSQL is down.
    steady_since timestamptz NOT NULL,
    has_stopped boolean NOT NULL
);

CREATE TABLE nodes (
    id text PRIMARY KEY,
    -- Tells apart two state directories that claim one id.
    state_id text NOT NULL,
    -- Rises when the node starts and when it is lost. Each write of the node's depends on it.
    session bigint NOT NULL,
    -- The number of its last write to `records`, so that a delayed one cannot follow a later one.
    last_write bigint NOT NULL DEFAULT 0,
    state text NOT NULL,
    is_draining boolean NOT NULL DEFAULT false,
    -- Set until the fleet has all that the host had. Nothing is taken from it meanwhile.
    is_joining boolean NOT NULL,
    lease_s double precision NOT NULL DEFAULT 0,
    address text NOT NULL,
    seen_at timestamptz NOT NULL,
    -- The controls that must all report an outage for the node to keep its VMs running.
    witnesses text[] NOT NULL DEFAULT '{}',
    report jsonb NOT NULL DEFAULT '{}',
    audit_position bigint NOT NULL DEFAULT 0
);

-- Rises when a node comes, goes, or changes its state or address. Nodes read `nodes` only then.
CREATE TABLE membership (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    revision bigint NOT NULL
);
INSERT INTO membership (revision) VALUES (1);
CREATE FUNCTION raise_membership() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE membership SET revision = revision + 1;
    RETURN NULL;
END $$;
CREATE TRIGGER added_or_deleted AFTER INSERT OR DELETE ON nodes
    FOR EACH ROW EXECUTE FUNCTION raise_membership();
CREATE TRIGGER changed AFTER UPDATE OF state, is_draining, address, report ON nodes
    FOR EACH ROW WHEN (
        (old.state, old.is_draining, old.address, old.report -> 'is_closed') IS DISTINCT FROM
        (new.state, new.is_draining, new.address, new.report -> 'is_closed')
    ) EXECUTE FUNCTION raise_membership();

-- Sandboxes, checkpoints and volumes.
CREATE TABLE records (
    id text COLLATE "C" PRIMARY KEY,
    kind text NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    node text COLLATE "C" NOT NULL,
    -- Rises with each change of `node`.
    epoch bigint NOT NULL,
    -- Set until the node has taken over a record that it was given.
    is_pending boolean NOT NULL,
    -- Records with the same unit move together: a sandbox, its checkpoints and the volumes it writes.
    unit text COLLATE "C" NOT NULL,
    cursor text COLLATE "C" NOT NULL,
    name text,
    state text,
    labels text[] NOT NULL,
    platform text NOT NULL,
    -- What it counts for in its tenant's quota while it is pending.
    sandboxes bigint NOT NULL,
    disk_mib bigint NOT NULL,
    manifests text[] NOT NULL,
    body text NOT NULL
);
CREATE INDEX ON records (kind, cursor);
CREATE INDEX ON records (tenant, kind, cursor);
CREATE INDEX ON records (node);
CREATE INDEX ON records (unit);
CREATE INDEX ON records (state, cursor) WHERE state <> 'running';
CREATE INDEX ON records (node, tenant) WHERE is_pending;
CREATE INDEX ON records USING gin (labels) WHERE labels <> '{}';
CREATE UNIQUE INDEX ON records (tenant, name) WHERE name IS NOT NULL;

CREATE TABLE usage (
    tenant text NOT NULL,
    node text NOT NULL,
    written bigint NOT NULL,
    sandboxes bigint NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    PRIMARY KEY (tenant, node)
);

-- What every node has a copy of. A deleted one keeps its row for a day, with no value.
CREATE TABLE settings (
    kind text NOT NULL,
    name text NOT NULL,
    sealed bytea,
    manifest text,
    revision bigint NOT NULL UNIQUE,
    changed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (kind, name)
);

-- By Idempotency-Key. A row with no reply says which node is running the request.
CREATE TABLE replies (
    tenant text NOT NULL,
    key_sha256 text NOT NULL,
    request_sha256 text NOT NULL,
    node text NOT NULL,
    reply text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, key_sha256)
);
CREATE INDEX ON replies (created_at);
CREATE INDEX ON replies (node) WHERE reply IS NULL;

CREATE TABLE builds (
    id text PRIMARY KEY,
    node text NOT NULL,
    -- A build that has no exit code has failed once this session of its node is over.
    session bigint NOT NULL,
    tenant text NOT NULL,
    template text NOT NULL,
    alias text,
    created_at_us bigint NOT NULL,
    has_begun boolean NOT NULL,
    exit_code integer,
    error text,
    log_ids bigint[] NOT NULL,
    log_is_stderr boolean[] NOT NULL,
    log_bytes bytea[] NOT NULL
);
CREATE INDEX ON builds (tenant, created_at_us);
CREATE INDEX ON builds (alias);

-- Nodes add events here, with no lock. The controls move them to `events`, and number them.
CREATE TABLE new_events (
    batch bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    bodies text[] NOT NULL
);
CREATE TABLE events (id bigint PRIMARY KEY, body text NOT NULL);

-- A node that has not stopped in good order may have had more events. A body that is no event leaves
-- a gap in the ids, which tells subscribers so.
CREATE FUNCTION add_gap() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO new_events (bodies) VALUES ('{gap}');
    RETURN NULL;
END $$;
CREATE TRIGGER interrupted AFTER UPDATE OF session ON nodes
    FOR EACH ROW WHEN (old.state NOT IN ('restarting', 'lost')) EXECUTE FUNCTION add_gap();

CREATE TABLE audit (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL,
    sandbox text NOT NULL,
    body text NOT NULL
);
CREATE INDEX ON audit (tenant, id);
CREATE INDEX ON audit (sandbox, id);

-- The artifacts that each node uses. One with no name is still being written.
CREATE TABLE artifacts (
    node text NOT NULL,
    id bigint NOT NULL,
    name text,
    digest text,
    began_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (node, id)
);

-- Tells a garbage collection of the artifacts that are committed while it runs.
CREATE TABLE commits (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    manifest text NOT NULL,
    committed_at timestamptz NOT NULL DEFAULT now()
);

-- An upload that began before `deleted_by` cannot rely on the object.
CREATE TABLE garbage (
    digest text NOT NULL,
    batch bigint NOT NULL,
    deleted_by timestamptz NOT NULL,
    PRIMARY KEY (digest, batch)
);
CREATE INDEX ON garbage (batch);
