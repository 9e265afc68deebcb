PRAGMA user_version = 1;
CREATE TABLE tenants (
        name TEXT PRIMARY KEY,
        sandboxes INTEGER,
        memory_mib INTEGER,
        disk_mib INTEGER
    ) STRICT;
CREATE TABLE keys (
        id TEXT PRIMARY KEY,
        sha256 BLOB NOT NULL,
        tenant TEXT NOT NULL,
        name TEXT,
        created_at_us INTEGER NOT NULL
    ) STRICT;
INSERT INTO tenants VALUES ('acme', 20, 65536, 524288);
INSERT INTO keys VALUES ('key-f0aaed1486405637', X'CDA130242016AD87B50C638B92790C6FD1FC95AFD1A90B3E765E13F3F080D03C', 'acme', 'kept', 1798561287020870);
