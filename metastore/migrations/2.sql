-- What a sandbox has used in a period. Its node extends the last one.
CREATE TABLE segments (
    sandbox text COLLATE "C" NOT NULL,
    from_us bigint NOT NULL,
    to_us bigint NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    metadata text NOT NULL,
    is_running boolean NOT NULL,
    memory_mib bigint NOT NULL,
    disk_mib bigint NOT NULL,
    cpu_ms bigint NOT NULL,
    egress_bytes bigint NOT NULL,
    PRIMARY KEY (sandbox, from_us)
);
CREATE INDEX ON segments (tenant, sandbox, from_us);
CREATE INDEX ON segments (to_us);

CREATE TABLE logs (
    sandbox text COLLATE "C" NOT NULL,
    at_us bigint NOT NULL,
    -- Random, so that a row which is sent twice is stored once.
    id bigint NOT NULL,
    tenant text COLLATE "C" NOT NULL,
    is_console boolean NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (sandbox, at_us, id)
);

CREATE TABLE key_uses (key text PRIMARY KEY, at_s bigint NOT NULL);

-- Names a record on its node, which sends it again when its request or its connection has ended.
ALTER TABLE audit ADD origin text UNIQUE;
