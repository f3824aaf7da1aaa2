ALTER TABLE counterfoil.effects
    -- Consecutive calls and look-ups that the provider did not process. It sets their backoff.
    ADD not_sent_count integer NOT NULL DEFAULT 0,
    -- When the provider first reported the request as pending. From then on it is never sent again.
    ADD accepted_at timestamptz,
    -- Set while a succeeded effect can still fail: the length of that period, and its end.
    ADD watch_s float8,
    ADD watch_until timestamptz,
    DROP CONSTRAINT a_known_state,
    -- NOT VALID saves a scan: every row met the narrower constraint.
    ADD CONSTRAINT effects_state_check CHECK (
        state IN ('scheduled', 'dispatching', 'unknown', 'reconciling', 'pending', 'held', 'succeeded', 'failed')
    ) NOT VALID;

DROP INDEX counterfoil.effects_to_claim;
CREATE INDEX effects_to_claim ON counterfoil.effects (type, due_at) WHERE state IN ('scheduled', 'unknown', 'pending');
CREATE INDEX effects_to_watch ON counterfoil.effects (type, due_at) WHERE watch_until IS NOT NULL;

-- Advances the send log's position past the record at `record_offset`, which holds the given sends. Returns false, and
-- changes nothing, if the database lacks an earlier record, one of the sends, or another event of their effects.
-- A function, so that it pins its plan and still takes one round trip.
CREATE FUNCTION counterfoil.confirm_sends(record_offset bigint, effect_ids uuid[], claim_times timestamptz[])
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off
AS $$
BEGIN
    UPDATE counterfoil.send_log SET next_offset = greatest(next_offset, record_offset + 1), checked_at = now()
    WHERE next_offset >= record_offset AND NOT EXISTS (
        SELECT FROM unnest(effect_ids, claim_times) AS send (effect_id, at)
        WHERE (
            SELECT true FROM counterfoil.effect_events
            WHERE effect_id = send.effect_id AND stage = 'DISPATCHING' AND at = send.at LIMIT 1
        ) IS NULL OR (
            SELECT true FROM counterfoil.lost_effect_events
            WHERE effect_id = send.effect_id AND (NOT recovered OR at = send.at) LIMIT 1
        )
    );
    RETURN FOUND;
END $$;
