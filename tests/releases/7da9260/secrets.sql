PRAGMA user_version = 1;
CREATE TABLE secrets (
        scope TEXT NOT NULL,
        name TEXT NOT NULL,
        tenant TEXT,
        about_json TEXT NOT NULL,
        sealed BLOB NOT NULL,
        PRIMARY KEY (scope, name)
    ) STRICT;
INSERT INTO secrets VALUES ('tenant:acme', 'shared', 'acme', '{"name":"shared","scope":"tenant:acme","hosts":["allowed.test"],"header":"Authorization","format":"Bearer {}","basic_user":null,"placeholder_env":null,"methods":null,"path_prefix":null,"rate_per_min":null,"updated_at":"2026-12-29T16:21:41.800823158Z"}', X'A4B165593C3C03B0550FAF540750CED83865ACA885044030C53FE8C8A823AE1281763A45A0C19A8A720B8ED2B1041AF828EF7E2E');
INSERT INTO secrets VALUES ('installation', 'global', NULL, '{"name":"global","scope":"installation","hosts":["six.test"],"header":"Authorization","format":"Bearer {}","basic_user":null,"placeholder_env":null,"methods":null,"path_prefix":null,"rate_per_min":null,"updated_at":"2026-12-29T16:21:41.805929797Z"}', X'FF16AD5E10D048F14563E688A23265A1611E33968BEA05BA7F904AFAF8A30304D0B5E177FB7F2ED0F676B1864847565212E803BB');
INSERT INTO secrets VALUES ('sandbox:sb-60527c20cc3516b4', 'private', 'acme', '{"name":"private","scope":"sandbox:sb-60527c20cc3516b4","hosts":["other.test"],"header":"Authorization","format":"Bearer {}","basic_user":null,"placeholder_env":null,"methods":null,"path_prefix":null,"rate_per_min":null,"updated_at":"2026-12-29T16:21:42.238155983Z"}', X'B0896A93C71589E7A110F79FEC2CD07F9AF692E798CDF1B8C589F6059289BD9D19F00811524F7DFDD4FBED0F203A9289C78ECDB83E');
