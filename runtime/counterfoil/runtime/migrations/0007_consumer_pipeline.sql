-- Every consumer transaction of format version 1 reads this column. Such a process therefore fails after this
-- migration, and cannot park a message under an ordering key that is no longer in use.
ALTER TABLE counterfoil.positions RENAME seeks TO seek_generation;

-- The name from which a consumer's ids derive, and under which its inbox and conflict rows are stored.
-- It is the consumer's first name, and a rename keeps it.
ALTER TABLE counterfoil.consumers ADD id_scope text COLLATE "C";
UPDATE counterfoil.consumers SET id_scope = name;
ALTER TABLE counterfoil.consumers ALTER id_scope SET NOT NULL;

-- A consumer's ordering key no longer includes topic and partition. Where that joins several queues, the earliest
-- head stays the head. A row whose lane is its inbox id has no order.
DROP INDEX counterfoil.a_lane_has_one_head;
UPDATE counterfoil.parked
SET lane = left(encode(sha256(convert_to(owner || E'\n' || tenant, 'UTF8') || decode('00', 'hex') || key), 'hex'), 32)::uuid
WHERE owner <> 'relay' AND state <> 'dismissed' AND key IS NOT NULL AND lane IS DISTINCT FROM inbox_id;
UPDATE counterfoil.parked SET state = 'waiting', due_at = NULL
WHERE id IN (
    SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY lane ORDER BY id) AS rank
        FROM counterfoil.parked WHERE state IN ('retrying', 'dead')
    ) heads WHERE rank > 1
);
CREATE UNIQUE INDEX a_lane_has_one_head ON counterfoil.parked (lane) WHERE state IN ('retrying', 'dead');

-- Dead letters that wait for a listener, grouped by what decides whether a process can take them.
CREATE FUNCTION counterfoil.hash_parked_group(topic text, type text, attempts integer) RETURNS uuid
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT encode(
        int8send(hashtextextended(type, least(attempts, 1))) || int8send(hashtextextended(topic, 0)), 'hex'
    )::uuid
$$;
CREATE INDEX parked_without_listener ON counterfoil.parked (owner, counterfoil.hash_parked_group(topic, type, attempts))
WHERE state = 'dead' AND cause = 'no_listener';

-- The types that a consumer's processes have listeners for, each with its latest heartbeat.
CREATE TABLE counterfoil.listeners (
    consumer    text COLLATE "C" NOT NULL,
    type        text NOT NULL,
    -- Where refusals are published. Null if the listener does not answer the request.
    reply_topic text,
    seen_at     timestamptz NOT NULL,
    PRIMARY KEY (consumer, type)
);

-- The messages of a transaction in progress. A row that outlives its process names the suspects of a crash.
CREATE TABLE counterfoil.crash_markers (
    id          uuid PRIMARY KEY,
    consumer    text COLLATE "C" NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Its only message was a suspect already, and no other suspect was running in the process.
    is_isolated boolean NOT NULL,
    window_size integer NOT NULL,
    -- Those of the window that no later transaction has handled.
    message_ids uuid[] NOT NULL
);
ALTER TABLE counterfoil.crash_markers ALTER message_ids SET STORAGE EXTERNAL;
CREATE INDEX crash_markers_by_consumer ON counterfoil.crash_markers (consumer);

-- The time of each message that was dated after its arrival, or not at all. `consumers.pruned_until` does not cover
-- such a message when its identity is pruned, so this row stays until it does.
CREATE TABLE counterfoil.sent_times (
    inbox_id uuid PRIMARY KEY,
    sent_at  timestamptz NOT NULL,
    id_scope text COLLATE "C" NOT NULL
);
CREATE INDEX sent_times_by_age ON counterfoil.sent_times (id_scope, sent_at);

-- The offsets of a consumer's reply topics below which the database knows every reply.
CREATE TABLE counterfoil.reply_checkpoints (
    id_scope          text COLLATE "C" PRIMARY KEY,
    -- JSON: a list of [topic, partition, offset].
    offsets           bytea NOT NULL,
    -- The database also knows every later reply for as long as these are the server's and the row's own.
    server_started_at timestamptz,
    written_by        xid8 NOT NULL
);

-- Replies that are in Kafka although the inbox has no outcome for their request, as after a restore.
CREATE TABLE counterfoil.published_replies (
    inbox_id uuid NOT NULL,
    reply_id text COLLATE "C" NOT NULL,
    id_scope text COLLATE "C" NOT NULL,
    -- MessagePack: [topic, key, data, attributes], as in the outbox.
    envelope bytea NOT NULL,
    PRIMARY KEY (inbox_id, reply_id)
);
CREATE INDEX published_replies_by_consumer ON counterfoil.published_replies (id_scope);
