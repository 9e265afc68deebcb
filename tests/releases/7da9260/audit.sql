PRAGMA user_version = 1;
CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        sandbox TEXT NOT NULL,
        has_secrets INTEGER NOT NULL,
        record_json TEXT NOT NULL
    ) STRICT;
CREATE INDEX by_tenant ON records (tenant);
CREATE INDEX by_sandbox ON records (sandbox);
CREATE INDEX by_kind ON records (sandbox, has_secrets);
INSERT INTO records VALUES (1, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:42.676564736Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"dns","host":"allowed.test","port":null,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (2, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:42.847819336Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"tls","host":"allowed.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (3, 'acme', 'sb-60527c20cc3516b4', 1, '{"time":"2026-12-29T16:21:43.167111042Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"https","host":"allowed.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":"GET","path":"/","secrets":["shared"]}');
INSERT INTO records VALUES (4, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.231013374Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"dns","host":"six.test","port":null,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (5, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.241714538Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"tls","host":"six.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (6, 'acme', 'sb-60527c20cc3516b4', 1, '{"time":"2026-12-29T16:21:43.415029883Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"https","host":"six.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":"GET","path":"/","secrets":["global"]}');
INSERT INTO records VALUES (7, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.420428721Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"dns","host":"other.test","port":null,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (8, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.43121281Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"tls","host":"other.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (9, 'acme', 'sb-60527c20cc3516b4', 1, '{"time":"2026-12-29T16:21:43.601403193Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"https","host":"other.test","port":443,"decision":"allowed","rule":"*.test","reason":null,"method":"GET","path":"/","secrets":["private"]}');
INSERT INTO records VALUES (10, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.755212448Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"dns","host":"denied.test","port":null,"decision":"denied","rule":"denied.test","reason":"the rule \"denied.test\" denies denied.test","method":null,"path":null,"secrets":[]}');
INSERT INTO records VALUES (11, 'acme', 'sb-60527c20cc3516b4', 0, '{"time":"2026-12-29T16:21:43.782986799Z","tenant":"acme","sandbox":"sb-60527c20cc3516b4","protocol":"tls","host":"denied.test","port":443,"decision":"denied","rule":"denied.test","reason":"the rule \"denied.test\" denies denied.test:443","method":null,"path":null,"secrets":[]}');
