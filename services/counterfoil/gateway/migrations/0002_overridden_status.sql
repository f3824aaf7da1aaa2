-- A restore can lose an intent's release. When proof of it arrives, this keeps the status that the proof replaced.
ALTER TABLE gateway.intents ADD overridden_status text;

CREATE INDEX intents_to_charge ON gateway.intents (position)
WHERE overridden_status IS NOT NULL AND counters IS NULL AND status IN ('pending', 'held', 'fulfilled');
CREATE INDEX intents_by_unreleased_effect ON gateway.intents (effect_id)
WHERE effect_id IS NOT NULL AND status IN ('awaiting_approval', 'denied', 'cancelled', 'shadowed');

-- A final intent may also be overridden once, and have its budgets charged once after that.
CREATE OR REPLACE TRIGGER an_intent_only_moves_forward BEFORE UPDATE ON gateway.intents FOR EACH ROW
WHEN (CASE
    WHEN OLD.status = 'awaiting_approval' THEN false
    WHEN OLD.status IN ('pending', 'held') THEN NEW.status = 'awaiting_approval'
    WHEN OLD.overridden_status IS NULL AND NEW.overridden_status IS NOT NULL THEN false
    WHEN OLD.overridden_status IS NOT NULL AND OLD.counters IS NULL AND NEW.counters IS NOT NULL
        THEN (NEW.status, NEW.receipt::text) IS DISTINCT FROM (OLD.status, OLD.receipt::text)
    ELSE OLD.receipt_kind IS DISTINCT FROM 'conflict' OR NEW.status NOT IN ('fulfilled', 'refused')
END)
EXECUTE FUNCTION gateway.refuse_change('an outcome is final, and an approval is used once');

CREATE FUNCTION gateway.require_proof_of_release() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.overridden_status IS NULL AND NEW.overridden_status = OLD.status
        AND OLD.status IN ('awaiting_approval', 'denied', 'cancelled', 'shadowed')
        AND (CASE NEW.status
            WHEN 'fulfilled' THEN EXISTS (
                SELECT FROM gateway.receipts
                WHERE intent_id = OLD.id AND kind = 'applied' AND type = OLD.type AND fingerprint = OLD.fingerprint
            )
            WHEN 'pending' THEN EXISTS (
                SELECT FROM counterfoil.lost_effect_events WHERE effect_id = OLD.effect_id AND stage = 'DISPATCHING'
            )
        END)
    THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION 'UPDATE of gateway.intents is refused: overridden_status requires an applied receipt or a lost send'
        USING ERRCODE = 'integrity_constraint_violation';
END $$;

CREATE TRIGGER intents_override_requires_proof BEFORE UPDATE OF overridden_status ON gateway.intents FOR EACH ROW
WHEN (OLD.overridden_status IS DISTINCT FROM NEW.overridden_status)
EXECUTE FUNCTION gateway.require_proof_of_release();
