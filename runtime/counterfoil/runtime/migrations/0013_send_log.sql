-- How much of the send log, a Kafka topic, has been compared with effect_events. The table has one row.
CREATE TABLE counterfoil.send_log (
    -- The Kafka key of this database's records. A copy of the database keeps it, whatever the copy is called.
    -- It is not random, so that a backup from before this migration gets the same key when it is migrated.
    record_key     text PRIMARY KEY DEFAULT current_database(),
    created_at     timestamptz NOT NULL DEFAULT now(),
    next_offset    bigint NOT NULL DEFAULT 0,
    checked_at     timestamptz NOT NULL DEFAULT now(),
    -- If set, any effect may have been sent in this period with no record in the log or in this database.
    unlogged_since timestamptz,
    unlogged_until timestamptz
) WITH (fillfactor = 10);

CREATE UNIQUE INDEX send_log_single_row ON counterfoil.send_log ((true));

INSERT INTO counterfoil.send_log DEFAULT VALUES;

-- The sends and outcomes that this database has lost. The effect's row may be lost too, until it is scheduled again.
CREATE TABLE counterfoil.lost_effect_events (
    effect_id   uuid NOT NULL,
    -- 'DISPATCHING', 'REFUSED', 'DENIED' or 'RESOLVED' from the log, or 'UNLOGGED' for a possible send.
    stage       text NOT NULL,
    at          timestamptz NOT NULL,
    -- Until then the request may still reach the provider. It equals `at` for an outcome.
    deadline_at timestamptz NOT NULL,
    code        text,
    reason      text,
    -- Whether the effect's row accounts for it yet.
    recovered   boolean NOT NULL DEFAULT false,
    PRIMARY KEY (effect_id, stage, at, deadline_at)
);

CREATE INDEX lost_effect_events_to_recover ON counterfoil.lost_effect_events (effect_id) WHERE NOT recovered;
