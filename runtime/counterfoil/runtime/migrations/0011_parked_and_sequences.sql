-- The index entries of finished rows precede a lane's head until a vacuum, so their number must not scale with the table.
ALTER TABLE counterfoil.parked SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);

-- No statistics describe both one lane of a million rows and a million lanes of one row, so these functions leave
-- the planner one choice. Sorting is disabled, and each ORDER BY matches one index. The lane is compared with BETWEEN,
-- because = would reduce ORDER BY lane, id to ORDER BY id, which the primary key also provides.

CREATE FUNCTION counterfoil.has_parked_rows(owner_name text) RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
BEGIN
    PERFORM FROM counterfoil.parked WHERE owner = owner_name AND state IN ('retrying', 'dead') ORDER BY due_at LIMIT 1;
    RETURN FOUND;
END $$;

CREATE FUNCTION counterfoil.find_blocked_lanes(lanes uuid[]) RETURNS SETOF uuid LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
BEGIN
    RETURN QUERY
    SELECT head.lane FROM unnest(lanes) AS requested (lane), LATERAL (
        SELECT lane FROM counterfoil.parked
        WHERE lane BETWEEN requested.lane AND requested.lane AND state <> 'dismissed' ORDER BY lane, id LIMIT 1
    ) head;
END $$;

-- The first rows of the lanes whose head is due. The lanes share max_rows equally.
CREATE FUNCTION counterfoil.find_due_parked_ids(owner_name text, max_rows integer, max_bytes bigint)
RETURNS SETOF bigint LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
DECLARE
    lanes CONSTANT uuid[] := ARRAY(
        SELECT lane FROM counterfoil.parked
        WHERE owner = owner_name AND state = 'retrying' AND due_at <= statement_timestamp()
        ORDER BY due_at LIMIT max_rows
    );
BEGIN
    -- max_bytes cuts in id order, so that the result is a prefix of each lane.
    RETURN QUERY
    SELECT id FROM (
        SELECT id, sum(byte_count) OVER (ORDER BY id) - byte_count AS preceding_bytes
        FROM unnest(lanes) AS due (lane), LATERAL (
            SELECT id, coalesce(octet_length(data), 0) + coalesce(octet_length(key), 0) + octet_length(headers) AS byte_count
            FROM counterfoil.parked WHERE lane BETWEEN due.lane AND due.lane AND state <> 'dismissed'
            ORDER BY lane, id LIMIT max_rows / greatest(cardinality(lanes), 1)
        ) queued
    ) sized WHERE preceding_bytes < max_bytes;
END $$;

-- Locks the first row of each lane, makes it the head if it is waiting, and returns it. An empty lane returns no row.
-- The lock is an UPDATE even if no value changes: a REPEATABLE READ transaction that removes this head then fails,
-- where it would otherwise miss the rows that the caller appends.
CREATE FUNCTION counterfoil.lock_lane_heads(lanes uuid[]) RETURNS TABLE (head_lane uuid, head_id bigint) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
BEGIN
    FOREACH head_lane IN ARRAY lanes LOOP
        -- Repeats if the transaction that held the lock deleted or dismissed the row.
        LOOP
            SELECT id INTO head_id FROM counterfoil.parked
            WHERE lane BETWEEN head_lane AND head_lane AND state <> 'dismissed' ORDER BY lane, id LIMIT 1;
            EXIT WHEN NOT FOUND;
            UPDATE counterfoil.parked
            SET state = CASE state WHEN 'waiting' THEN 'retrying' ELSE state END,
                due_at = CASE state WHEN 'waiting' THEN now() ELSE due_at END
            -- || '' rules out the partial index parked_by_lane, which leaves the primary key.
            WHERE id = head_id AND state || '' <> 'dismissed';
            IF FOUND THEN
                RETURN NEXT;
                EXIT;
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Logical replication copies rows but no sequence values, so new ids start below the stored ones.
-- The two functions below run with their owner's privileges, because a role can insert into an identity column
-- with no privilege on its sequence. They accept only our own schemas, and can only raise a sequence.

-- The sequences in a schema that would return an id at or below a stored one. Given table_name, only that table's.
CREATE FUNCTION counterfoil.find_stale_sequences(schema_name text, table_name text DEFAULT NULL)
RETURNS TABLE (sequence_oid regclass, table_oid regclass, column_name name)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    sample_page_count CONSTANT integer := 256;
    table_owner regrole;
    is_indexed boolean;
    page_count bigint;
    max_id bigint;
    is_stale boolean;
