CREATE TABLE tokens (
    name TEXT PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, pools TEXT,
    admin INTEGER NOT NULL, may_list INTEGER NOT NULL, created_at REAL NOT NULL);
CREATE TABLE leases (id TEXT PRIMARY KEY, lease TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO tokens VALUES ('first', 'f9a2ba511957122bfa67b029061c679703494540b35f02e0e0496a3b0cdcc46a', 'shop', '["small"]', 0, 1, 1798200000.0);
INSERT INTO leases VALUES ('sbaaaaaaaaaaaaaaaaaaaaaaaa', '{"id": "sbaaaaaaaaaaaaaaaaaaaaaaaa", "machine": "0000000000000000", "tenant": "shop", "pool": "small", "created_at": 1798200000.0, "expires_at": 1798286400.0, "idle_timeout_s": 900, "env": {"NAME": "Zo\u00eb"}, "labels": {}, "memory_mib": 512, "disk_mib": 1024, "max_processes": 256, "idle_not_before": 0, "allow": null, "deny": [], "urls": {}, "url_address": null, "pauses_when_idle": false, "paused_s": 0}');
PRAGMA user_version=1;
