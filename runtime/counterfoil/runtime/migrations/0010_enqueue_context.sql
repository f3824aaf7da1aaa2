-- During a listener call, the setting counterfoil.listener holds the JSON object that ListenerContext.build_sql()
-- writes. An empty setting means that no listener is running. The defaults of tenant and source read it, so an
-- explicit argument always wins.
CREATE OR REPLACE FUNCTION counterfoil.enqueue(
    type text, data json, key text DEFAULT NULL, operation text DEFAULT NULL,
    tenant text DEFAULT CASE
        WHEN current_setting('counterfoil.listener', true) <> ''
            THEN current_setting('counterfoil.listener', true)::jsonb ->> 'tenant'
        ELSE 'default'
    END,
    topic text DEFAULT NULL,
    source text DEFAULT CASE
        WHEN current_setting('counterfoil.listener', true) <> ''
            THEN current_setting('counterfoil.listener', true)::jsonb ->> 'source'
        ELSE 'counterfoil'
    END,
    at timestamptz DEFAULT NULL, after interval DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    listener CONSTANT jsonb := nullif(current_setting('counterfoil.listener', true), '')::jsonb;
    due_at CONSTANT timestamptz := greatest(clock_timestamp(), at, clock_timestamp() + after);
    key_bytes CONSTANT bytea := convert_to(key, 'UTF8');
    data_bytes CONSTANT bytea := convert_to(data::text, 'UTF8');
    event_id text;
    id_input text;
    message_index integer;
    attributes bytea;
    error_message text;
BEGIN
    IF listener IS NOT NULL THEN
        IF NOT (listener -> 'may_emit')::boolean THEN
            error_message := 'a projection emits nothing, because a rebuild would emit it all again';
        ELSIF tenant IS NULL AND listener ->> 'tenant' IS NULL THEN
            error_message := 'tenant is required, because the listener received messages of several tenants';
        ELSIF operation IS NOT NULL THEN
            id_input := concat_ws(E'\n', 'event ' || source, tenant, type, operation);
        ELSIF listener ->> 'operation_id' IS NULL THEN
            PERFORM set_config('counterfoil.has_underived_key', 'on', true);
        ELSIF type IS NOT NULL THEN
            message_index := coalesce((listener -> 'counts' -> type)::integer, 0);
            PERFORM set_config(
                'counterfoil.listener', jsonb_set(listener, ARRAY['counts', type], to_jsonb(message_index + 1))::text, true
            );
            id_input := concat_ws(E'\n', 'sql enqueue', listener ->> 'operation_id', type, message_index);
        END IF;
    END IF;
    event_id := CASE
        WHEN id_input IS NULL THEN encode(uuid_send(gen_random_uuid()), 'hex')
        ELSE left(encode(sha256(convert_to(id_input, 'UTF8')), 'hex'), 32)
    END;
    operation := coalesce(operation, event_id);
    topic := coalesce(topic, type);
    attributes := convert_to(concat_ws(
        E'\n', event_id, source, type, to_char(due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'), tenant, operation
    ), 'UTF8');
    error_message := CASE
        WHEN error_message IS NOT NULL THEN error_message
        WHEN (type || tenant || source || operation) ~ '[\x01-\x1f\x7f-\x9f]' IS NOT FALSE
          OR '' IN (type, tenant, source, operation)
          OR greatest(length(type), length(tenant), length(source), length(operation)) > 255
            THEN 'type, tenant, source and operation must each be 1 to 255 characters, with no control character'
        WHEN topic ~ '[^A-Za-z0-9._-]' OR topic IN ('', '.', '..') OR length(topic) > 249
            THEN 'topic (which defaults to the type) must be 1 to 249 letters, digits, ''.'', ''_'' or ''-'''
        WHEN at IS NOT NULL AND after IS NOT NULL THEN 'give at or after, not both'
        -- The limit is MAX_DUE_TIME of outbox/writer.py.
        WHEN due_at >= '9999-01-01 00:00+00'
            THEN format('the message would never fall due: the due time must be before the year 9999, got %s', due_at)
        WHEN data IS NULL AND key IS NULL THEN 'null data is a tombstone, which needs a key'
        WHEN length(attributes) + coalesce(length(key_bytes), 0) + coalesce(length(data_bytes), 0) > 1000000
            THEN 'the message is over the limit of 1,000,000 bytes: store the bulk elsewhere and send a reference'
    END;
    IF error_message IS NOT NULL THEN
        RAISE EXCEPTION 'counterfoil.enqueue: %', error_message USING ERRCODE = 'invalid_parameter_value';
    END IF;
    IF at IS NULL AND after IS NULL THEN
        INSERT INTO counterfoil.outbox (topic, key, data, attributes) VALUES (topic, key_bytes, data_bytes, attributes);
    ELSE
        PERFORM counterfoil.outbox_add(ARRAY[topic], ARRAY[key_bytes], ARRAY[data_bytes], ARRAY[attributes], at, after);
    END IF;
    RETURN operation;
END $$;

-- With synchronous_commit = off, a crash can undo a commit whose message or effect has already been sent.
-- A column default covers every producer with no round trip, and is part of the INSERT's cached plan.
ALTER TABLE counterfoil.outbox ALTER xid SET DEFAULT CASE
    WHEN current_setting('synchronous_commit') <> 'off' THEN pg_current_xact_id()
    WHEN set_config('synchronous_commit', 'on', true) IS NOT NULL THEN pg_current_xact_id()
END;

-- Effects use a trigger, because a volatile default would make COPY insert their rows one at a time.
CREATE FUNCTION counterfoil.enable_synchronous_commit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = on;
    RETURN NULL;
END $$;

CREATE TRIGGER enable_synchronous_commit BEFORE INSERT ON counterfoil.effects FOR EACH STATEMENT
WHEN (current_setting('synchronous_commit') = 'off') EXECUTE FUNCTION counterfoil.enable_synchronous_commit();
