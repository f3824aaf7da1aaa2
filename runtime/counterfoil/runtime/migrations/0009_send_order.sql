-- What a relay needs to write the order header. The first relay inserts the only row, so databases that are
-- created from one migrated template get different ids.
CREATE TABLE counterfoil.outbox_state (
    is_singleton     boolean PRIMARY KEY DEFAULT true CHECK (is_singleton),
    outbox_id        text NOT NULL DEFAULT left(md5(gen_random_uuid()::text), 12),
    -- Rises each time that a relay becomes active. It is the high part of every sequence.
    epoch            bigint NOT NULL,
    resize_count     integer NOT NULL DEFAULT 0,
    -- The partition count of each Kafka topic when it was last sent to or, before that, first seen.
    partition_counts jsonb NOT NULL DEFAULT '{}'
);

-- Microseconds since 1970, limited to the years 1970 to 9999. An infinite or very distant enqueued_at does not
-- fit a bigint, and one such row would fail every query of the relay.
CREATE FUNCTION counterfoil.clamp_to_microseconds(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE
AS $$ SELECT (least(greatest(date_part('epoch', moment), 0), 253402300799) * 1000000)::bigint $$;

-- The three functions of 0001_outbox.sql that convert enqueued_at. A page's size now includes `attributes`.
CREATE OR REPLACE FUNCTION counterfoil.outbox_window(
    previous pg_snapshot,
    OUT snapshot pg_snapshot, OUT first_id bigint, OUT last_id bigint, OUT now_us bigint, OUT next_due_us bigint
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
BEGIN
    snapshot := pg_current_snapshot();
    now_us := extract(epoch FROM statement_timestamp()) * 1000000;
    IF previous IS NULL THEN
        SELECT min(id), max(id) INTO first_id, last_id FROM counterfoil.outbox;
    ELSE
        -- `+ 0` keeps the planner from answering min and max by walking the primary key.
        SELECT min(id + 0), max(id + 0) INTO first_id, last_id FROM (
            SELECT id FROM counterfoil.outbox
            WHERE NOT delayed AND xid >= pg_snapshot_xmax(previous) AND xid < pg_snapshot_xmax(snapshot)
            UNION ALL
            SELECT id FROM counterfoil.outbox
            WHERE NOT delayed AND xid = ANY (ARRAY(
                SELECT running FROM pg_snapshot_xip(previous) running WHERE pg_visible_in_snapshot(running, snapshot)
            ))
        ) finished;
    END IF;
    SELECT counterfoil.clamp_to_microseconds(enqueued_at) INTO next_due_us
    FROM counterfoil.outbox WHERE delayed ORDER BY enqueued_at LIMIT 1;
END $$;

CREATE OR REPLACE FUNCTION counterfoil.outbox_page(
    previous pg_snapshot, snapshot pg_snapshot, from_id bigint, last_id bigint, max_rows integer, max_bytes bigint
) RETURNS SETOF counterfoil.outbox_row LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off SET work_mem = '32MB'
AS $$
BEGIN
    RETURN QUERY
    SELECT id, topic, key, data, attributes, counterfoil.clamp_to_microseconds(enqueued_at)
    FROM (
        SELECT *, sum(coalesce(octet_length(data), 0) + coalesce(octet_length(key), 0) + octet_length(attributes))
                  OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS bytes_so_far
        FROM counterfoil.outbox
        WHERE id BETWEEN from_id AND last_id AND NOT delayed
          AND pg_visible_in_snapshot(xid, snapshot)
          AND (previous IS NULL OR NOT pg_visible_in_snapshot(xid, previous))
        ORDER BY id LIMIT max_rows
    ) page
    WHERE bytes_so_far - coalesce(octet_length(data), 0) - coalesce(octet_length(key), 0) - octet_length(attributes)
          < max_bytes;
END $$;

CREATE OR REPLACE FUNCTION counterfoil.outbox_due(snapshot pg_snapshot, until_us bigint, max_rows integer, max_bytes bigint)
RETURNS SETOF counterfoil.outbox_row LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off SET work_mem = '32MB'
AS $$
BEGIN
    RETURN QUERY
    SELECT id, topic, key, data, attributes, counterfoil.clamp_to_microseconds(enqueued_at)
    FROM (
        SELECT *, sum(coalesce(octet_length(data), 0) + coalesce(octet_length(key), 0) + octet_length(attributes))
                  OVER (ORDER BY enqueued_at, id ROWS UNBOUNDED PRECEDING) AS bytes_so_far
        FROM counterfoil.outbox
        WHERE delayed AND enqueued_at <= to_timestamp(until_us / 1000000.0) AND pg_visible_in_snapshot(xid, snapshot)
        ORDER BY enqueued_at, id LIMIT max_rows
    ) page
    WHERE bytes_so_far - coalesce(octet_length(data), 0) - coalesce(octet_length(key), 0) - octet_length(attributes)
          < max_bytes;
END $$;
