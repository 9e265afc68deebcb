PRAGMA user_version = 3;
CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        from_pool INTEGER NOT NULL,
        metadata_json TEXT NOT NULL,
        created_at_us INTEGER NOT NULL,
        expires_at_us INTEGER,
        failure TEXT
    , tenant TEXT NOT NULL DEFAULT 'admin', network_json TEXT NOT NULL DEFAULT '{}', secrets_json TEXT NOT NULL DEFAULT '[]', parent_id TEXT, idle_timeout_s INTEGER NOT NULL DEFAULT 21600, checkpoint_every_s INTEGER, checkpoint TEXT, details_json TEXT NOT NULL DEFAULT '{}', jail TEXT, snapshot TEXT, is_paused INTEGER NOT NULL DEFAULT 0, rewound_at_us INTEGER) STRICT, WITHOUT ROWID;
CREATE TABLE pools (template TEXT PRIMARY KEY, size INTEGER NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE checkpoints (
        id TEXT PRIMARY KEY,
        about_json TEXT NOT NULL,
        details_json TEXT NOT NULL
    ) STRICT, WITHOUT ROWID;
INSERT INTO sandboxes VALUES ('sb-00f8bf939ebf04ae', 'base', 0, '{"owner":"Zoë"}', 1798561305767664, 2113921305767664, NULL, 'acme', '{"allow":["*.test"],"deny":["denied.test"],"passthrough":[]}', '["global","shared"]', NULL, 315360000, NULL, NULL, '{"env":[["COLOUR","green"]],"size":{"vcpus":1,"memory_mib":512,"disk_mib":4096},"is_disposable":false}', 'vm-66fd7d8304dda96b', NULL, 1, NULL);
INSERT INTO sandboxes VALUES ('sb-60527c20cc3516b4', 'base', 0, '{"owner":"Zoë"}', 1798561301986471, 2113921301986471, NULL, 'acme', '{"allow":["*.test"],"deny":["denied.test"],"passthrough":[]}', '["global","shared"]', NULL, 315360000, NULL, NULL, '{"env":[["COLOUR","green"]],"size":{"vcpus":1,"memory_mib":512,"disk_mib":4096},"is_disposable":false}', 'vm-875c38d23c2f4b86', NULL, 0, NULL);
INSERT INTO sandboxes VALUES ('sb-8082d894fcf55c80', 'base', 0, '{"through":"e2b"}', 1798561307401538, NULL, NULL, 'acme', '{"allow":[],"deny":[],"passthrough":["*"]}', '[]', NULL, 0, NULL, NULL, '{"env":[["COLOUR","blue"]],"size":{"vcpus":1,"memory_mib":512,"disk_mib":4096},"is_disposable":false,"lease":{"since":"2026-12-29T16:21:47.401588Z","term_s":315360000,"suspends":false,"rested_at":"2026-12-29T16:21:48.311737Z","retention_s":315360000,"notes":{"allow_out":[],"deny_out":[],"host_mask":null,"internet":null,"is_public":true,"resumes":false}}}', NULL, 'cp-3d87b6a006d21ce8', 0, NULL);
INSERT INTO sandboxes VALUES ('sb-96e1fa93099e233b', 'base', 0, '{"through":"e2b"}', 1798561307285695, NULL, NULL, 'acme', '{"allow":[],"deny":[],"passthrough":["*"]}', '[]', NULL, 0, NULL, NULL, '{"env":[["COLOUR","blue"]],"size":{"vcpus":1,"memory_mib":512,"disk_mib":4096},"is_disposable":false,"lease":{"since":"2026-12-29T16:21:47.285743Z","term_s":315360000,"suspends":false,"rested_at":"1970-01-01T00:00:00Z","retention_s":315360000,"notes":{"allow_out":[],"deny_out":[],"host_mask":null,"internet":null,"is_public":true,"resumes":false}}}', 'vm-e9f934b1ab210676', NULL, 0, NULL);
INSERT INTO sandboxes VALUES ('sb-d0be53fede9009a3', 'app', 1, '{"owner":"Zoë"}', 1798561306021825, 2113921306021825, NULL, 'acme', '{"allow":["*.test"],"deny":["denied.test"],"passthrough":[]}', '["global","shared"]', NULL, 315360000, NULL, NULL, '{"env":[["COLOUR","green"]],"size":{"vcpus":1,"memory_mib":256,"disk_mib":4096},"is_disposable":false}', NULL, 'cp-015a54ed2c2d233f', 0, NULL);
INSERT INTO pools VALUES ('app@acme', 1);
INSERT INTO checkpoints VALUES ('cp-a7076e98429c6e0a', '{"id":"cp-a7076e98429c6e0a","sandbox_id":"sb-60527c20cc3516b4","tenant":"acme","template":"base","rolling":false,"metadata":{"step":"first"},"created_at":"2026-12-29T16:21:45.407487Z","expires_at":"2036-12-26T16:21:45.407487Z","paused_us":635833}', '{"env":[["COLOUR","green"]],"size":{"vcpus":1,"memory_mib":512,"disk_mib":4096},"is_disposable":false}');
