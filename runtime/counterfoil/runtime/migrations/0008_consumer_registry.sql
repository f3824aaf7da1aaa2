ALTER TABLE counterfoil.consumers
    -- The consumer declared start="now": its first run starts at the end offsets, and sets starts_at for later topics.
    ADD starts_at_end boolean NOT NULL DEFAULT false,
    -- The Kafka topics that it reads, including those that have no position rows yet.
    ADD topics text[] NOT NULL DEFAULT '{}',
    -- The longest listener timeout. `status` waits this much longer for a transaction that is in progress.
    ADD listener_timeout_s float8 NOT NULL DEFAULT 30,
    -- Set on the row that a rename leaves under the former name. No process may run under that name.
    ADD renamed_to text COLLATE "C";

UPDATE counterfoil.consumers
SET topics = ARRAY(SELECT DISTINCT topic::text FROM counterfoil.positions WHERE consumer = name AND partition >= 0);

ALTER TABLE counterfoil.positions
    DROP CONSTRAINT positions_consumer_fkey,
    ADD FOREIGN KEY (consumer) REFERENCES counterfoil.consumers ON UPDATE CASCADE,
    -- Kafka's id of the topic to which the offsets refer. A recreated topic has another one.
    ADD topic_id uuid,
    -- The kind of the reason in `stopped`.
    ADD stop_code text,
    -- The consumer no longer reads the topic. The row remains as the record of what it has applied.
    ADD retired boolean NOT NULL DEFAULT false;

UPDATE counterfoil.positions SET stop_code = CASE
    WHEN stopped LIKE 'Kafka''s group is at offset %' THEN 'group_ahead'
    WHEN stopped LIKE 'offsets % expired from Kafka %' THEN 'records_expired'
    WHEN stopped LIKE 'the database has handled up to offset %' THEN 'log_truncated'
    WHEN stopped LIKE 'Kafka has no offset for the group%' THEN 'log_unknown'
    ELSE 'database_behind'
END WHERE stopped IS NOT NULL;

-- The effect types that share one provider's concurrency limit, and can therefore wait for each other.
CREATE TABLE counterfoil.provider_types (
    type     text COLLATE "C" PRIMARY KEY,
    provider text COLLATE "C" NOT NULL
);