BEGIN
    FOR sequence_oid, table_oid, column_name, table_owner, is_indexed IN
        SELECT objid, attrelid, attname, relowner,
               EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indkey[0] = attnum AND indpred IS NULL)
        FROM pg_namespace
        JOIN pg_class ON relnamespace = pg_namespace.oid
        JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = pg_class.oid AND classid = refclassid
        JOIN pg_sequence ON seqrelid = objid
        JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE nspname = schema_name AND nspname IN ('counterfoil', 'gateway', 'ledger')
          AND (table_name IS NULL OR relname = table_name)
        ORDER BY relname
    LOOP
        -- Reading a table can run its owner's code, here with our privileges.
        IF NOT (pg_has_role(table_owner, current_user, 'MEMBER') OR has_schema_privilege(table_owner, 'counterfoil', 'CREATE')) THEN
            RAISE EXCEPTION 'cannot check sequence %, whose owner is not trusted: run GRANT CREATE ON SCHEMA counterfoil TO %',
                sequence_oid, table_owner USING ERRCODE = 'insufficient_privilege';
        END IF;
        IF NOT (has_sequence_privilege(sequence_oid, 'SELECT') AND has_table_privilege(table_oid, 'SELECT')) THEN
            RAISE EXCEPTION 'cannot check sequence %: run GRANT SELECT, UPDATE ON %, % TO %',
                sequence_oid, table_oid, sequence_oid, quote_ident(current_user) USING ERRCODE = 'insufficient_privilege';
        END IF;
        page_count := pg_relation_size(table_oid) / current_setting('block_size')::integer;
        IF is_indexed OR page_count <= 2 * sample_page_count THEN
            EXECUTE format('SELECT max(%I) FROM %s', column_name, table_oid) INTO max_id;
        ELSE
            -- A start-up cannot scan a large log table. A reset sequence is below nearly every row, and one that
            -- was copied too early is below the newest rows, so a sample and the last pages reveal both.
            EXECUTE format(
                'SELECT greatest((SELECT max(%1$I) FROM %2$s TABLESAMPLE SYSTEM ($1)),'
                ' (SELECT max(%1$I) FROM %2$s WHERE ctid >= $2))', column_name, table_oid
            ) INTO max_id USING 100.0 * sample_page_count / page_count, format('(%s,0)', page_count - sample_page_count)::tid;
        END IF;
        -- Read after max_id, so that a concurrent insert cannot make the sequence look stale.
        EXECUTE format('SELECT last_value + is_called::integer <= $1 FROM %s', sequence_oid) INTO is_stale USING max_id;
        IF is_stale THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

-- Raises each stale sequence to its column's maximum. It takes no lock and writes nothing unless one is stale.
CREATE FUNCTION counterfoil.repair_sequences(schema_name text, table_name text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '10s'
AS $$
DECLARE
    stale record;
    last_issued_id bigint;
    max_id bigint;
    misordered_id bigint;
BEGIN
    FOR stale IN SELECT * FROM counterfoil.find_stale_sequences(schema_name, table_name) LOOP
        IF NOT (has_sequence_privilege(stale.sequence_oid, 'UPDATE') AND has_table_privilege(stale.table_oid, 'UPDATE')) THEN
            RAISE EXCEPTION 'cannot repair sequence %, which is below the stored ids: run GRANT SELECT, UPDATE ON %, % TO %',
                stale.sequence_oid, stale.table_oid, stale.sequence_oid, quote_ident(current_user)
                USING ERRCODE = 'insufficient_privilege';
        END IF;
        -- Excludes inserts and other repairs, so the sequence cannot advance between the read and setval.
        BEGIN
            EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', stale.table_oid);
        EXCEPTION WHEN lock_not_available THEN
            RAISE EXCEPTION 'cannot repair sequence %, which is below the stored ids: end the open transactions that wrote to %',
                stale.sequence_oid, stale.table_oid USING ERRCODE = 'lock_not_available';
        END;
        EXECUTE format('SELECT max(%I) FROM %s', stale.column_name, stale.table_oid) INTO max_id;
        EXECUTE format('SELECT last_value + is_called::integer - 1 FROM %s', stale.sequence_oid) INTO last_issued_id;
        CONTINUE WHEN (max_id > last_issued_id) IS NOT TRUE;
        PERFORM setval(stale.sequence_oid, max_id);
        CONTINUE WHEN stale.table_oid <> 'counterfoil.outbox'::regclass;
        -- A producer does not wait for this repair. Its rows have lower ids than older unsent rows, and would overtake them.
        FOR misordered_id IN
            SELECT id FROM counterfoil.outbox
            WHERE id <= last_issued_id AND NOT delayed
              AND enqueued_at > (SELECT max(enqueued_at) FROM counterfoil.outbox WHERE id > last_issued_id AND NOT delayed)
            ORDER BY id
        LOOP
            UPDATE counterfoil.outbox SET id = DEFAULT, xid = DEFAULT WHERE id = misordered_id;
        END LOOP;
    END LOOP;
END $$;
