-- An effect can fail after it has succeeded, as when a bank returns a refund. Its intent then becomes refused.
-- Until then a recount may change the budget counters that this would free.
CREATE OR REPLACE TRIGGER an_intent_only_moves_forward BEFORE UPDATE ON gateway.intents FOR EACH ROW
WHEN (CASE
    WHEN OLD.status = 'awaiting_approval' THEN false
    WHEN OLD.status IN ('pending', 'held') THEN NEW.status = 'awaiting_approval'
    WHEN OLD.status = 'fulfilled' AND NEW.status = 'refused' AND OLD.effect_id IS NOT NULL THEN false
    WHEN OLD.status = 'fulfilled' AND OLD.effect_id IS NOT NULL AND NEW.counters IS DISTINCT FROM OLD.counters
        THEN (NEW.status, NEW.receipt::text) IS DISTINCT FROM (OLD.status, OLD.receipt::text)
    WHEN OLD.overridden_status IS NULL AND NEW.overridden_status IS NOT NULL THEN false
    WHEN OLD.overridden_status IS NOT NULL AND OLD.counters IS NULL AND NEW.counters IS NOT NULL
        THEN (NEW.status, NEW.receipt::text) IS DISTINCT FROM (OLD.status, OLD.receipt::text)
    ELSE OLD.receipt_kind IS DISTINCT FROM 'conflict' OR NEW.status NOT IN ('fulfilled', 'refused')
END)
EXECUTE FUNCTION gateway.refuse_change('an outcome is final, and an approval is used once');

CREATE FUNCTION gateway.require_failed_effect() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM counterfoil.effects WHERE id = OLD.effect_id AND state = 'failed') THEN
        RETURN NEW;
    END IF;
    RAISE EXCEPTION 'UPDATE of gateway.intents is refused: an outcome is final unless its effect has failed'
        USING ERRCODE = 'integrity_constraint_violation';
END $$;

CREATE TRIGGER intents_late_refusal_requires_failed_effect BEFORE UPDATE OF status ON gateway.intents FOR EACH ROW
WHEN (OLD.status = 'fulfilled' AND NEW.status = 'refused' AND OLD.effect_id IS NOT NULL)
EXECUTE FUNCTION gateway.require_failed_effect();
